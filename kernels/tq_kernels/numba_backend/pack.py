"""Packing. A task takes one side of one head of a row, over a share of the pages that are due."""

from typing import NamedTuple

from numba import float32

from ..calls import RECENT_QUERIES, Span
from ..format import KEYS, PAGE, packable
from .fit import Tail, fit, is_counted, is_real
from .memory import Bytes, Floats, Longs, copy_bytes, offset, reader, stack_floats
from .pages import pack_page
from .runtime import Kernel, finishes_last, helper, inlined, next_task
from .views import (
    ABSENT,
    COUNTS,
    FITTED,
    LENGTH,
    OVERFLOWED,
    PACKED,
    SINKS,
    BatchView,
    StoreView,
    TensorView,
    add_scaled,
    exact_at,
    fill,
    floats_at,
    page_id,
    span_at,
    token_at,
)

_ZERO = float32(0.0)


class PackCall(NamedTuple):
    store: StoreView
    batch: BatchView
    query: TensorView
    scale: float
    real: Bytes
    real_stride: int
    real_start: int
    real_stop: int
    shares: int
    scratch: Floats  # [threads, 2, larger dim, PAGE]


_packable = inlined(packable)
_read_call = reader(PackCall)


@helper
def _tail(call: PackCall, span: Span, head: int, side: int, sinks_stop: int) -> Tail:
    store, counts = call.store, offset(call.store.counts, span.row * COUNTS)
    return Tail(
        row=span.row,
        head=head,
        side=side,
        dim=store.key_dim if side == KEYS else store.value_dim,
        channel=0 if side == KEYS else store.key_dim,
        packed=counts[PACKED] + 0,
        due=_packable(counts[LENGTH] + 0, store.window, store.granule),
        length=counts[LENGTH] + 0,
        sinks_stop=sinks_stop,
        real=offset(call.real, span.entry * call.real_stride),
        real_start=call.real_start,
        real_stop=call.real_stop,
    )


@helper
def _sinks_stop(store: StoreView, tail: Tail) -> int:
    """Free sink slots go to the first real tokens among those that are due."""
    position, free = tail.packed, store.sink_slots - store.counts[tail.row * COUNTS + SINKS]
    while free > 0 and position < tail.due:
        free -= is_real(tail, position)
        position += 1
    return position


@helper
def _is_to_be_fitted(store: StoreView, tail: Tail) -> bool:
    if store.counts[tail.row * COUNTS + FITTED]:
        return False
    position = tail.packed
    while position < tail.due and not is_counted(tail, position):
        position += 1
    return position < tail.due


@helper
def _has_pages(store: StoreView, tail: Tail) -> bool:
    stop = store.table_width + (tail.packed // PAGE if store.is_ring else 0)
    if tail.due > tail.packed:
        for page in range(tail.packed // PAGE, (tail.due + PAGE - 1) // PAGE):
            if page >= stop or not 0 <= page_id(store, tail.row, page * PAGE) < store.page_count:
                return False
    return True


@inlined
def _add_queries(call: PackCall, span: Span, tail: Tail, squares: Floats) -> int:
    """Add this call's real queries to squares [key dim], and return how many tokens they belong to."""
    store, group, count = call.store, call.query.heads // call.store.heads, 0
    spare, weight = stack_floats(store.key_dim), call.scale * call.scale / float32(group)
    for back in range(1, min(span.tokens, RECENT_QUERIES, tail.length) + 1):
        if is_real(tail, tail.length - back):
            count += 1
            for head in range(tail.head * group, (tail.head + 1) * group):
                data = token_at(call.query, span.entry, head, span.first + span.tokens - back)
                query = floats_at(data, call.query.kind, store.key_dim, spare)
                for channel in range(store.key_dim):
                    squares[channel] += weight * query[channel] * query[channel]
    return count


@helper
def _run_task(call: PackCall, number: int, scratch: Floats) -> None:
    store = call.store
    share, number = number % call.shares, number // call.shares
    side, number = number % 2, number // 2
    head, span = number % store.heads, span_at(call.batch, number // store.heads)
    tail = _tail(call, span, head, side, 0)
    if store.counts[span.row * COUNTS + OVERFLOWED] or not _has_pages(store, tail):
        return
    tail = _tail(call, span, head, side, _sinks_stop(store, tail))

    if not store.counts[span.row * COUNTS + FITTED]:
        head_index, squares = span.row * store.heads + head, stack_floats(store.key_dim)
        fill(squares, store.key_dim, _ZERO)
        count, fitting = 0, _is_to_be_fitted(store, tail)
        if side == KEYS and call.query.kind != ABSENT and (fitting or share == 0):
            count = _add_queries(call, span, tail, squares)
        if fitting:
            for channel in range(store.key_dim):
                total = squares[channel] + store.query_squares[head_index * store.key_dim + channel]
                squares[channel] = total / max(float32(1.0), float32(count) + store.query_counts[head_index])
            fit(store, tail, squares)
        elif count:
            add_scaled(offset(store.query_squares, head_index * store.key_dim), float32(1.0), squares, store.key_dim)
            store.query_counts[head_index] += float32(count)

    for page in range(tail.packed // PAGE + share, (tail.due + PAGE - 1) // PAGE, call.shares):
        if tail.due > tail.packed:
            pack_page(store, tail, max(tail.packed, page * PAGE), min(tail.due, (page + 1) * PAGE), scratch)


@helper
def _finish_row(call: PackCall, span: Span) -> None:
    store, counts = call.store, offset(call.store.counts, span.row * COUNTS)
    tail = _tail(call, span, 0, KEYS, 0)
    if counts[OVERFLOWED] or tail.due <= tail.packed:
        return
    if not _has_pages(store, tail):
        counts[OVERFLOWED] = 1
        return
    tail = _tail(call, span, 0, KEYS, _sinks_stop(store, tail))
    token_bytes = store.heads * (store.key_dim + store.value_dim) * store.exact_itemsize
    for position in range(tail.packed, tail.sinks_stop):
        if is_real(tail, position):
            token = exact_at(store, span.row, store.sink_slots + position % store.tail_slots, 0, 0)
            copy_bytes(exact_at(store, span.row, counts[SINKS] + 0, 0, 0), token, token_bytes)
            store.sink_positions[span.row * store.sink_slots + counts[SINKS]] = position
            counts[SINKS] += 1
    counts[FITTED] |= _is_to_be_fitted(store, tail)
    counts[PACKED] = tail.due


@Kernel
def pack(arguments: Bytes, progress: Longs, thread: int) -> None:
    call = _read_call(arguments, 0)
    tasks = call.batch.spans * call.store.heads * 2 * call.shares
    scratch = offset(call.scratch, thread * 2 * max(call.store.key_dim, call.store.value_dim) * PAGE)
    while True:
        number = next_task(progress)
        if number >= tasks:
            return
        _run_task(call, number, scratch)
        if finishes_last(progress, tasks):
            for index in range(call.batch.spans):
                _finish_row(call, span_at(call.batch, index))
