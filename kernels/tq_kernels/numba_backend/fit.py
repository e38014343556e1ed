"""Which of a tail's tokens count, and the basis that is fitted on them. torch_backend/fit.py gives the reasons."""

import math
from typing import NamedTuple

from numba import float32

from ..format import ENERGY_FLOOR, KEYS, LEAST_ENERGY, PAGE
from .memory import Bytes, Floats, as_ints, exists, stack_floats
from .runtime import helper, inlined
from .views import StoreView, add_scaled, exact_at, fill, floats_at, read_entry

_ZERO, _ONE, _LARGEST = float32(0.0), float32(1.0), float32(3.4028234e38)


class Tail(NamedTuple):
    """One side of one head of a row's tail, whose positions `packed` to `due` - 1 are to be packed."""

    row: int
    head: int
    side: int
    dim: int
    channel: int  # where the side begins among a token's channels
    packed: int
    due: int
    length: int
    sinks_stop: int  # the real tokens before this position become sinks
    real: Bytes  # null if every token is real
    real_start: int
    real_stop: int


@inlined
def is_real(tail: Tail, position: int) -> bool:
    if not exists(tail.real):
        return True
    return tail.real_start <= position < tail.real_stop and tail.real[position - tail.real_start] != 0


@inlined
def is_counted(tail: Tail, position: int) -> bool:
    return position >= tail.sinks_stop and is_real(tail, position)


@helper
def read_token(store: StoreView, tail: Tail, position: int, spare: Floats) -> Floats:
    data = exact_at(store, tail.row, store.sink_slots + position % store.tail_slots, tail.head, tail.channel)
    return floats_at(data, store.exact_kind, tail.dim, spare)


@helper
def counted_mean(store: StoreView, tail: Tail, start: int, stop: int, mean: Floats) -> None:
    spare, count = stack_floats(tail.dim), 0
    for position in range(start, stop):
        count += is_counted(tail, position)
    fill(mean, tail.dim, _ZERO)
    for position in range(start, stop):
        if is_counted(tail, position):
            add_scaled(mean, _ONE / float32(count), read_token(store, tail, position, spare), tail.dim)
    strip = read_entry(store.entries, (2 * tail.head + tail.side) * store.most_segments)
    fill(mean, strip.segments + 0 if strip.base else 0, _ZERO)


@inlined
def _channel_energy(store: StoreView, tail: Tail, energy: Floats) -> None:
    mean, spare, count = stack_floats(tail.dim), stack_floats(tail.dim), 0
    fill(mean, tail.dim, _ZERO)
    fill(energy, tail.dim, _ZERO)
    start = max(tail.packed, tail.length - store.fit_tokens)
    while start < tail.length:
        stop = min(tail.length, start // PAGE * PAGE + PAGE)
        if store.granule == PAGE:
            counted_mean(store, tail, start, stop, mean)
        for position in range(start, stop):
            if is_counted(tail, position):
                token, count = read_token(store, tail, position, spare), count + 1
                for channel in range(tail.dim):
                    energy[channel] += (token[channel] - mean[channel]) * (token[channel] - mean[channel])
        start = stop
    for channel in range(tail.dim):
        energy[channel] /= float32(max(1, count))


@helper
def _rank(values: Floats, count: int, index: int) -> int:
    """The place of values[index] in a stable descending sort. No value is NaN."""
    rank = 0
    for other in range(count):
        rank += values[other] > values[index] or (values[other] == values[index] and other < index)
    return rank


@helper
def _relative(energy: Floats, dim: int, relative: Floats) -> None:
    total, median = _ZERO, _ZERO
    for channel in range(dim):
        total += energy[channel]
    for channel in range(dim):
        ratio = energy[channel] / (total / float32(dim))
        relative[channel] = ratio if ratio <= _LARGEST else _ONE
    for channel in range(dim):
        if _rank(relative, dim, channel) == dim - 1 - dim // 2:
            median = relative[channel]
    for channel in range(dim):
        relative[channel] += float32(ENERGY_FLOOR) * median + float32(LEAST_ENERGY)


@helper
def fit(store: StoreView, tail: Tail, query_energy: Floats) -> None:
    """Several tasks may fit the same side at once: all write the same final values, and nothing else."""
    dim, head = tail.dim, tail.row * store.heads + tail.head
    energy, importance, stretch, heeded = stack_floats(dim), stack_floats(dim), stack_floats(dim), stack_floats(dim)
    _channel_energy(store, tail, energy)
    fill(stretch, dim, _ONE)
    for channel in range(dim):
        importance[channel] = min(energy[channel], _LARGEST) if energy[channel] == energy[channel] else _ZERO
    if store.stretched:
        seen = _ZERO
        for channel in range(dim):
            heeded[channel] = query_energy[channel] if tail.side == KEYS else _ONE
            seen += heeded[channel]
        _relative(energy, dim, importance)
        _relative(heeded, dim, heeded)
        for channel in range(dim):
            if seen > 0:
                stretch[channel] = math.sqrt(math.sqrt(importance[channel] / heeded[channel]))
            importance[channel] *= heeded[channel]

    order, basis = as_ints(stack_floats(dim)), head * (store.key_dim + store.value_dim) + tail.channel
    for channel in range(dim):
        rank = _rank(importance, dim, channel)
        order[rank], store.order[basis + rank], store.stretch[basis + rank] = channel, channel, stretch[channel]
    if tail.side == KEYS:
        variance, entries = _ZERO, (2 * tail.head + KEYS) * store.most_segments
        for segment in range(read_entry(store.entries, entries).segments):
            entry, coded, looked_at = read_entry(store.entries, entries + segment), _ZERO, _ZERO
            for rank in range(entry.first_rank, entry.first_rank + entry.rank_count):
                squared = stretch[order[rank]] * stretch[order[rank]]
                coded += energy[order[rank]] / squared
                looked_at += query_energy[order[rank]] * squared
            variance += entry.noise * coded / float32(entry.rank_count) * looked_at
        store.logit_variance[head] = variance
