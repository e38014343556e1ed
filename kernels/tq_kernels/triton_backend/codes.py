"""Encode, decode and append. A program takes one page of one head, a chunk of streams at a time."""

import triton
import triton.language as tl

from ..format import TRIALS, Fit
from .tiles import GROUPS, LANES, PAGE

_CHUNK = tl.constexpr(16)
_TRIAL_COUNT = tl.constexpr(len(TRIALS))
_UNBIASED = tl.constexpr(int(Fit.UNBIASED))


@triton.constexpr_function
def _trial(index: int) -> float:
    return TRIALS[index]


@triton.jit
def _load_chunk(token_ptrs: tl.tensor, present: tl.tensor, first: tl.tensor, stop: tl.tensor) -> tl.tensor:
    channel = first + tl.arange(0, _CHUNK)[None, :, None]
    return tl.load(token_ptrs + channel, present & (channel < stop), 0.0)


@triton.jit
def _nearest(values: tl.tensor, levels_ptr: tl.tensor, WIDTH: tl.constexpr, CURVE: tl.constexpr) -> tl.tuple:
    """Codes and their levels."""
    if CURVE > 0:
        step: tl.constexpr = 1.0 / (1 << CURVE)
        middle: tl.constexpr = 1 << (WIDTH - 1)
        # Two levels meet at u + u² + step²/4, for u a multiple of the step: solve that for u.
        rank = tl.minimum(tl.floor((tl.sqrt(tl.abs(values) + (0.25 - 0.25 * step * step)) - 0.5) / step), middle - 1)
        rank = tl.maximum(rank, 0.0)
        u = tl.where(values < 0, -0.5 - rank, 0.5 + rank)
        codes = (u + (middle - 0.5)).to(tl.int32)
        levels = u * step * (1 + tl.abs(u) * step)
    else:
        codes = tl.zeros(values.shape, tl.int32)
        for bit in tl.static_range(WIDTH):
            above = codes + (1 << (WIDTH - 1 - bit))
            codes = tl.where(2 * values >= tl.load(levels_ptr + above - 1) + tl.load(levels_ptr + above), above, codes)
        levels = tl.load(levels_ptr + codes)
    return codes, levels


@triton.jit
def _unit(chunk: tl.tensor, inverse_peak: tl.tensor, inverse_norm: tl.tensor) -> tl.tensor:
    unit = chunk * inverse_peak * inverse_norm
    return tl.where(unit == unit, unit, 0.0)


@triton.jit
def _in_word(codes: tl.tensor, first_bit: tl.tensor) -> tl.tensor:
    """What codes [GROUPS, streams, LANES] that start at `first_bit` of a word, or before it, put into that word."""
    left, right = tl.minimum(tl.maximum(first_bit, 0), 16), tl.minimum(tl.maximum(-first_bit, 0), 16)
    return tl.sum(((codes << left) >> right) & 0xFFFF, 0)


@triton.jit(do_not_specialize=["tokens", "start", "capacity", "touched"])
def encode(
    coords_ptr: tl.tensor,
    words_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    levels_ptr: tl.tensor,
    radius: tl.tensor,
    tokens: tl.tensor,
    start: tl.tensor,
    capacity: tl.tensor,
    touched: tl.tensor,
    words_a_page: tl.tensor,
    scales_a_page: tl.tensor,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    CURVE: tl.constexpr,
    FIT: tl.constexpr,
) -> None:
    """coords is contiguous [heads, tokens, CHANNELS]; the other pointers are at the segment's part of page 0."""
    head, page = (tl.program_id(0) // touched).to(tl.int64), start // PAGE + tl.program_id(0) % touched
    group, lane = tl.arange(0, GROUPS)[:, None, None], tl.arange(0, LANES)[None, None, :]
    token = page * PAGE + group * LANES + lane - start
    present = (token >= 0) & (token < tokens)
    token_ptrs = coords_ptr + (head * tokens + token) * CHANNELS

    peak = tl.full((GROUPS, 1, LANES), 1e-30, tl.float32)
    for first in range(0, CHANNELS, _CHUNK):
        peak = tl.maximum(peak, tl.max(tl.abs(_load_chunk(token_ptrs, present, first, CHANNELS)), 1, keep_dims=True))
    inverse_peak = 1 / peak
    square = tl.zeros((GROUPS, 1, LANES), tl.float32)
    for first in range(0, CHANNELS, _CHUNK):
        relative = _load_chunk(token_ptrs, present, first, CHANNELS) * inverse_peak
        square += tl.sum(relative * relative, 1, keep_dims=True)
    inverse_norm = 1 / tl.maximum(tl.sqrt(square), 1e-30)
    scale = tl.sqrt(square) * peak

    best_radius = tl.zeros_like(square) + radius
    if FIT == _UNBIASED:
        closest, divisor = tl.zeros_like(square) - 1, tl.zeros_like(square) + 1
        for trial in tl.static_range(_TRIAL_COUNT):
            along, length = tl.zeros_like(square), tl.zeros_like(square)
            for first in range(0, CHANNELS, _CHUNK):
                unit = _unit(_load_chunk(token_ptrs, present, first, CHANNELS), inverse_peak, inverse_norm)
                _, levels = _nearest(unit * (radius * _trial(trial)), levels_ptr, WIDTH, CURVE)
                levels = tl.where(first + tl.arange(0, _CHUNK)[None, :, None] < CHANNELS, levels, 0.0)
                along += tl.sum(unit * levels, 1, keep_dims=True)
                length += tl.sum(levels * levels, 1, keep_dims=True)
            length = tl.sqrt(length)
            better = along / length > closest
            closest = tl.where(better, along / length, closest)
            divisor = tl.where(better, along, divisor)
            best_radius = tl.where(better, radius * _trial(trial), best_radius)
        scale /= tl.maximum(divisor, 1e-6)
    # Rounded here because Triton's interpreter truncates to bfloat16.
    bits = scale.to(tl.int32, bitcast=True)
    rounded = tl.where(scale == scale, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
    scale_ptrs = scales_ptr + (head * capacity + page) * scales_a_page + group * LANES + lane
    tl.store(scale_ptrs, rounded.to(tl.int16).to(tl.bfloat16, bitcast=True), present)

    streams: tl.constexpr = CHANNELS // 2
    written = tl.where(present, (1 << WIDTH) - 1, 0)
    for first in range(0, streams, _CHUNK):
        lower = _unit(_load_chunk(token_ptrs, present, first, streams), inverse_peak, inverse_norm)
        upper = _unit(_load_chunk(token_ptrs + streams, present, first, streams), inverse_peak, inverse_norm)
        lower_codes, _ = _nearest(lower * best_radius, levels_ptr, WIDTH, CURVE)
        upper_codes, _ = _nearest(upper * best_radius, levels_ptr, WIDTH, CURVE)
        stream = first + tl.arange(0, _CHUNK)[:, None]
        word_ptrs = words_ptr + (head * capacity + page) * words_a_page + stream * LANES + tl.arange(0, LANES)[None, :]
        for word in tl.static_range(WIDTH):
            lower_bit = group * WIDTH - 16 * word
            upper_bit = lower_bit + GROUPS * WIDTH
            new = _in_word(lower_codes, lower_bit) | _in_word(upper_codes, upper_bit)
            changed = _in_word(written, lower_bit) | _in_word(written, upper_bit)
            old = tl.load(word_ptrs + word * streams * LANES, stream < streams, 0).to(tl.int32)
            tl.store(
                word_ptrs + word * streams * LANES, ((old & ~changed) | (new & changed)).to(tl.int16), stream < streams
            )


@triton.jit(do_not_specialize=["first_page", "pages", "capacity"])
def decode(
    coords_ptr: tl.tensor,
    words_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    levels_ptr: tl.tensor,
    first_page: tl.tensor,
    pages: tl.tensor,
    capacity: tl.tensor,
    words_a_page: tl.tensor,
    scales_a_page: tl.tensor,
    coded: tl.tensor,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """coords is contiguous [heads, pages * PAGE, coded]; all pointers are at the segment's part."""
    task = tl.program_id(0).to(tl.int64)
    page = task // pages * capacity + first_page + task % pages
    slot = tl.arange(0, PAGE)[:, None]
    scales = tl.load(scales_ptr + page * scales_a_page + slot).to(tl.float32)
    streams: tl.constexpr = CHANNELS // 2
    for first in range(0, CHANNELS, 2 * _CHUNK):
        channel = first + tl.arange(0, 2 * _CHUNK)[None, :]
        exists = channel < CHANNELS
        bit = (channel // streams * GROUPS + slot // LANES) * WIDTH
        word_ptrs = words_ptr + page * words_a_page + channel % streams * LANES + slot % LANES
        low = tl.load(word_ptrs + bit // 16 * streams * LANES, exists, 0).to(tl.int32)
        high = tl.load(word_ptrs + (bit + WIDTH - 1) // 16 * streams * LANES, exists, 0).to(tl.int32)
        codes = (((low & 0xFFFF) | (high << 16)) >> (bit % 16)) & ((1 << WIDTH) - 1)
        tl.store(coords_ptr + (task * PAGE + slot) * coded + channel, tl.load(levels_ptr + codes) * scales, exists)


@triton.jit
def _copy_token(
    source_ptr: tl.tensor, strides: tl.tuple, at: tl.tuple, target_ptr: tl.tensor, DIM: tl.constexpr
) -> None:
    source_ptr += at[0] * strides[0] + at[1] * strides[1] + at[2] * strides[2]
    for first in tl.static_range(0, DIM, 128):
        channel = first + tl.arange(0, 128)
        tl.store(target_ptr + channel, tl.load(source_ptr + channel * strides[3], channel < DIM), channel < DIM)


@triton.jit(do_not_specialize=["tail_capacity", "recent"])
def append(
    keys_ptr: tl.tensor,
    key_strides: tl.tuple,
    values_ptr: tl.tensor,
    value_strides: tl.tuple,
    tails: tl.tuple,
    tail_capacity: tl.tensor,
    recent: tl.tensor,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
) -> None:
    head, step = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    at, slot = (head // HEADS, head % HEADS, step), head * tail_capacity + recent + step
    _copy_token(keys_ptr, key_strides, at, tails[0] + slot * KEY_DIM, KEY_DIM)
    _copy_token(values_ptr, value_strides, at, tails[1] + slot * VALUE_DIM, VALUE_DIM)
