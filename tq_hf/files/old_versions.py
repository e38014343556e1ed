"""All that exists only to open caches which earlier releases saved."""

import numpy as np
import torch
from torch import Tensor

from tq_kernels.format import KEYS, VALUES, Codec, page_count
from tq_kernels.plan import Plan, plan_of
from tq_kernels.pool import Codebook, Pool

from ..pages.snapshot import Snapshot
from .codecs import read_strips
from .container import OpenFile

_SIDE_NAMES = {KEYS: "keys", VALUES: "values"}


def unshared_pages(file: OpenFile, name: str, plan: Plan, *, rows: int, columns: int) -> tuple[Tensor, np.ndarray]:
    """Pages and a page table. Before version 4, every row had pages of its own."""
    pages = file.tensor(f"{name}.pages", torch.int16, rows, columns, plan.page_words)
    return pages.flatten(0, 1), _unshared_table(rows, columns)


def _unshared_table(rows: int, columns: int) -> np.ndarray:
    return np.arange(rows * columns, dtype=np.int32).reshape(rows, columns)


def plan_of_version_1(file: OpenFile, name: str, codecs: list[Codec]) -> Plan:
    """The plan of a layer in which every head had the same two codecs."""
    return plan_of(codecs * file.tensor(f"{name}.keys.order", torch.int16, None, None, None).shape[1])


def snapshot_of_version_1(
    file: OpenFile, name: str, codebook: Codebook, *, packed: int, recent: int, sink_slots: int
) -> Snapshot:
    """Keys and values were apart, with heads before tokens. Sink slots came with the first page."""
    plan, pages = codebook.plan, page_count(packed)
    positions = file.tensor(f"{name}.sink_positions", torch.int32, None, None)
    (rows, held_slots), heads, key_dim = positions.shape, len(plan.strips) // 2, plan.codec(KEYS).dim
    if held_slots not in (0, sink_slots):
        raise ValueError(f"{name}.sink_positions contradicts the number of sinks or of packed tokens.")

    def joined(field: str, dtype: torch.dtype | None, *lead: int) -> Tensor:
        sides = [
            file.tensor(f"{name}.{side_name}.{field}", dtype, *lead, plan.codec(side).dim)
            for side, side_name in _SIDE_NAMES.items()
        ]
        return torch.cat(sides, -1)

    sides = {
        side: read_strips(file, f"{name}.{side_name}", plan.codec(side), rows, heads, pages)
        for side, side_name in _SIDE_NAMES.items()
    }
    pool = Pool.empty(codebook, rows * pages)
    for strip in range(len(plan.strips)):
        head, side = divmod(strip, 2)
        for target, source in zip(pool.strip(strip), sides[side], strict=True):
            target.copy_(source[:, head].flatten(0, 1))
    fitted, squares = torch.ones(rows, dtype=torch.bool), torch.zeros(rows, heads, key_dim)
    counts = torch.zeros(rows)
    if f"{name}.fitted" in file.tensors:
        fitted = file.tensor(f"{name}.fitted", torch.bool, rows)
        squares = file.tensor(f"{name}.query_squares", torch.float32, rows, heads, key_dim)
        counts = file.tensor(f"{name}.query_count", torch.float32, rows)
    sinks = joined("sinks", None, rows, heads, held_slots)
    return Snapshot(
        codebook=codebook,
        oldest=0,
        packed=packed,
        pages=pool.pages,
        page_table=_unshared_table(rows, pages),
        sinks=torch.nn.functional.pad(sinks, (0, 0, 0, sink_slots - held_slots)).transpose(1, 2),
        tail=joined("tail", None, rows, heads, recent).transpose(1, 2),
        sink_positions=torch.nn.functional.pad(positions, (0, sink_slots - held_slots), value=-1),
        order=joined("order", torch.int16, rows, heads),
        stretch=joined("stretch", torch.float32, rows, heads),
        fitted=fitted,
        query_squares=squares,
        query_counts=counts[:, None].expand(rows, heads),
        logit_variance=torch.zeros(rows, heads),
    )
