"""Copying new tokens into the tails. A task takes up to PAGE tokens of one span."""

from typing import NamedTuple

from ..format import PAGE
from .memory import Bytes, Longs, copy_bytes, offset, reader
from .runtime import Kernel, finishes_last, inlined, next_task
from .views import COUNTS, LENGTH, OVERFLOWED, PACKED, BatchView, StoreView, TensorView, exact_at, span_at, token_at


class AppendCall(NamedTuple):
    store: StoreView
    batch: BatchView
    keys: TensorView
    values: TensorView
    tasks_a_span: int


_read_call = reader(AppendCall)


@inlined
def _fits(store: StoreView, row: int, tokens: int) -> bool:
    counts = offset(store.counts, row * COUNTS)
    length = counts[LENGTH] + tokens
    return length <= store.max_length and length - counts[PACKED] <= store.tail_slots and counts[OVERFLOWED] == 0


@Kernel
def append(arguments: Bytes, progress: Longs, thread: int) -> None:
    call = _read_call(arguments, 0)
    store, tasks = call.store, call.batch.spans * call.tasks_a_span
    while True:
        task = next_task(progress)
        if task >= tasks:
            return
        span, first = span_at(call.batch, task // call.tasks_a_span), task % call.tasks_a_span * PAGE
        if _fits(store, span.row, span.tokens):
            for token in range(first, min(span.tokens, first + PAGE)):
                slot = store.sink_slots + (store.counts[span.row * COUNTS + LENGTH] + token) % store.tail_slots
                for head in range(store.heads):
                    key = token_at(call.keys, span.entry, head, span.first + token)
                    value = token_at(call.values, span.entry, head, span.first + token)
                    target = exact_at(store, span.row, slot, head, 0)
                    key_bytes = store.key_dim * store.exact_itemsize
                    copy_bytes(target, key, key_bytes)
                    copy_bytes(offset(target, key_bytes), value, store.value_dim * store.exact_itemsize)
        if finishes_last(progress, tasks):
            for index in range(call.batch.spans):
                span = span_at(call.batch, index)
                if _fits(store, span.row, span.tokens):
                    store.counts[span.row * COUNTS + LENGTH] += span.tokens
                else:
                    store.counts[span.row * COUNTS + OVERFLOWED] = 1
