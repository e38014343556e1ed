"""Fused attention on the CPU: a task takes ROWS queries of one head over one share of the context."""

from typing import NamedTuple

import numpy as np
from numba import carray, float32, prange, uint32

from ..format import LANES, PAGE
from . import simd
from .pages import (
    ROWS,
    Addresses,
    PageArrays,
    add_scores,
    add_weighted,
    arrays,
    from_bfloat16,
    inlined,
    parallel,
    serial,
)

FLOAT32, BFLOAT16, FLOAT16, BOOL, NO_MASK = range(5)
_LOG2_E = 1.4426950408889634
_LOWEST = -1e30  # a running maximum that is still finite when every score so far is -inf


class Softmax(NamedTuple):
    """The running state of ROWS queries. Scores are in base 2, and sums are relative to 2^peak."""

    peak: np.ndarray  # [ROWS]
    total: np.ndarray  # [ROWS]
    output: np.ndarray  # [ROWS, value dim]
    coded: np.ndarray  # [coded channels, ROWS, LANES]: the part of the output that is still to be unfolded
    scores: np.ndarray  # [2 * ROWS, PAGE]
    masses: np.ndarray  # [ROWS]: the weight of the latest scores


@inlined
def _from_float16(bits: int) -> float:
    size = uint32(uint32(bits) & uint32(0x7FFF)) << uint32(13)
    # Spelled out, since LLVM's own conversion needs a runtime symbol that Numba lacks on CPUs without F16C.
    value = simd.float_from_bits(size + uint32(112 << 23))
    if size < uint32(1 << 23):
        value = float32(size >> uint32(13)) * float32(2.0**-24)
    if size >= uint32(31 << 23):
        value = simd.float_from_bits(size | uint32(255 << 23))
    return -value if bits & 0x8000 else value


@inlined
def _read_token(address: int, kind: int, index: int, token: np.ndarray) -> None:
    dim = len(token)
    if kind == FLOAT32:
        floats = carray(simd.pointer(address + index * dim * 4), dim, np.float32)
        for channel in range(dim):
            token[channel] = floats[channel]
        return
    halves = carray(simd.pointer(address + index * dim * 2), dim, np.uint16)
    if kind == BFLOAT16:
        for channel in range(dim):
            token[channel] = from_bfloat16(halves[channel])
    else:
        for channel in range(dim):
            token[channel] = _from_float16(halves[channel])


@inlined
def _dots(queries: np.ndarray, token: np.ndarray) -> tuple[float, float, float, float]:
    dot0 = dot1 = dot2 = dot3 = float32(0.0)
    for channel in range(len(token)):
        dot0 += queries[0, channel] * token[channel]
        dot1 += queries[1, channel] * token[channel]
        dot2 += queries[2, channel] * token[channel]
        dot3 += queries[3, channel] * token[channel]
    return dot0, dot1, dot2, dot3


@inlined
def _add_scaled(output: np.ndarray, row: int, weight: float, token: np.ndarray) -> None:
    for channel in range(len(token)):
        output[row, channel] += weight * token[channel]


@serial
def _apply_mask(scores: np.ndarray, slot: int, count: int, position: int, mask: Addresses, rows: np.ndarray) -> None:
    """Mask `count` scores from `slot` on. `rows` holds each query's offset into the mask, in elements."""
    address, kind, stride = mask[0], mask[1], mask[5]
    for row in range(ROWS):
        start = rows[row] + position * stride
        target = scores[row, slot:]
        if kind == BOOL:
            visible = carray(simd.pointer(address + start), count * stride, np.uint8)
            for token in range(count):
                target[token] = target[token] if visible[uint32(token * stride)] else -np.inf
        elif kind == FLOAT32:
            bias = carray(simd.pointer(address + 4 * start), count * stride, np.float32)
            for token in range(count):
                target[token] += bias[uint32(token * stride)] * float32(_LOG2_E)


@serial
def _weigh(state: Softmax, count: int) -> None:
    """Turn the first `count` scores into weights and the rest into zeros, rescaling the sums if a peak rises."""
    scores = state.scores
    for row in range(ROWS):
        for slot in range(count, PAGE):
            scores[row, slot] = -np.inf
        scratch = scores[ROWS]
        highest = simd.splat(state.peak[row])
        for at in range(row * PAGE, (row + 1) * PAGE, LANES):
            highest = simd.maximum(simd.load(scores, at), highest)
        simd.store(scratch, 0, highest)
        peak = scratch[0]
        for lane in range(1, LANES):
            peak = max(peak, scratch[lane])
        if peak > state.peak[row]:
            decay = np.exp2(state.peak[row] - peak)
            state.peak[row] = peak
            state.total[row] *= decay
            for channel in range(state.output.shape[1]):
                state.output[row, channel] *= decay
            for at in range(row * LANES, state.coded.size, ROWS * LANES):
                simd.store(state.coded, at, simd.multiply(simd.load(state.coded, at), simd.splat(decay)))
        for at in range(row * PAGE, (row + 1) * PAGE, LANES):
            simd.store(scores, at, simd.exp2(simd.add(simd.load(scores, at), simd.splat(-peak))))
        mass = float32(0.0)
        for slot in range(PAGE):
            mass += scores[row, slot]
        state.masses[row] = mass
        state.total[row] += mass


@serial
def _fold(queries: np.ndarray, keys: PageArrays, head: int) -> np.ndarray:
    permuted = np.empty_like(queries)
    for row in range(ROWS):
        for channel in range(queries.shape[1]):
            permuted[row, channel] = queries[row, keys.order[head, channel]] * keys.stretch[head, channel]
    folded = np.empty((len(keys.rotation), ROWS), np.float32)
    for coord in range(len(folded)):
        for row, dot in enumerate(_dots(permuted, keys.rotation[coord])):
            folded[coord, row] = dot
    return folded


@serial
def _unfold(state: Softmax, values: PageArrays, head: int) -> None:
    permuted = np.zeros_like(state.output)
    for coord in range(len(values.rotation)):
        for row in range(ROWS):
            total = float32(0.0)
            for lane in range(LANES):
                total += state.coded[coord, row, lane]
            _add_scaled(permuted, row, total, values.rotation[coord])
    for row in range(ROWS):
        for channel in range(permuted.shape[1]):
            state.output[row, values.order[head, channel]] += permuted[row, channel] * values.stretch[head, channel]


@serial
def _attend_pages(
    state: Softmax,
    queries: np.ndarray,
    keys: PageArrays,
    values: PageArrays,
    head: int,
    start: int,
    stop: int,
    mask: Addresses,
    mask_rows: np.ndarray,
) -> None:
    folded = _fold(queries, keys, head)
    key_mean, value_mean = np.empty(keys.means.shape[2], np.float32), np.empty(values.means.shape[2], np.float32)
    scores = state.scores
    for position in range(start, stop, PAGE):
        page, count = position // PAGE, min(PAGE, stop - position)
        _read_token(np.int64(keys.means.ctypes.data), BFLOAT16, head * keys.means.shape[1] + page, key_mean)
        flags = keys.scales[head, page, 0]
        for row, offset in enumerate(_dots(queries, key_mean)):
            for at in range(0, PAGE, LANES):
                hidden = simd.hide_where_negative(simd.splat(offset), simd.load_bfloat16(flags, at))
                simd.store(scores, row * PAGE + at, hidden)
        add_scores(keys, head, page, folded, scores)
        _apply_mask(scores, 0, count, position, mask, mask_rows)
        _weigh(state, count)
        add_weighted(values, head, page, scores, state.coded)
        _read_token(np.int64(values.means.ctypes.data), BFLOAT16, head * values.means.shape[1] + page, value_mean)
        for row in range(ROWS):
            _add_scaled(state.output, row, state.masses[row], value_mean)
    _unfold(state, values, head)


@serial
def _attend_exact(
    state: Softmax,
    queries: np.ndarray,
    tokens: Addresses,
    first: int,
    positions: np.ndarray,
    mask: Addresses,
    mask_rows: np.ndarray,
) -> None:
    """Attend to consecutive slots from `first` on, whose places in the sequence are `positions` (-1: free)."""
    key_address, key_kind, value_address, value_kind = tokens
    key, value = np.empty(queries.shape[1], np.float32), np.empty(state.output.shape[1], np.float32)
    scores, output = state.scores, state.output
    for start in range(0, len(positions), PAGE):
        count = min(PAGE, len(positions) - start)
        for slot in range(count):
            _read_token(key_address, key_kind, first + start + slot, key)
            for row, dot in enumerate(_dots(queries, key)):
                scores[row, slot] = dot if positions[start + slot] >= 0 else -np.inf
            if mask[1] != NO_MASK and positions[start + slot] >= 0:
                _apply_mask(scores, slot, 1, positions[start + slot], mask, mask_rows)
        _weigh(state, count)
        for slot in range(count):
            _read_token(value_address, value_kind, first + start + slot, value)
            for row in range(ROWS):
                _add_scaled(output, row, scores[row, slot], value)


@serial
def _run_task(
    task: int,
    query: np.ndarray,
    sides: tuple[Addresses, Addresses],
    exact: Addresses,
    mask: Addresses,
    scale: float,
    partial: np.ndarray,
) -> None:
    keys, values = arrays(sides[0]), arrays(sides[1])
    sink_positions, sink_slots, tail_capacity, packed, recent = exact[8:]
    heads, blocks, splits, _, width = partial.shape
    head, block, split = task // (blocks * splits), task // splits % blocks, task % splits
    batch, kv_head = divmod(head, heads // len(query))
    length = query.shape[2]
    rows_a_head = query.shape[1] * length * len(query) // heads

    queries, mask_rows = np.empty((ROWS, query.shape[3]), np.float32), np.empty(ROWS, np.int64)
    for row in range(ROWS):  # rows past the last query repeat it
        query_head, step = divmod(kv_head * rows_a_head + min(block * ROWS + row, rows_a_head - 1), length)
        mask_rows[row] = batch * mask[2] + query_head * mask[3] + step * mask[4]
        for channel in range(query.shape[3]):
            queries[row, channel] = query[batch, query_head, step, channel] * float32(scale * _LOG2_E)
    state = Softmax(
        np.full(ROWS, _LOWEST, np.float32),
        np.zeros(ROWS, np.float32),
        np.zeros((ROWS, width - 2), np.float32),
        np.zeros((len(values.rotation), ROWS, LANES), np.float32),
        np.empty((2 * ROWS, PAGE), np.float32),
        np.empty(ROWS, np.float32),
    )

    if split == 0:
        positions = carray(simd.pointer(sink_positions), (len(query), sink_slots), np.int32)[batch]
        _attend_exact(state, queries, exact[:4], head * sink_slots, positions, mask, mask_rows)
    first, last = recent * split // splits, recent * (split + 1) // splits
    positions = np.empty(last - first, np.int32)
    for slot in range(last - first):
        positions[slot] = packed + first + slot
    _attend_exact(state, queries, exact[4:8], head * tail_capacity + first, positions, mask, mask_rows)
    pages = -(-packed // PAGE)
    start, stop = pages * split // splits * PAGE, min(packed, pages * (split + 1) // splits * PAGE)
    if start < stop:
        _attend_pages(state, queries, keys, values, head, start, stop, mask, mask_rows)

    for row in range(ROWS):
        result = partial[head, block, split, row]
        result[0], result[1] = state.peak[row], state.total[row]
        for channel in range(width - 2):
            result[2 + channel] = state.output[row, channel]


@serial
def _merge(partial: np.ndarray, output: np.ndarray, limit: float) -> None:
    for head in range(len(output)):
        for row in range(output.shape[1]):
            parts = partial[head, row // ROWS]
            peak, total = float32(_LOWEST), float32(0.0)
            for split in range(len(parts)):
                peak = max(peak, parts[split, row % ROWS, 0])
            for split in range(len(parts)):
                part = parts[split, row % ROWS]
                decay = np.exp2(part[0] - peak)
                total += decay * part[1]
                _add_scaled(output[head], row, decay, part[2:])
            for channel in range(output.shape[2]):
                value = output[head, row, channel] / total if total != 0 else float32(0.0)
                output[head, row, channel] = np.copysign(limit, value) if abs(value) > limit else value


@parallel
def attend(
    query: np.ndarray,
    keys: Addresses,
    values: Addresses,
    exact: Addresses,
    mask: Addresses,
    scale: float,
    splits: int,
    limit: float,
    output: np.ndarray,
) -> None:
    """Fill the zeroed output [batch * KV heads, queries a KV head, value dim].

    exact: address and kind of key sinks, value sinks, key tail and value tail; then the sink positions' address,
           sink slots, tail capacity, packed and recent tokens
    mask:  address, kind, and four strides
    """
    heads, rows, dim = output.shape
    blocks = -(-rows // ROWS)
    partial = np.empty((heads, blocks, splits, ROWS, 2 + dim), np.float32)  # peak, total, output
    for task in prange(heads * blocks * splits):
        _run_task(np.int64(task), query, (keys, values), exact, mask, scale, partial)
    _merge(partial, output, limit)
