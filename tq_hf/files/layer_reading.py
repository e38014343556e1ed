"""Layers' snapshots from the fields of a file."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tq_kernels.format import KEYS, PAGE, VALUES, Codec, Tables, page_count
from tq_kernels.plan import Plan, plan_of
from tq_kernels.pool import Codebook

from ..checks import require_integer
from ..host.layers import ExactSnapshot
from ..pages.codebooks import Codebooks
from ..pages.snapshot import Snapshot
from ..spec.layers import LayerSpec
from ..spec.options import MAX_TOKENS
from . import old_versions
from .codecs import read_codec
from .container import OpenFile
from .layer_writing import Snapshots


def snapshots_in(file: OpenFile, specs: Sequence[LayerSpec], codebooks: Codebooks) -> Snapshots:
    """Each layer's, on the file's device, or on the one that a prefix's header gives it."""
    snapshots: Snapshots = {}
    for key, entry in file.header["layers"].items():
        index = require_integer("A layer's index", int(key), 0, len(specs) - 1)
        placed = dataclasses.replace(file, device=torch.device(file.header.get("devices", {}).get(key, file.device)))
        if entry["kind"] == "packed":
            snapshots[index] = _packed_snapshot(placed, entry, specs[index], codebooks)
        else:
            snapshots[index] = _exact_snapshot(placed, f"layers.{index}", entry)
    return snapshots


def plan_and_tables(file: OpenFile, spec: LayerSpec) -> tuple[Plan, dict[Codec, Tables]]:
    """A stored layer's codecs. Its plan knows the tiers of all layers with those, as in a cache never saved."""
    entries = file.header["layers"]
    entry = entries[str(spec.index)]
    stored = [read_codec(file, number, centred=spec.policy.granule == PAGE) for number in entry["codecs"]]
    codecs = [codec for codec, _ in stored]
    if file.version == 1:
        return old_versions.plan_of_version_1(file, f"layers.{spec.index}", codecs), dict(stored)

    def strips_of(layer_entry: dict[str, Any]) -> list[Codec]:
        return [codecs[require_integer("A strip's codec", number, 0)] for number in layer_entry["blocks"]]

    alike = [strips_of(other) for other in entries.values() if other.get("codecs") == entry["codecs"]]
    tiers = {tier for strips in alike for tier in zip(strips[KEYS::2], strips[VALUES::2], strict=True)}
    return plan_of(strips_of(entry), codecs, tiers), dict(stored)


def _packed_snapshot(file: OpenFile, entry: dict[str, Any], spec: LayerSpec, codebooks: Codebooks) -> Snapshot:
    name = f"layers.{spec.index}"
    packed = require_integer(f"{name}'s packed", entry["packed"], 0, MAX_TOKENS)
    recent = require_integer(f"{name}'s recent", entry["recent"], 0, MAX_TOKENS)
    most_released = 0 if spec.history is None else min(packed, spec.first_visible(packed + recent))
    oldest = require_integer(f"{name}'s oldest", entry.get("oldest", 0), 0, most_released) // PAGE * PAGE
    plan, tables = plan_and_tables(file, spec)
    codebook = codebooks.of(plan, torch.empty(0, device=file.device).device, tables)
    sizes = {"packed": packed, "recent": recent, "sink_slots": spec.options.recipe.sinks}
    if file.version == 1:
        return old_versions.snapshot_of_version_1(file, name, codebook, **sizes)
    fitted_at = require_integer(f"{name}'s fitted_at", entry["fitted_at"], 0) if "fitted_at" in entry else None
    return _snapshot(file, name, codebook, oldest=oldest, **sizes)._replace(fitted_at=fitted_at)


def _snapshot(
    file: OpenFile, name: str, codebook: Codebook, *, oldest: int, packed: int, recent: int, sink_slots: int
) -> Snapshot:
    plan = codebook.plan
    heads, key_dim = len(plan.strips) // 2, plan.codec(KEYS).dim
    channels = key_dim + plan.codec(VALUES).dim
    tail = file.tensor(f"{name}.tail", None, None, recent, heads, channels)
    rows, columns = len(tail), page_count(packed - oldest)
    if file.version < 4:
        pages, page_table = old_versions.unshared_pages(file, name, plan, rows=rows, columns=columns)
    else:
        pages = file.tensor(f"{name}.pages", torch.int16, None, plan.page_words)
        page_table = file.tensor(f"{name}.page_table", torch.int32, rows, columns).cpu().numpy()
    return Snapshot(
        codebook=codebook,
        oldest=oldest,
        packed=packed,
        logit_variance=torch.zeros(rows, heads),
        pages=pages,
        page_table=page_table,
        sinks=file.tensor(f"{name}.sinks", tail.dtype, rows, sink_slots, heads, channels),
        tail=tail,
        sink_positions=file.tensor(f"{name}.sink_positions", torch.int32, rows, sink_slots),
        order=file.tensor(f"{name}.order", torch.int16, rows, heads, channels),
        stretch=file.tensor(f"{name}.stretch", torch.float32, rows, heads, channels),
        fitted=file.tensor(f"{name}.fitted", torch.bool, rows),
        query_squares=file.tensor(f"{name}.query_squares", torch.float32, rows, heads, key_dim),
        query_counts=file.tensor(f"{name}.query_counts", torch.float32, rows, heads),
    )


def require_sound(snapshot: Snapshot, spec: LayerSpec) -> None:
    """Raise unless a kernel can safely read this whole snapshot from a file."""
    name, packed, length = f"layers.{spec.index}", snapshot.packed, snapshot.length
    if spec.policy.packable(length) > packed or length > spec.policy.max_length:
        raise ValueError(f"{name} holds {packed} packed of {length} tokens, which contradicts its options.")
    for order in snapshot.order.tensor_split([snapshot.query_squares.shape[2]], 2):
        if not (order.sort().values == torch.arange(order.shape[2], device=order.device)).all():
            raise ValueError(f"{name}.order is not a permutation of the channels.")
    if not (snapshot.stretch.isfinite() & (snapshot.stretch > 0)).all():
        raise ValueError(f"{name}.stretch is not positive and finite.")
    table = snapshot.page_table
    if ((table < 0) | (table >= len(snapshot.pages))).any():
        raise ValueError(f"{name}.page_table names a page that is not there.")
    repeats = (np.diff(np.sort(table, axis=0), axis=0) == 0).sum()  # of one position's page, by rows that share it
    if len(np.unique(table)) != table.size - repeats:
        raise ValueError(f"{name}.page_table has one page at two positions.")
    positions = snapshot.sink_positions
    has_gaps = (positions[:, :-1] < 0) & (positions[:, 1:] >= 0)
    if ((positions < -1) | (positions >= snapshot.packed)).any() or has_gaps.any():
        raise ValueError(f"{name}.sink_positions contradicts the number of sinks or of packed tokens.")


def _exact_snapshot(file: OpenFile, name: str, entry: dict[str, Any]) -> ExactSnapshot:
    length = require_integer(f"{name}'s length", entry.get("length", entry.get("seen", 0)), 0, MAX_TOKENS)
    keys, values, sliding_size = None, None, entry.get("window")
    if "length" in entry:
        keys = file.tensor(f"{name}.keys", None, None, None, None if sliding_size else length, None)
        values = file.tensor(f"{name}.values", None, *keys.shape[:3], None)
        if sliding_size and not min(length, sliding_size - 1) <= keys.shape[2] <= length:
            raise ValueError(f"{name} holds {keys.shape[2]} tokens, which contradicts its length and window.")
    started = list(map(bool, entry.get("started", ())))

    def states(kind: str) -> dict[int, torch.Tensor]:
        stored = {state: file.tensors.get(f"{name}.{kind}.{state}") for state in range(len(started))}
        return {state: tensor.to(file.device, copy=True) for state, tensor in stored.items() if tensor is not None}

    return ExactSnapshot(
        entry["kind"], length, sliding_size, keys, values, started, states("conv"), states("recurrent")
    )
