"""A store as the GPU kernels see it."""

from dataclasses import astuple, dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..format import KEYS, VALUES, Scaling, round_up
from ..once import once
from ..plan import Entry, Plan
from ..store import Count, Store
from .launching import Arguments

COUNTS = tl.constexpr(len(Count))
LENGTH, PACKED = tl.constexpr(int(Count.LENGTH)), tl.constexpr(int(Count.PACKED))
SINKS, FITTED = tl.constexpr(int(Count.SINKS)), tl.constexpr(int(Count.FITTED))
OVERFLOWED, TICKETS = tl.constexpr(int(Count.OVERFLOWED)), tl.constexpr(int(Count.TICKETS))
ENTRY = tl.constexpr(len(Entry._fields))
_COLUMNS = {name: column for column, name in enumerate(Entry._fields)}

# A partial result: the peak score, the total weight, a counter for `finish` that starts at zero, and then, aligned to
# 16 bytes, the weighted plain vectors and the weighted coords. Only a split of pages has coords, and one whose total is
# zero has no sums.
PEAK, TOTAL, TICKET, PLAIN_SUMS = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2), tl.constexpr(4)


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
    any_trellis: bool
    any_residual: bool
    folded_size: int  # floats of a folded query
    partial_size: int  # and of a partial result


_interned = once(Shape)


@once
def _shape(plan: Plan, sink_slots: int) -> Shape:
    key_dim, value_dim = plan.codec(KEYS).dim, plan.codec(VALUES).dim
    most_coords = max(plan.codecs[keys].coords for keys, _ in plan.model_tiers)
    shape = Shape(
        heads=len(plan.strips) // 2,
        key_dim=key_dim,
        value_dim=value_dim,
        channels=key_dim + value_dim,
        dim_block=max(32, triton.next_power_of_2(max(key_dim, value_dim))),
        sink_slots=sink_slots,
        most_segments=plan.most_segments,
        centred=plan.codec(KEYS).centred,
        any_trellis=any(segment.trellis for codec in plan.codecs for segment in codec.segments),
        any_residual=any(codec.segments[-1].scaling is Scaling.RESIDUAL for codec in plan.codecs),
        folded_size=round_up(most_coords, 16),
        partial_size=PLAIN_SUMS.value + 2 * value_dim,
    )
    return _interned(*astuple(shape))


def store_arguments(store: Store) -> Arguments:
    """The arguments that every kernel of a store takes."""
    if "triton" not in store.launch_arguments:
        codebook = store.pool.codebook
        pointers = Pointers(
            pages=store.pool.pages, constants=codebook.constants, entries=codebook.entries, **store.rows._asdict()
        )
        store.launch_arguments["triton"] = Arguments(store=pointers, SHAPE=_shape(store.plan, store.sink_slots))
    return store.launch_arguments["triton"]


@triton.constexpr_function
def is_half(pointer_type: Any) -> bool:
    return pointer_type.element_ty.primitive_bitwidth == 16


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
def first_result(
    entry: tl.tensor,
    first_token: tl.tensor,
    token_count: tl.tensor,
    tokens: tl.tensor,
    head: tl.tensor,
    group: tl.tensor,
    SHAPE: tl.constexpr,
) -> tl.tensor:
    """Queries and their results go by span, then by KV head, then through its query heads, then through the tokens."""
    return ((entry * tokens + first_token) * SHAPE.heads + head * token_count) * group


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
