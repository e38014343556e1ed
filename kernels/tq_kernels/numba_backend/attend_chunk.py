"""Fused attention for many queries. A task takes some hundreds of one KV head's, over all of the row's tokens."""

import math

from numba import float32

from ..calls import Span
from ..format import PAGE
from .attend import LONG_PAGES, merge
from .chunk_pages import ChunkCall, Work, attend_pages, nth_tile
from .matrices import Matrix, add_tile_product, add_transposed_product
from .memory import Bytes, Longs, as_bytes, copy_bytes, offset, reader, stack_floats
from .runtime import Kernel, helper, inlined, next_task
from .softmax import LOG2_E, LOWEST, mask_row, visible_range
from .tile_loops import TILE
from .tiles import highest, restrict, sees_all, tile_floats, weigh
from .views import COUNTS, LENGTH, OVERFLOWED, PACKED, SINKS, exact_at, fill, floats_at, span_at, token_at

_ZERO = float32(0.0)
_read_call = reader(ChunkCall)


def scratch_floats(key_dim: int, value_dim: int, *, coords: int, queries: int) -> int:
    """The floats that one thread needs."""
    return 2 * coords * PAGE + max(PAGE, coords) * TILE + queries // TILE * tile_floats(key_dim, value_dim, coords)


@inlined
def _query_number(call: ChunkCall, span: Span, number: int) -> tuple[int, int]:
    """Which member of the group of query heads, and which token, a query is. Those past the last repeat it."""
    group = call.attention.query.heads // call.attention.store.heads
    return divmod(min(number, group * span.tokens - 1), span.tokens)


@helper
def _start_tiles(call: ChunkCall, work: Work, span: Span, first_query: int, length: int, stop: int) -> None:
    attention, dim = call.attention, call.attention.store.key_dim
    group, spare = attention.query.heads // attention.store.heads, stack_floats(dim)
    for number in range(work.tile_count):
        tile = nth_tile(call, work, number)
        fill(tile.peaks, TILE, LOWEST)
        fill(tile.totals, TILE, _ZERO)
        fill(tile.sums, attention.store.value_dim * TILE, _ZERO)
        fill(tile.coded, call.coords * TILE, _ZERO)
        for lane in range(TILE):
            member, token = _query_number(call, span, first_query + number * TILE + lane)
            query_head, place = work.head * group + member, span.first + token
            query = floats_at(
                token_at(attention.query, span.entry, query_head, place), attention.query.kind, dim, spare
            )
            for channel in range(dim):
                tile.queries[channel * TILE + lane] = query[channel] * (attention.scale * LOG2_E)
            tile.stops[lane] = min(stop, length - span.tokens + token + 1) if attention.causal else stop
            tile.masks[lane] = mask_row(attention, span.entry, query_head, place)


@helper
def _attend_exact(call: ChunkCall, work: Work, first_slot: int, count: int, position: int) -> None:
    """Attend to up to PAGE consecutive slots: the tail's from `position` on, or sinks. It comes before the pages."""
    attention, view, spare = call.attention, call.attention.store, stack_floats(PAGE)
    key_dim, value_dim, are_sinks = view.key_dim, view.value_dim, first_slot < view.sink_slots
    token, ones = stack_floats(key_dim + value_dim), stack_floats(PAGE)
    fill(ones, PAGE, float32(1.0))
    for index in range(count):
        stored = exact_at(view, work.row, first_slot + index, work.head, 0)
        channels = floats_at(stored, view.exact_kind, key_dim + value_dim, token)
        copy_bytes(as_bytes(offset(work.keys, index * key_dim)), as_bytes(channels), 4 * key_dim)
        copy_bytes(as_bytes(offset(work.values, index * value_dim)), as_bytes(offset(channels, key_dim)), 4 * value_dim)
    for number in range(work.tile_count):
        tile, seen = nth_tile(call, work, number), count if are_sinks else 0
        for lane in range(TILE):
            seen = max(seen, min(count, tile.stops[lane] - position))
        if not seen:
            continue
        scores = Matrix(work.scores, TILE, seen, TILE)
        fill(work.scores, seen * TILE, _ZERO)
        add_tile_product(scores, Matrix(work.keys, key_dim, seen, key_dim), Matrix(tile.queries, TILE, key_dim, TILE))
        if are_sinks:
            for index in range(count):
                place = view.sink_positions[work.row * view.sink_slots + first_slot + index] + 0
                restrict(attention, tile, offset(work.scores, index * TILE), work.start, place, 1, spare)
        elif not sees_all(attention, tile, work.start, position, seen):
            restrict(attention, tile, work.scores, work.start, position, seen, spare)
        weigh(tile, work.scores, seen, highest(work.scores, seen), ones, tile.sums, value_dim)
        values = Matrix(work.values, value_dim, seen, value_dim)
        add_transposed_product(Matrix(tile.sums, TILE, value_dim, TILE), values, scores)


@inlined
def _attend_row(call: ChunkCall, work: Work, stop: int) -> None:
    view = call.attention.store
    counts = offset(view.counts, work.row * COUNTS)
    for slot in range(0, counts[SINKS], PAGE):
        _attend_exact(call, work, slot, min(PAGE, counts[SINKS] - slot), stop)
    position = max(work.start, counts[PACKED])
    while position < stop:
        slot = position % view.tail_slots
        count = min(PAGE, stop - position, view.tail_slots - slot)
        _attend_exact(call, work, view.sink_slots + slot, count, position)
        position += count
    first_page = work.start // PAGE
    pages = (counts[PACKED] + PAGE - 1) // PAGE - first_page
    if pages > 0:
        attend_pages(call, work, first_page * PAGE, counts[PACKED] + 0, call.per_word if pages >= LONG_PAGES else 0)


@helper
def _run_task(call: ChunkCall, number: int, thread: int) -> None:
    attention, view = call.attention, call.attention.store
    first_query, number = number % attention.query_blocks * attention.lanes, number // attention.query_blocks
    head, span = number % view.heads, span_at(attention.batch, number // view.heads)
    group = attention.query.heads // view.heads
    queries = min(attention.lanes, group * span.tokens - first_query)
    if queries <= 0:
        return
    length, room = view.counts[span.row * COUNTS + LENGTH] + 0, offset(call.scratch, thread * call.scratch_size)
    start, stop = visible_range(attention, length)
    scores = offset(room, 2 * call.coords * PAGE)
    work = Work(
        row=span.row,
        head=head,
        start=start,
        tile_count=(queries + TILE - 1) // TILE,
        keys=room,
        values=offset(room, call.coords * PAGE),
        scores=scores,
        tiles=offset(scores, max(PAGE, call.coords) * TILE),
    )
    _start_tiles(call, work, span, first_query, length, stop)
    has_overflowed = view.counts[span.row * COUNTS + OVERFLOWED]
    if not has_overflowed:
        _attend_row(call, work, stop)
    result = stack_floats(2 + view.value_dim)
    for query in range(queries):
        tile, lane = nth_tile(call, work, query // TILE), query % TILE
        result[0], result[1] = tile.peaks[lane], float32(math.nan) if has_overflowed else tile.totals[lane]
        for channel in range(view.value_dim):
            result[2 + channel] = tile.sums[channel * TILE + lane]
        member, token = _query_number(call, span, first_query + query)
        query_head = span.entry * attention.query.heads + head * group + member
        merge(attention, query_head * attention.batch.tokens + span.first + token, result)


@Kernel
def attend_chunk(arguments: Bytes, progress: Longs, thread: int) -> None:
    call = _read_call(arguments, 0)
    tasks = call.attention.batch.spans * call.attention.store.heads * call.attention.query_blocks
    while True:
        number = next_task(progress)
        if number >= tasks:
            return
        _run_task(call, number, thread)
