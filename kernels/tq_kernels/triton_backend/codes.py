"""Between one segment's coords and its codes. A program takes one strip, a chunk of streams at a time."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..format import TRIALS, Scaling
from .scales import bfloat16_bits, from_bfloat16_bits, write_scales
from .tiles import GROUPS, LANES, PAGE
from .trellis import bit_before, follow_best_paths, level_numbers_at
from .views import ENTRY, field, float_field

CHUNK = tl.constexpr(16)
_TRIAL_COUNT = tl.constexpr(len(TRIALS))
_UNBIASED, _SAME_NORM = tl.constexpr(int(Scaling.UNBIASED)), tl.constexpr(int(Scaling.SAME_NORM))


class _Tokens(NamedTuple):
    pointers: Any  # to each slot's first coord
    stride: Any  # from channel to channel
    present: Any


@triton.constexpr_function
def _trial(index: int) -> float:
    return TRIALS[index]


@triton.jit
def page_slots() -> tl.tensor:
    """A page's slots as [GROUPS, 1, LANES]; channels go along the middle axis."""
    return tl.arange(0, GROUPS)[:, None, None] * LANES + tl.arange(0, LANES)[None, None, :]


@triton.jit
def _chunk(token_ptrs: tl.tensor, stride: tl.tensor, present: tl.tensor, first: tl.tensor, stop: tl.tensor) -> tl.tuple:
    """Pointers to CHUNK channels of every slot, and which of them exist."""
    channel = first + tl.arange(0, CHUNK)[None, :, None]
    return token_ptrs + channel * stride, present & (channel < stop)


@triton.jit
def token_norms(token_ptrs: tl.tensor, stride: tl.tensor, present: tl.tensor, channels: tl.tensor) -> tl.tensor:
    """Each token's norm, without the overflow of squaring."""
    peak = tl.full((GROUPS, 1, LANES), 1e-30, tl.float32)
    for first in range(0, channels, CHUNK):
        pointers, exists = _chunk(token_ptrs, stride, present, first, channels)
        peak = tl.maximum(peak, tl.max(tl.abs(tl.load(pointers, exists, 0.0)), 1, keep_dims=True))
    square = tl.zeros((GROUPS, 1, LANES), tl.float32)
    for first in range(0, channels, CHUNK):
        pointers, exists = _chunk(token_ptrs, stride, present, first, channels)
        relative = tl.load(pointers, exists, 0.0) * (1 / peak)
        square += tl.sum(relative * relative, 1, keep_dims=True)
    return tl.sqrt(square) * peak


@triton.jit
def _nearest(values: tl.tensor, levels_ptr: tl.tensor, width: tl.tensor, curve: tl.tensor) -> tl.tuple:
    """Codes and their levels."""
    values = tl.where(values == values, values, 0.0)
    if curve > 0:
        per_step, middle = (1 << curve).to(tl.float32), (1 << (width - 1)).to(tl.float32)
        step = 1 / per_step
        # Two levels meet at u + u² + step²/4, for u a multiple of the step: solve that for u.
        rank = tl.floor((tl.sqrt(tl.abs(values) + (0.25 - 0.25 * step * step)) - 0.5) * per_step)
        rank = tl.maximum(tl.minimum(rank, middle - 1), 0.0)
        u = tl.where(values < 0, -0.5 - rank, 0.5 + rank)
        codes = (u + (middle - 0.5)).to(tl.int32)
        levels = u * step * (1 + tl.abs(u) * step)
    else:
        codes = tl.zeros(values.shape, tl.int32)
        for bit in range(width):
            above = codes + (1 << (width - 1 - bit))
            codes = tl.where(2 * values >= tl.load(levels_ptr + above - 1) + tl.load(levels_ptr + above), above, codes)
        levels = tl.load(levels_ptr + codes)
    return codes, levels


@triton.jit
def _in_word(codes: tl.tensor, first_bit: tl.tensor) -> tl.tensor:
    """What codes [GROUPS, streams, LANES] that start at `first_bit` of a word, or before it, put into that word."""
    left, right = tl.minimum(tl.maximum(first_bit, 0), 16), tl.minimum(tl.maximum(-first_bit, 0), 16)
    return tl.sum(((codes << left) >> right) & 0xFFFF, 0)


@triton.jit
def _plain_agreement(entry_ptr: tl.tensor, levels_ptr: tl.tensor, tokens: tl.tuple, gains: tl.tensor) -> tl.tuple:
    """The inner product of coords · gains with their nearest levels, and those levels' squared length."""
    channels, width, curve = field(entry_ptr, "channels"), field(entry_ptr, "width"), field(entry_ptr, "curve")
    along, square = tl.zeros_like(gains), tl.zeros_like(gains)
    for first in range(0, channels, CHUNK):
        pointers, exists = _chunk(tokens.pointers, tokens.stride, tokens.present, first, channels)
        values = tl.load(pointers, exists, 0.0) * gains
        _, levels = _nearest(values, levels_ptr, width, curve)
        along += tl.sum(values * levels, 1, keep_dims=True)
        square += tl.sum(tl.where(exists, levels * levels, 0.0), 1, keep_dims=True)
    return along, square


@triton.jit
def _update_words(
    words_ptr: tl.tensor, first: tl.tensor, streams: tl.tensor, bits: tl.tensor, changed: tl.tensor
) -> None:
    stream = first + tl.arange(0, CHUNK)[:, None]
    word_ptrs = words_ptr + stream * LANES + tl.arange(0, LANES)[None, :]
    old = tl.load(word_ptrs, stream < streams, 0).to(tl.int32)
    tl.store(word_ptrs, ((old & ~changed) | (bits & changed)).to(tl.int16), stream < streams)


@triton.jit
def _write_plain(
    entry_ptr: tl.tensor,
    levels_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    tokens: tl.tuple,
    gains: tl.tensor,
    scales: tl.tensor,
) -> None:
    streams, width, curve = field(entry_ptr, "channels") // 2, field(entry_ptr, "width"), field(entry_ptr, "curve")
    group, written = tl.arange(0, GROUPS)[:, None, None], tl.where(tokens.present, (1 << width) - 1, 0)
    for half in range(2):
        half_ptrs = tokens.pointers + half * streams * tokens.stride
        for first in range(0, streams, CHUNK):
            pointers, exists = _chunk(half_ptrs, tokens.stride, tokens.present, first, streams)
            codes, levels = _nearest(tl.load(pointers, exists, 0.0) * gains, levels_ptr, width, curve)
            tl.store(pointers, levels * scales, exists)
            for word in range(half * width // 2, ((half + 1) * width + 1) // 2):
                first_bit = (group + half * GROUPS) * width - 16 * word
                words_ptr = codes_ptr + word * streams * LANES
                _update_words(words_ptr, first, streams, _in_word(codes, first_bit), _in_word(written, first_bit))
        tl.debug_barrier()  # at an odd width, the halves share a word


@triton.jit
def _write_planes(entry_ptr: tl.tensor, codes_ptr: tl.tensor, tokens: tl.tuple) -> None:
    """Write the bit planes of the codes that `follow_best_paths` has left in the coords' places."""
    streams, group = field(entry_ptr, "channels") // 2, tl.arange(0, GROUPS)[:, None, None]
    changed = tl.sum(tl.where(tokens.present, 0x101 << group, 0), 0)
    for first in range(0, streams, CHUNK):
        pointers, exists = _chunk(tokens.pointers, tokens.stride, tokens.present, first, streams)
        lower = tl.load(pointers, exists, 0.0).to(tl.int32, bitcast=True)
        upper = tl.load(pointers + streams * tokens.stride, exists, 0.0).to(tl.int32, bitcast=True)
        for plane in range(field(entry_ptr, "width")):
            bits = tl.sum((((lower >> plane) & 1) | (((upper >> plane) & 1) << GROUPS)) << group, 0)
            _update_words(codes_ptr + plane * streams * LANES, first, streams, bits, changed)
    tl.debug_barrier()


@triton.jit
def encode_segment(
    entry_ptr: tl.tensor,
    constants_ptr: tl.tensor,
    page_ptr: tl.tensor,
    coords_ptr: tl.tensor,
    stride: tl.tensor,
    first_slot: tl.tensor,
    stop_slot: tl.tensor,
    ANY_TRELLIS: tl.constexpr,
) -> None:
    """Channel c of slot s is coords_ptr[c * stride + s]. Plain codes replace the coords by what they decode to."""
    channels, width, curve = field(entry_ptr, "channels"), field(entry_ptr, "width"), field(entry_ptr, "curve")
    levels_ptr, radius = constants_ptr + field(entry_ptr, "levels"), float_field(entry_ptr, "radius")
    slot, codes_ptr = page_slots(), page_ptr + field(entry_ptr, "codes")
    tokens = _Tokens(pointers=coords_ptr + slot, stride=stride, present=(slot >= first_slot) & (slot < stop_slot))
    norm = token_norms(tokens.pointers, stride, tokens.present, channels)
    inverse = 1 / tl.maximum(norm, 1e-35)

    before = bit_before(field(entry_ptr, "trellis"), slot)
    best_radius, closest, divisor = tl.zeros_like(norm) + radius, tl.zeros_like(norm) - 1, tl.zeros_like(norm) + 1
    scaling = field(entry_ptr, "scaling")
    for trial in range(tl.where((scaling == _UNBIASED) | (scaling == _SAME_NORM), _TRIAL_COUNT, 0)):
        trial_radius = radius
        for index in tl.static_range(_TRIAL_COUNT):
            trial_radius = tl.where(trial == index, radius * _trial(index), trial_radius)
        gains = inverse * trial_radius
        if ANY_TRELLIS and field(entry_ptr, "trellis") != 0:
            along, square = follow_best_paths(
                tokens.pointers, stride, tokens.present, gains, channels, width, curve, before, False
            )
        else:
            along, square = _plain_agreement(entry_ptr, levels_ptr, tokens, gains)
        along, size = along / trial_radius, tl.sqrt(tl.maximum(square, 1e-30))
        better = along / size > closest
        closest = tl.where(better, along / size, closest)
        divisor = tl.where(better, tl.where(scaling == _UNBIASED, along, size), divisor)
        best_radius = tl.where(better, trial_radius, best_radius)
    # Later slots get a zero scale: attention gives them no weight, but that would not cancel a stale NaN.
    scale_bits = bfloat16_bits(tl.where(tokens.present, norm / tl.maximum(divisor, 1e-6), 0.0))
    write_scales(entry_ptr, page_ptr, slot, scale_bits, first_slot)
    gains = inverse * best_radius
    if ANY_TRELLIS and field(entry_ptr, "trellis") != 0:
        follow_best_paths(tokens.pointers, stride, tokens.present, gains, channels, width, curve, before, True)
        _write_planes(entry_ptr, codes_ptr, tokens)
    else:
        _write_plain(entry_ptr, levels_ptr, codes_ptr, tokens, gains, from_bfloat16_bits(scale_bits))


@triton.jit(do_not_specialize=["segment", "start", "tokens", "page_words"])
def encode(
    pages_ptr: tl.tensor,
    constants_ptr: tl.tensor,
    entries_ptr: tl.tensor,
    coords_ptr: tl.tensor,
    segment: tl.tensor,
    start: tl.tensor,
    tokens: tl.tensor,
    page_words: tl.tensor,
    TRELLIS: tl.constexpr,
) -> None:
    """coords is contiguous [channels, tokens]."""
    page = start // PAGE + tl.program_id(0)
    encode_segment(
        entry_ptr=entries_ptr + segment * ENTRY,
        constants_ptr=constants_ptr,
        page_ptr=pages_ptr + page.to(tl.int64) * page_words,
        coords_ptr=coords_ptr + (page * PAGE - start),
        stride=tokens,
        first_slot=start - page * PAGE,
        stop_slot=start + tokens - page * PAGE,
        ANY_TRELLIS=TRELLIS,
    )


@triton.jit
def codes_at(
    codes_ptr: tl.tensor, slot: tl.tensor, channel: tl.tensor, channels: tl.tensor, width: tl.tensor
) -> tl.tensor:
    """The codes of one segment of a strip, with zeros for channels that it does not have."""
    streams, exists = channels // 2, channel < channels
    is_upper = channel >= streams
    bit = (tl.where(is_upper, GROUPS, 0) + slot // LANES) * width
    word_ptrs = codes_ptr + tl.where(is_upper, channel - streams, channel) * LANES + slot % LANES
    low = tl.load(word_ptrs + bit // 16 * streams * LANES, exists, 0).to(tl.int32)
    high = tl.load(word_ptrs + (bit + width - 1) // 16 * streams * LANES, exists, 0).to(tl.int32)
    return (((low & 0xFFFF) | (high << 16)) >> (bit % 16)) & ((1 << width) - 1)


@triton.jit
def unpack(
    coords_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    levels_ptr: tl.tensor,
    codes_stride: tl.tensor,
    scales_stride: tl.tensor,
    coord_count: tl.tensor,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    TRELLIS: tl.constexpr,
) -> None:
    """coords is contiguous [strips, PAGE, coord_count]. All pointers are at the segment's part of the first strip."""
    strip, slot = tl.program_id(0).to(tl.int64), tl.arange(0, PAGE)[:, None]
    scales = tl.load(scales_ptr + strip * scales_stride + slot).to(tl.float32)
    for first in range(0, CHANNELS, 2 * CHUNK):
        channel = first + tl.arange(0, 2 * CHUNK)[None, :]
        if TRELLIS:
            numbers = level_numbers_at(codes_ptr + strip * codes_stride, slot, channel, CHANNELS, WIDTH, TRELLIS)
        else:
            numbers = codes_at(codes_ptr + strip * codes_stride, slot, channel, CHANNELS, WIDTH)
        levels = tl.load(levels_ptr + numbers)
        tl.store(coords_ptr + (strip * PAGE + slot) * coord_count + channel, levels * scales, channel < CHANNELS)
