"""A store as the GPU kernels see it."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..plan import Entry
from ..store import Count, Store

COUNTS = tl.constexpr(len(Count))
LENGTH, PACKED = tl.constexpr(int(Count.LENGTH)), tl.constexpr(int(Count.PACKED))
SINKS, FITTED = tl.constexpr(int(Count.SINKS)), tl.constexpr(int(Count.FITTED))
OVERFLOWED, TICKETS = tl.constexpr(int(Count.OVERFLOWED)), tl.constexpr(int(Count.TICKETS))
ENTRY = tl.constexpr(len(Entry._fields))
_COLUMNS = {name: column for column, name in enumerate(Entry._fields)}


class Pointers(NamedTuple):
    """The tensors of a Store, under their own names."""

    pages: Any
    constants: Any
    entries: Any
    counts: Any
    page_table: Any
    sink_positions: Any
    exact: Any
    order: Any
    stretch: Any
    query_squares: Any
    query_counts: Any
    logit_variance: Any


@dataclass(frozen=True, eq=False)
class Shape:
    """What is fixed at compile time. Every launch hashes it, so it goes by identity."""

    heads: int
    key_dim: int
    value_dim: int
    channels: int
    dim_block: int  # a power of two that holds either side
    sink_slots: int
    most_segments: int
    centred: bool


_shape = functools.cache(Shape)


def store_arguments(store: Store) -> dict[str, Any]:
    """The arguments that every kernel of a store takes."""
    if "triton" not in store.launch_arguments:
        codebook = store.pool.codebook
        shape = _shape(
            heads=store.heads,
            key_dim=store.key_dim,
            value_dim=store.value_dim,
            channels=store.key_dim + store.value_dim,
            dim_block=max(32, triton.next_power_of_2(max(store.key_dim, store.value_dim))),
            sink_slots=store.sink_slots,
            most_segments=store.plan.most_segments,
            centred=store.plan.codec(0).centred,
        )
        pointers = Pointers(
            pages=store.pool.pages, constants=codebook.constants, entries=codebook.entries, **store.rows._asdict()
        )
        store.launch_arguments["triton"] = {"store": pointers, "SHAPE": shape}
    return store.launch_arguments["triton"]


@triton.constexpr_function
def _column(name: str) -> int:
    return _COLUMNS[name]


@triton.jit
def field(entry_ptr: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    return tl.load(entry_ptr + _column(NAME))


@triton.jit
def float_field(entry_ptr: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    return field(entry_ptr, NAME).to(tl.float32, bitcast=True)


@triton.jit
def first_entry(store: tl.tuple, head: tl.tensor, side: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    return store.entries + (2 * head + side) * (SHAPE.most_segments * ENTRY)


@triton.jit
def span_at(spans_ptr: tl.tensor, index: tl.tensor, tokens: tl.tensor) -> tl.tuple:
    """The fields of a Span."""
    if spans_ptr is None:
        span = (index.to(tl.int64), index.to(tl.int64), tokens * 0, tokens)
    else:
        row, entry = tl.load(spans_ptr + 4 * index), tl.load(spans_ptr + 4 * index + 1)
        span = (
            row.to(tl.int64),
            entry.to(tl.int64),
            tl.load(spans_ptr + 4 * index + 2),
            tl.load(spans_ptr + 4 * index + 3),
        )
    return span


@triton.jit
def exact_at(
    store: tl.tuple, row: tl.tensor, slot: tl.tensor, head: tl.tensor, row_stride: tl.tensor, SHAPE: tl.constexpr
) -> tl.tensor:
    return store.exact + row * row_stride + (slot * SHAPE.heads + head).to(tl.int64) * SHAPE.channels


@triton.jit
def aligned(offset: tl.tensor, MULTIPLE: tl.constexpr) -> tl.tensor:
    """An offset that is such a multiple already. Knowing it, the compiler loads wide and prefetches."""
    return offset // MULTIPLE * MULTIPLE


@triton.jit
def as_bfloat16(words_ptr: tl.tensor) -> tl.tensor:
    return words_ptr.to(tl.pointer_type(tl.bfloat16), bitcast=True)


@triton.jit
def is_last_program(counts_ptr: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """True in one of a row's programs, once all have finished with the row's counts and its tail."""
    tl.debug_barrier()
    is_last = tl.atomic_add(counts_ptr + TICKETS, 1) == programs - 1
    tl.store(counts_ptr + TICKETS, 0, is_last)
    return is_last
