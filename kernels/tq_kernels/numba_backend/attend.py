"""Fused attention. A task takes a few queries of one KV head over one share of the row's tokens."""

import math

from numba import float32

from ..format import PAGE
from .attend_exact import attend_exact
from .attend_pages import attend_pages
from .loops import SUM_LANES
from .memory import Bytes, Floats, Longs, as_longs, exists, offset, reader, stack_floats
from .runtime import Kernel, finishes_last, helper, inlined, next_task
from .softmax import LOG2_E, LOWEST, AttendCall, Task, mask_row, visible_range
from .views import (
    COUNTS,
    LENGTH,
    OVERFLOWED,
    PACKED,
    SINKS,
    add_scaled,
    fill,
    floats_at,
    span_at,
    token_at,
)

# From so many pages on, a row's products are in bytes where the processor can. With fewer, that would save little time.
LONG_PAGES = 8
_read_call = reader(AttendCall)


@inlined
def _attend_share(call: AttendCall, task: Task, split: int) -> None:
    store, counts = call.store, offset(call.store.counts, task.row * COUNTS)
    if split == 0:
        for slot in range(0, counts[SINKS], PAGE):
            attend_exact(call, task, slot, min(PAGE, counts[SINKS] - slot), 0)

    tail_start, tail_stop = max(task.start, counts[PACKED]), 0
    for lane in range(task.lanes):
        tail_stop = max(tail_stop, tail_start, task.stops[lane])
    position = tail_start + (tail_stop - tail_start) * split // call.splits
    stop = tail_start + (tail_stop - tail_start) * (split + 1) // call.splits
    while position < stop:
        slot = position % store.tail_slots
        count = min(PAGE, stop - position, store.tail_slots - slot)
        attend_exact(call, task, store.sink_slots + slot, count, position)
        position += count

    first_page = task.start // PAGE
    pages = (counts[PACKED] + PAGE - 1) // PAGE - first_page
    start = (first_page + pages * split // call.splits) * PAGE
    stop = min(counts[PACKED], (first_page + pages * (split + 1) // call.splits) * PAGE)
    if start < stop and pages > 0:
        attend_pages(call, task, call.long_products if pages >= LONG_PAGES else call.products, start, stop)


@helper
def _run_task(call: AttendCall, number: int) -> None:
    store, group = call.store, call.query.heads // call.store.heads
    split, number = number % call.splits, number // call.splits
    first_query, number = number % call.query_blocks * call.lanes, number // call.query_blocks
    head, span = number % store.heads, span_at(call.batch, number // store.heads)
    if first_query >= group * span.tokens:
        return
    length, lanes = store.counts[span.row * COUNTS + LENGTH], call.lanes
    start, stop = visible_range(call, length + 0)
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
        spare=stack_floats(max(PAGE, lanes * store.key_dim, lanes * store.value_dim)),
    )
    fill(task.peaks, lanes, LOWEST)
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
            task.queries[lane * store.key_dim + channel] = query[channel] * (call.scale * LOG2_E)
        task.stops[lane] = min(stop, length - span.tokens + token + 1) if call.causal else stop
        task.masks[lane] = mask_row(call, span.entry, query_head, place)
        results[lane] = (span.entry * call.query.heads + query_head) * call.batch.tokens + place

    if store.counts[span.row * COUNTS + OVERFLOWED]:
        fill(task.totals, lanes, float32(math.nan))
    else:
        _attend_share(call, task, split)
    only_part = stack_floats(2 + store.value_dim)
    for lane in range(lanes):
        result = offset(call.partial, (results[lane] * call.splits + split) * (2 + store.value_dim))
        result = result if call.splits > 1 else only_part
        result[0], result[1] = task.peaks[lane], task.totals[lane]
        for channel in range(store.value_dim):
            result[2 + channel] = task.sums[lane * store.value_dim + channel]
        if call.splits == 1:
            merge(call, results[lane], only_part)


@helper
def merge(call: AttendCall, query: int, parts: Floats) -> None:
    dim = call.store.value_dim
    output = offset(call.output, query * dim)
    peak, total = LOWEST, float32(0.0)
    for split in range(call.splits):
        peak = max(peak, parts[split * (2 + dim)])
    if exists(call.sink_logits):
        sink = call.sink_logits[query // call.batch.tokens % call.query.heads] * LOG2_E
        peak = max(peak, sink)
        total = math.exp((sink - peak) / LOG2_E)
    fill(output, dim, float32(0.0))
    for split in range(call.splits):
        part = offset(parts, split * (2 + dim))
        decay = math.exp((part[0] - peak) / LOG2_E)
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
        if call.splits > 1 and finishes_last(progress, tasks):
            entries = 1 if exists(call.batch.table) else call.batch.spans
            for query in range(entries * call.query.heads * call.batch.tokens):
                merge(call, query, offset(call.partial, query * call.splits * (2 + call.store.value_dim)))
