"""Turning one segment's coords into codes and scales, with tokens along the inner loops."""

import math
from typing import NamedTuple

from numba import float32, float64, int32, uint16

from ..bitpack import WORD_BITS
from ..format import GROUPS, LANES, PAGE, TRIALS, Scaling
from ..plan import Entry
from .memory import Floats, Ints, Words, as_doubles, as_ints, offset, stack_floats
from .runtime import helper, inlined
from .views import from_bfloat16, to_bfloat16

_UNBIASED, _SAME_NORM = int(Scaling.UNBIASED), int(Scaling.SAME_NORM)
_ZERO, _HALF = float32(0.0), float32(0.5)


class Coords(NamedTuple):
    """Channel c of the token in slot s is data[c * stride + s], for the slots first to stop - 1."""

    data: Floats
    stride: int
    first: int
    stop: int


@helper
def _match(entry: Entry, table: Floats, values: Floats, gains: Floats, count: int, codes: Ints, levels: Floats) -> None:
    """Fill in the codes and levels that are nearest to values · gains."""
    middle = int32(1 << (entry.width - 1))
    if entry.curve:
        per_step = float32(1 << entry.curve)
        step, top = float32(1.0) / per_step, float32(middle - 1)
        # Two levels meet at u + u² + step²/4, for u a multiple of the step: solve that for u.
        constant = float32(0.25) - float32(0.25) * step * step
        for index in range(count):
            steps = (math.sqrt(abs(values[index] * gains[index]) + constant) - _HALF) * per_step
            rank = int32(steps if steps < top else top)
            u = (float32(rank) + _HALF) * step
            negative = values[index] < 0
            levels[index] = -(u + u * u) if negative else u + u * u
            codes[index] = middle - 1 - rank if negative else middle + rank
    else:
        for index in range(count):
            doubled, code = float32(2.0) * values[index] * gains[index], 0
            for bit in range(entry.width - 1, -1, -1):
                above = code + (1 << bit)
                code += (doubled >= table[above - 1] + table[above]) << bit
            codes[index], levels[index] = code, table[code]


@helper
def token_norms(coords: Coords, channels: int, norms: Floats) -> None:
    count = coords.stop - coords.first
    squares = as_doubles(stack_floats(2 * PAGE))  # bfloat16's range does not survive squaring in float32
    for index in range(count):
        squares[index] = 0.0
    for channel in range(channels):
        values = offset(coords.data, channel * coords.stride + coords.first)
        for index in range(count):
            squares[index] += float64(values[index]) * float64(values[index])
    for index in range(count):
        norms[index] = math.sqrt(squares[index])


@inlined
def _write_codes(entry: Entry, page: Words, channel: int, codes: Ints, first: int, stop: int) -> None:
    streams = entry.channels // 2
    half, stream = divmod(channel, streams)
    for group in range(first // LANES, (stop - 1) // LANES + 1):
        word, shift = divmod((half * GROUPS + group) * entry.width, WORD_BITS)
        for part in range(2 if shift + entry.width > WORD_BITS else 1):
            words = offset(page, entry.codes + ((word + part) * streams + stream) * LANES)
            kept = uint16(~((((1 << entry.width) - 1) << shift) >> WORD_BITS * part))
            for lane in range(max(0, first - group * LANES), min(LANES, stop - group * LANES)):
                code = int32(codes[group * LANES + lane - first] << shift)
                words[lane] = (words[lane] & kept) | uint16(code >> WORD_BITS * part)


@helper
def encode_segment(entry: Entry, constants: Floats, coords: Coords, page: Words) -> None:
    """The coords are replaced by what their codes decode to."""
    count, table = coords.stop - coords.first, offset(constants, entry.levels)
    scales, inverses, gains, best_gains = stack_floats(PAGE), stack_floats(PAGE), stack_floats(PAGE), stack_floats(PAGE)
    codes, levels = as_ints(stack_floats(PAGE)), stack_floats(PAGE)
    along, squares, closest, divisors = stack_floats(PAGE), stack_floats(PAGE), stack_floats(PAGE), stack_floats(PAGE)
    token_norms(coords, entry.channels, scales)
    for index in range(count):
        inverses[index] = float32(1.0) / scales[index] if scales[index] > float32(1e-35) else _ZERO
        best_gains[index] = entry.radius * inverses[index]
        closest[index], divisors[index] = -1.0, 1.0

    for trial in range(len(TRIALS) if entry.scaling == _UNBIASED or entry.scaling == _SAME_NORM else 0):
        for index in range(count):
            gains[index] = entry.radius * float32(TRIALS[trial]) * inverses[index]
            along[index] = squares[index] = _ZERO
        for channel in range(entry.channels):
            values = offset(coords.data, channel * coords.stride + coords.first)
            _match(entry, table, values, gains, count, codes, levels)
            for index in range(count):
                along[index] += values[index] * levels[index]
                squares[index] += levels[index] * levels[index]
        for index in range(count):
            projection, size = along[index] * inverses[index], math.sqrt(squares[index])
            if projection / size > closest[index]:
                closest[index], best_gains[index] = projection / size, gains[index]
                divisors[index] = max(projection, float32(1e-6)) if entry.scaling == _UNBIASED else size

    for index in range(count):
        page[entry.scales + coords.first + index] = to_bfloat16(scales[index] / divisors[index])
        scales[index] = from_bfloat16(page[entry.scales + coords.first + index])
    for slot in range(coords.stop, PAGE):  # these get no weight, but that would not cancel a stale NaN
        page[entry.scales + slot] = 0
    for channel in range(entry.channels):
        values = offset(coords.data, channel * coords.stride + coords.first)
        _match(entry, table, values, best_gains, count, codes, levels)
        _write_codes(entry, page, channel, codes, coords.first, coords.stop)
        for index in range(count):
            values[index] = levels[index] * scales[index]
