"""An attention call, and the running softmax of a few of its queries."""

import math
from typing import NamedTuple

from numba import float32

from ..format import LANES, PAGE
from . import simd
from .lanes import load, store
from .loops import SUM_LANES
from .memory import Bytes, Floats, Longs, offset
from .runtime import inlined
from .views import (
    ABSENT,
    BOOL,
    BatchView,
    StoreView,
    TensorView,
    add_scaled,
    fill,
    floats_at,
)

LOG2_E = float32(1.4426950408889634)
LOWEST = float32(-1e30)  # a running maximum that is still finite when every score so far is -inf
UNSEEN = float32(-math.inf)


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
    long_products: Bytes  # the same for a long history
    lanes: int  # queries a task
    query_blocks: int  # tasks that the longest span's queries of one head take
    splits: int
    partial: Floats  # [batch, query heads, tokens, splits, (peak, total, sums)], with several splits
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
    coded: Floats  # [value dim / 2, lanes, 2, SUM_LANES]: the part of the sums that is still to be unfolded
    spare: Floats  # room for a token in each lane, or for a page of the mask


@inlined
def visible_range(call: AttendCall, length: int) -> tuple[int, int]:
    """The first position that any query of a row of this length may see, and the first that none may."""
    start = max(0, length - call.lookback)
    if call.mask.kind == ABSENT:
        return start, length
    return max(start, call.mask_start), min(length, call.mask_start + call.mask.size)


@inlined
def mask_row(call: AttendCall, entry: int, query_head: int, token: int) -> int:
    """The byte at which a query's mask would have position 0."""
    row = entry * call.mask.batch_stride + query_head * call.mask.head_stride + token * call.mask.token_stride
    return row - call.mask_start * call.mask_itemsize


@inlined
def restrict(call: AttendCall, task: Task, slot: int, position: int, count: int) -> None:
    """Cap and mask `count` scores from `slot` on, which belong to the positions from `position` on."""
    is_plain = call.softcap == 0 and call.mask.kind == ABSENT and task.start <= position
    for lane in range(task.lanes):
        if is_plain and position + count <= task.stops[lane]:
            continue
        scores = offset(task.scores, lane * PAGE + slot)
        first = min(count, max(0, task.start - position))
        stop = max(first, min(count, task.stops[lane] - position))
        fill(scores, first, UNSEEN)
        fill(offset(scores, stop), count - stop, UNSEEN)
        visible = offset(scores, first)
        if call.softcap > 0:
            cap = call.softcap * LOG2_E
            for index in range(stop - first):
                if visible[index] != UNSEEN:
                    visible[index] = cap * math.tanh(visible[index] / cap)
        mask = offset(call.mask.data, task.masks[lane] + (position + first) * call.mask_itemsize)
        if call.mask.kind == BOOL:
            for index in range(stop - first):
                visible[index] = visible[index] if mask[index] else UNSEEN
        elif call.mask.kind != ABSENT:
            add_scaled(visible, LOG2_E, floats_at(mask, call.mask.kind, stop - first, task.spare), stop - first)


@inlined
def weigh(task: Task, value_dim: int, count: int) -> None:
    """Turn the first `count` scores into weights and the rest into zeros, rescaling the sums if a peak rises."""
    for lane in range(task.lanes):
        scores = offset(task.scores, lane * PAGE)
        fill(offset(scores, count), PAGE - count, UNSEEN)
        peak = simd.highest(scores, task.peaks[lane])
        if peak > task.peaks[lane]:
            decay = math.exp((task.peaks[lane] - peak) / LOG2_E)
            task.peaks[lane] = peak
            task.totals[lane] *= decay
            for channel in range(value_dim):
                task.sums[lane * value_dim + channel] *= decay
            for place in range(lane * LANES, value_dim * task.lanes * SUM_LANES, task.lanes * LANES):
                store(task.coded, place, load(task.coded, place) * decay)
    for lane in range(task.lanes):
        task.masses[lane] = simd.exponentiate(offset(task.scores, lane * PAGE), task.peaks[lane])
        task.totals[lane] += task.masses[lane]
