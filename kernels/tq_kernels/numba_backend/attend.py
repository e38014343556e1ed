"""Fused attention. A task takes a few queries of one KV head over one share of the row's tokens."""

import math
from typing import NamedTuple

from numba import float32

from ..format import KEYS, PAGE, VALUES
from . import simd
from .integer_loops import round_query
from .loops import SUM_LANES, Operands
from .memory import Bytes, Floats, Longs, Words, as_bytes, as_longs, exists, offset, reader, stack_floats
from .products import Product, run_product
from .runtime import Kernel, finishes_last, helper, inlined, next_task
from .views import (
    ABSENT,
    BFLOAT16,
    BOOL,
    COUNTS,
    LENGTH,
    OVERFLOWED,
    PACKED,
    SINKS,
    BatchView,
    StoreView,
    TensorView,
    add_scaled,
    dot,
    exact_at,
    fill,
    floats_at,
    from_bfloat16,
    read_entry,
    span_at,
    token_at,
)

_LOG2_E = float32(1.4426950408889634)
_LOWEST = float32(-1e30)  # a running maximum that is still finite when every score so far is -inf
_HIDDEN = float32(-math.inf)


class AttendCall(NamedTuple):
    store: StoreView
    batch: BatchView
    query: TensorView
    mask: TensorView
    mask_itemsize: int
    mask_start: int
    causal: int
    lookback: int
    scale: float
    softcap: float
    sink_logits: Floats
    limit: float
    products: Bytes  # of a Product for each entry
    lanes: int  # queries a task
    query_blocks: int  # tasks that the longest span's queries of one head take
    splits: int
    partial: Floats  # [batch, query heads, tokens, splits, (peak, total, sums)]
    output: Floats  # [batch, query heads, tokens, value dim]


class Task(NamedTuple):
    """A few queries and their running softmax. Scores are in base 2, and sums are relative to 2^peak."""

    row: int
    head: int
    lanes: int
    start: int  # the first position that they may see
    stops: Longs  # [lanes]: and the first that each may not
    masks: Longs  # [lanes]: the byte in the mask for position 0
    queries: Floats  # [lanes, key dim]
    scores: Floats  # [lanes, PAGE]
    peaks: Floats  # [lanes]
    totals: Floats  # [lanes]
    masses: Floats  # [lanes]: the weight of the latest scores
    sums: Floats  # [lanes, value dim]
    coded: Floats  # [value dim, lanes, SUM_LANES]: the part of the sums that is still to be unfolded
    spare: Floats  # room for a token, or for a page of the mask


_read_call, _read_product = reader(AttendCall), reader(Product)


@helper
def _restrict(call: AttendCall, task: Task, slot: int, position: int, count: int) -> None:
    """Cap and mask `count` scores from `slot` on, which belong to the positions from `position` on."""
    for lane in range(task.lanes):
        scores = offset(task.scores, lane * PAGE + slot)
        first = min(count, max(0, task.start - position))
        stop = max(first, min(count, task.stops[lane] - position))
        fill(scores, first, _HIDDEN)
        fill(offset(scores, stop), count - stop, _HIDDEN)
        visible = offset(scores, first)
        if call.softcap > 0:
            cap = call.softcap * _LOG2_E
            for index in range(stop - first):
                if visible[index] != _HIDDEN:
                    visible[index] = cap * math.tanh(visible[index] / cap)
        mask = offset(call.mask.data, task.masks[lane] + (position + first) * call.mask_itemsize)
        if call.mask.kind == BOOL:
            for index in range(stop - first):
                visible[index] = visible[index] if mask[index] else _HIDDEN
        elif call.mask.kind != ABSENT:
            add_scaled(visible, _LOG2_E, floats_at(mask, call.mask.kind, stop - first, task.spare), stop - first)


@helper
def _weigh(task: Task, value_dim: int, count: int) -> None:
    """Turn the first `count` scores into weights and the rest into zeros, rescaling the sums if a peak rises."""
    for lane in range(task.lanes):
        scores = offset(task.scores, lane * PAGE)
        fill(offset(scores, count), PAGE - count, _HIDDEN)
        peak = simd.highest(scores, task.peaks[lane])
        if peak > task.peaks[lane]:
            decay = math.exp((task.peaks[lane] - peak) / _LOG2_E)
            task.peaks[lane] = peak
            task.totals[lane] *= decay
            for channel in range(value_dim):
                task.sums[lane * value_dim + channel] *= decay
                coded = offset(task.coded, (channel * task.lanes + lane) * SUM_LANES)
                for index in range(SUM_LANES):
                    coded[index] *= decay
        task.masses[lane] = simd.exponentiate(scores, peak)
        task.totals[lane] += task.masses[lane]


@inlined
def _fold(call: AttendCall, task: Task, folded: Floats) -> None:
    """Fill folded [coords, lanes], whose product with a key's coords is the queries' with the key, its mean aside."""
    store, coords = call.store, stack_floats(call.store.key_dim)
    entries = (2 * task.head + KEYS) * store.most_segments
    basis = (task.row * store.heads + task.head) * (store.key_dim + store.value_dim)
    ranked = task.spare
    for lane in range(task.lanes):
        for rank in range(store.key_dim):
            ranked[rank] = task.queries[lane * store.key_dim + store.order[basis + rank]] * store.stretch[basis + rank]
        for segment in range(read_entry(store.entries, entries).segments):
            entry = read_entry(store.entries, entries + segment)
            for channel in range(entry.channels):
                rotation = offset(store.constants, entry.rotation + channel * store.key_dim + entry.first_rank)
                coords[channel] = dot(rotation, offset(ranked, entry.first_rank), entry.rank_count)
            given = offset(folded, entry.first_coord * task.lanes)
            top_number = _read_product(call.products, entries + segment).top_number
            if top_number:
                round_query(coords, entry.channels, top_number, lane, task.lanes, given)
            else:
                for channel in range(entry.channels):
                    given[channel * task.lanes + lane] = coords[channel]


@inlined
def _unfold(store: StoreView, task: Task) -> None:
    entries = (2 * task.head + VALUES) * store.most_segments
    basis = (task.row * store.heads + task.head) * (store.key_dim + store.value_dim) + store.key_dim
    ranked = task.spare
    for lane in range(task.lanes):
        fill(ranked, store.value_dim, float32(0.0))
        for segment in range(read_entry(store.entries, entries).segments):
            entry = read_entry(store.entries, entries + segment)
            for channel in range(entry.channels):
                coord = float32(0.0)
                for index in range(SUM_LANES):
                    coord += task.coded[((entry.first_coord + channel) * task.lanes + lane) * SUM_LANES + index]
                rotation = offset(store.constants, entry.rotation + channel * store.value_dim + entry.first_rank)
                add_scaled(offset(ranked, entry.first_rank), coord, rotation, entry.rank_count)
        for rank in range(store.value_dim):
            task.sums[lane * store.value_dim + store.order[basis + rank]] += ranked[rank] * store.stretch[basis + rank]


@inlined
def _run_products(call: AttendCall, task: Task, page: Words, next_page: Words, side: int, folded: Floats) -> None:
    entries = (2 * task.head + side) * call.store.most_segments
    for segment in range(read_entry(call.store.entries, entries).segments):
        entry = read_entry(call.store.entries, entries + segment)
        coord = entry.first_coord * task.lanes
        operands = Operands(
            codes=offset(page, entry.codes),
            next_codes=offset(next_page, entry.codes),
            scales=offset(page, entry.scales),
            levels=offset(call.store.constants, entry.levels),
            streams=entry.channels // 2,
            given=offset(folded, coord) if side == KEYS else task.scores,
            result=task.scores if side == KEYS else offset(task.coded, coord * SUM_LANES),
        )
        run_product(_read_product(call.products, entries + segment).address, operands)


@helper
def _attend_pages(call: AttendCall, task: Task, start: int, stop: int) -> None:
    store = call.store
    keys = read_entry(store.entries, (2 * task.head + KEYS) * store.most_segments)
    values = read_entry(store.entries, (2 * task.head + VALUES) * store.most_segments)
    key_means, value_means = store.key_dim * keys.centred, store.value_dim * values.centred
    folded = stack_floats(2 * store.key_dim * task.lanes)
    _fold(call, task, folded)
    table = offset(store.page_table, task.row * store.table_width)
    for position in range(start, stop, PAGE):
        page = offset(store.pages, table[position // PAGE] * store.page_stride)
        next_page = offset(store.pages, table[min(position + PAGE, stop - 1) // PAGE] * store.page_stride)
        mean = floats_at(as_bytes(offset(page, keys.mean)), BFLOAT16, key_means, task.spare)
        for lane in range(task.lanes):
            shared = dot(offset(task.queries, lane * store.key_dim), mean, key_means)
            for slot in range(PAGE):
                task.scores[lane * PAGE + slot] = _HIDDEN if from_bfloat16(page[keys.scales + slot]) < 0 else shared
        _run_products(call, task, page, next_page, KEYS, folded)
        _restrict(call, task, 0, position, min(PAGE, stop - position))
        _weigh(task, store.value_dim, min(PAGE, stop - position))
        _run_products(call, task, page, next_page, VALUES, folded)
        mean = floats_at(as_bytes(offset(page, values.mean)), BFLOAT16, value_means, task.spare)
        for lane in range(task.lanes):
            add_scaled(offset(task.sums, lane * store.value_dim), task.masses[lane], mean, value_means)
    _unfold(store, task)


@helper
def _attend_exact(call: AttendCall, task: Task, first_slot: int, count: int, position: int) -> None:
    """Up to PAGE consecutive slots: the tail's from `position` on, or sinks."""
    store = call.store
    for index in range(count):
        data = exact_at(store, task.row, first_slot + index, task.head, 0)
        key = floats_at(data, store.exact_kind, store.key_dim, task.spare)
        for lane in range(task.lanes):
            task.scores[lane * PAGE + index] = dot(offset(task.queries, lane * store.key_dim), key, store.key_dim)
    if first_slot >= store.sink_slots:
        _restrict(call, task, 0, position, count)
    else:
        for index in range(count):
            _restrict(call, task, index, store.sink_positions[task.row * store.sink_slots + first_slot + index] + 0, 1)
    _weigh(task, store.value_dim, count)
    for index in range(count):
        data = exact_at(store, task.row, first_slot + index, task.head, store.key_dim)
        value = floats_at(data, store.exact_kind, store.value_dim, task.spare)
        for lane in range(task.lanes):
            weight = task.scores[lane * PAGE + index]
            add_scaled(offset(task.sums, lane * store.value_dim), weight, value, store.value_dim)


@inlined
def _attend_share(call: AttendCall, task: Task, split: int) -> None:
    store, counts = call.store, offset(call.store.counts, task.row * COUNTS)
    for slot in range(0, counts[SINKS] if split == 0 else 0, PAGE):
        _attend_exact(call, task, slot, min(PAGE, counts[SINKS] - slot), 0)

    tail_start = max(task.start, counts[PACKED])
    position = tail_start + (counts[LENGTH] - tail_start) * split // call.splits
    stop = tail_start + (counts[LENGTH] - tail_start) * (split + 1) // call.splits
    while position < stop:
        slot = position % store.tail_slots
        count = min(PAGE, stop - position, store.tail_slots - slot)
        _attend_exact(call, task, store.sink_slots + slot, count, position)
        position += count

    first_page = task.start // PAGE
    pages = (counts[PACKED] + PAGE - 1) // PAGE - first_page
    start = (first_page + pages * split // call.splits) * PAGE
    stop = min(counts[PACKED], (first_page + pages * (split + 1) // call.splits) * PAGE)
    if start < stop and pages > 0:
        _attend_pages(call, task, start, stop)


@helper
def _run_task(call: AttendCall, number: int) -> None:
    store, group = call.store, call.query.heads // call.store.heads
    split, number = number % call.splits, number // call.splits
    first_query, number = number % call.query_blocks * call.lanes, number // call.query_blocks
    head, span = number % store.heads, span_at(call.batch, number // store.heads)
    if first_query >= group * span.tokens:
        return
    length, lanes = store.counts[span.row * COUNTS + LENGTH], call.lanes
    start, stop = max(0, length - call.lookback), length + 0
    if call.mask.kind != ABSENT:
        start, stop = max(start, call.mask_start), min(stop, call.mask_start + call.mask.size)
    task = Task(
        row=span.row,
        head=head,
        lanes=lanes,
        start=start,
        stops=as_longs(stack_floats(2 * lanes)),
        masks=as_longs(stack_floats(2 * lanes)),
        queries=stack_floats(lanes * store.key_dim),
        scores=stack_floats(lanes * PAGE),
        peaks=stack_floats(lanes),
        totals=stack_floats(lanes),
        masses=stack_floats(lanes),
        sums=stack_floats(lanes * store.value_dim),
        coded=stack_floats(store.value_dim * lanes * SUM_LANES),
        spare=stack_floats(max(PAGE, store.key_dim, store.value_dim)),
    )
    fill(task.peaks, lanes, _LOWEST)
    fill(task.totals, lanes, float32(0.0))
    fill(task.sums, lanes * store.value_dim, float32(0.0))
    fill(task.coded, store.value_dim * lanes * SUM_LANES, float32(0.0))
    results = as_longs(stack_floats(2 * lanes))
    for lane in range(lanes):  # lanes past the last query repeat it
        member, token = divmod(min(first_query + lane, group * span.tokens - 1), span.tokens)
        query_head, place = head * group + member, span.first + token
        query = floats_at(
            token_at(call.query, span.entry, query_head, place), call.query.kind, store.key_dim, task.spare
        )
        for channel in range(store.key_dim):
            task.queries[lane * store.key_dim + channel] = query[channel] * (call.scale * _LOG2_E)
        task.stops[lane] = min(stop, length - span.tokens + token + 1) if call.causal else stop
        mask_row = (
            span.entry * call.mask.batch_stride + query_head * call.mask.head_stride + place * call.mask.token_stride
        )
        task.masks[lane] = mask_row - call.mask_start * call.mask_itemsize
        results[lane] = (span.entry * call.query.heads + query_head) * call.batch.tokens + place

    if store.counts[span.row * COUNTS + OVERFLOWED]:
        fill(task.totals, lanes, float32(math.nan))
    else:
        _attend_share(call, task, split)
    for lane in range(lanes):
        result = offset(call.partial, (results[lane] * call.splits + split) * (2 + store.value_dim))
        result[0], result[1] = task.peaks[lane], task.totals[lane]
        for channel in range(store.value_dim):
            result[2 + channel] = task.sums[lane * store.value_dim + channel]


@inlined
def _merge(call: AttendCall, query: int) -> None:
    dim = call.store.value_dim
    parts, output = offset(call.partial, query * call.splits * (2 + dim)), offset(call.output, query * dim)
    peak, total = _LOWEST, float32(0.0)
    for split in range(call.splits):
        peak = max(peak, parts[split * (2 + dim)])
    if exists(call.sink_logits):
        sink = call.sink_logits[query // call.batch.tokens % call.query.heads] * _LOG2_E
        peak = max(peak, sink)
        total = math.exp((sink - peak) / _LOG2_E)
    fill(output, dim, float32(0.0))
    for split in range(call.splits):
        part = offset(parts, split * (2 + dim))
        decay = math.exp((part[0] - peak) / _LOG2_E)
        total += decay * part[1]
        add_scaled(output, decay, offset(part, 2), dim)
    for channel in range(dim):
        value = output[channel] / total if total != 0 else float32(0.0)
        output[channel] = math.copysign(call.limit, value) if abs(value) > call.limit else value


@Kernel
def attend(arguments: Bytes, progress: Longs, thread: int) -> None:
    call = _read_call(arguments, 0)
    tasks = call.batch.spans * call.store.heads * call.query_blocks * call.splits
    while True:
        number = next_task(progress)
        if number >= tasks:
            return
        _run_task(call, number)
        if finishes_last(progress, tasks):
            entries = 1 if exists(call.batch.table) else call.batch.spans
            for query in range(entries * call.query.heads * call.batch.tokens):
                _merge(call, query)
