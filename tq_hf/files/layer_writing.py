"""Layers' snapshots as the fields of a file. docs/file-format.md lists them."""

from typing import Any

import torch
from torch import Tensor

from tq_kernels.format import PAGE
from tq_kernels.pool import Pool
from tq_kernels.torch_backend.codes import erase_from

from ..host.layers import ExactSnapshot
from ..pages.snapshot import Snapshot
from .codecs import CodecWriter

_STORED = ("sinks", "tail", "sink_positions", "order", "stretch", "fitted", "query_squares", "query_counts")
Fields = tuple[dict[str, Any], dict[str, Tensor]]  # for the header, and tensors
Snapshots = dict[int, Any]  # by layer, a Snapshot or an ExactSnapshot


def layer_fields(snapshots: Snapshots) -> Fields:
    """The header's entries and the tensors, which stay on their devices."""
    codecs, entries, tensors = CodecWriter(), {}, dict[str, Tensor]()
    for index, snapshot in snapshots.items():
        entry, fields = _packed_fields(snapshot, codecs) if isinstance(snapshot, Snapshot) else _exact_fields(snapshot)
        entries[str(index)] = {"kind": snapshot.kind} | entry
        tensors |= {f"layers.{index}.{name}": tensor for name, tensor in fields.items()}
    return {"layers": entries} | codecs.header(), tensors | codecs.tensors()


def _packed_fields(snapshot: Snapshot, codecs: CodecWriter) -> Fields:
    pool, page_table = Pool(snapshot.codebook, snapshot.pages), torch.from_numpy(snapshot.page_table)
    if snapshot.packed % PAGE and len(pool.pages):  # the slots after them may hold tokens that were cropped
        pool = Pool(snapshot.codebook, snapshot.pages.cpu())
        erase_from(pool, page_table[:, -1].unique().long(), snapshot.packed % PAGE)
    entry = {
        "oldest": snapshot.oldest,
        "packed": snapshot.packed,
        "recent": snapshot.length - snapshot.packed,
        "fitted_at": snapshot.fitted_at,
        "codecs": codecs.numbers(snapshot.codebook),
        "blocks": snapshot.codebook.plan.strips,
    }
    return entry, {"pages": pool.pages, "page_table": page_table} | {name: getattr(snapshot, name) for name in _STORED}


def _exact_fields(snapshot: ExactSnapshot) -> Fields:
    entry: dict[str, Any] = {}
    tensors = {f"conv.{state}": tensor for state, tensor in snapshot.conv.items()}
    tensors |= {f"recurrent.{state}": tensor for state, tensor in snapshot.recurrent.items()}
    if snapshot.keys is not None:
        entry |= {"length": snapshot.length, "window": snapshot.sliding_size}
        tensors |= {"keys": snapshot.keys, "values": snapshot.values}
    if snapshot.started:
        entry |= {"started": snapshot.started, "seen": snapshot.length}
    return entry, tensors
