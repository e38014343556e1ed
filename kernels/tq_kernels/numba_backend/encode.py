"""Turning one segment's coords into codes and scales, with a group of tokens as the lanes."""

from typing import NamedTuple

from numba import float32

from ..bitpack import WORD_BITS
from ..format import GROUPS, LANES, PAGE, TRIALS, Scaling
from ..plan import Entry
from .lanes import (
    Lanes,
    counting_from,
    floats,
    floor,
    ints,
    larger,
    load,
    magnitude,
    root,
    smaller,
    store,
    to_ints,
    where,
)
from .memory import Bytes, Floats, Words, as_bytes, as_words, offset, stack_floats
from .runtime import helper, inlined
from .scales import read_scales, write_scales
from .trellis import search_paths, step_back
from .views import to_bfloat16

_UNBIASED, _SAME_NORM = int(Scaling.UNBIASED), int(Scaling.SAME_NORM)


class Coords(NamedTuple):
    """Channel c of the token in slot s is data[c * stride + s]. Of the groups that hold the slots first to stop - 1,
    the other slots may be read and overwritten too."""

    data: Floats
    stride: int
    first: int
    stop: int


@helper
def token_norms(values: Floats, stride: int, channels: int) -> Lanes:
    """Each token's norm, without the overflow of squaring."""
    peak, squares = floats(1e-30), floats(0.0)
    for channel in range(channels):
        peak = larger(magnitude(load(values, channel * stride)), peak)
    inverse = 1.0 / peak
    for channel in range(channels):
        relative = load(values, channel * stride) * inverse
        squares += relative * relative
    return root(squares) * peak


@inlined
def _on_curve(entry: Entry, sizes: Lanes) -> tuple[Lanes, Lanes]:
    """The nearest positive levels' ranks, and those levels."""
    per_step = float32(1 << entry.curve)
    step = float32(1.0) / per_step
    # Two levels meet at u + u² + step²/4, for u a multiple of the step: solve that for u.
    steps = (root(sizes + (0.25 - 0.25 * step * step)) - 0.5) * per_step
    ranks = floor(smaller(larger(steps, floats(0.0)), floats((1 << (entry.width - 1)) - 1)))
    u = (ranks + 0.5) * step
    return ranks, u + u * u


@inlined
def _nearest(entry: Entry, table: Floats, values: Lanes) -> tuple[Lanes, Lanes]:
    """Codes and their levels."""
    if entry.curve:
        ranks, levels = _on_curve(entry, magnitude(values))
        middle = 1 << (entry.width - 1)
        codes = where(values < 0, middle - 1 - to_ints(ranks), middle + to_ints(ranks))
        return codes, where(values < 0, 0.0 - levels, levels)
    codes, levels = ints(0), floats(table[0])
    for code in range(1, 1 << entry.width):
        is_above = values * 2.0 >= table[code - 1] + table[code]
        codes, levels = where(is_above, code, codes), where(is_above, table[code], levels)
    return codes, levels


@inlined
def _agreement(
    entry: Entry, table: Floats, values: Floats, stride: int, gains: Lanes, choices: Bytes, group: int
) -> tuple[Lanes, Lanes]:
    """The inner product of values · gains with the levels that they would get, and those levels' squared length."""
    along, squares = floats(0.0), floats(0.0)
    if entry.trellis:
        states = search_paths(entry, table, values, stride, gains, choices, group)
        for step in range(entry.channels - 1, -1, -1):
            channel, _, levels, states = step_back(entry, values, stride, gains, choices, step, states)
            along += load(values, channel * stride) * gains * levels
            squares += levels * levels
        return along, squares
    for channel in range(entry.channels):
        sizes = magnitude(load(values, channel * stride)) * gains  # levels are symmetric
        levels = _on_curve(entry, sizes)[1] if entry.curve else _nearest(entry, table, sizes)[1]
        along += sizes * levels
        squares += levels * levels
    return along, squares


@inlined
def _best_trial(
    entry: Entry, table: Floats, values: Floats, stride: int, inverses: Lanes, choices: Bytes, group: int
) -> tuple[Lanes, Lanes]:
    """The magnification of the unit vectors whose codes are closest in angle, and what their scale is divided by."""
    radii, divisors, closest = floats(entry.radius), floats(1.0), floats(-1.0)
    if entry.scaling == _UNBIASED or entry.scaling == _SAME_NORM:
        for trial in range(len(TRIALS)):
            radius = entry.radius * float32(TRIALS[trial])
            along, squares = _agreement(entry, table, values, stride, inverses * radius, choices, group)
            along, size = along / radius, root(squares)
            is_closer = along / size > closest
            closest, radii = where(is_closer, along / size, closest), where(is_closer, radius, radii)
            divisors = where(is_closer, larger(along, floats(1e-6)) if entry.scaling == _UNBIASED else size, divisors)
    return radii, divisors


@inlined
def _write_bits(page: Words, place: int, bits: Lanes, written: Lanes) -> None:
    before = load(page, place)
    store(page, place, before ^ ((before ^ bits) & written))


@inlined
def _write_codes(entry: Entry, page: Words, channel: int, group: int, codes: Lanes, is_written: Lanes) -> None:
    streams = entry.channels // 2
    half = channel >= streams
    first_word, code = entry.codes + (channel - half * streams) * LANES, half * GROUPS + group
    if entry.trellis:
        for bit in range(entry.width):
            _write_bits(
                page, first_word + bit * streams * LANES, codes >> bit << code, where(is_written, ints(1 << code), 0)
            )
        return
    word, shift = divmod(code * entry.width, WORD_BITS)
    codes, written = codes << shift, where(is_written, ints((1 << entry.width) - 1 << shift), 0)
    _write_bits(page, first_word + word * streams * LANES, codes, written)
    if shift + entry.width > WORD_BITS:
        _write_bits(page, first_word + (word + 1) * streams * LANES, codes >> WORD_BITS, written >> WORD_BITS)


@helper
def encode_segment(entry: Entry, constants: Floats, coords: Coords, page: Words) -> None:
    """The coords are replaced by their levels."""
    table, scales, stride = offset(constants, entry.levels), stack_floats(PAGE), coords.stride
    choices = as_bytes(stack_floats(entry.channels * LANES // 4))
    for group in range(coords.first // LANES, (coords.stop + LANES - 1) // LANES):
        values, slots = offset(coords.data, group * LANES), counting_from(group * LANES)
        is_written = (slots >= coords.first) & (slots < coords.stop)
        norms = token_norms(values, stride, entry.channels)
        inverses = where(norms > 1e-35, 1.0 / norms, 0.0)
        radii, divisors = _best_trial(entry, table, values, stride, inverses, choices, group)
        store(scales, group * LANES, norms / divisors)
        gains = inverses * radii
        states = search_paths(entry, table, values, stride, gains, choices, group) if entry.trellis else ints(0)
        for step in range(entry.channels - 1, -1, -1):
            if entry.trellis:
                channel, codes, levels, states = step_back(entry, values, stride, gains, choices, step, states)
            else:
                channel, (codes, levels) = step, _nearest(entry, table, load(values, step * stride) * gains)
            _write_codes(entry, page, channel, group, codes, is_written)
            store(values, channel * stride, levels)
    stored = read_scales(entry, page, as_words(stack_floats(PAGE // 2)))
    for slot in range(coords.first, PAGE):  # later slots get no weight, but that would not cancel a stale NaN
        stored[slot] = to_bfloat16(scales[slot]) if slot < coords.stop else 0
    write_scales(entry, page, stored)
