"""The integers that stand for levels, queries and weights.

In 16 bits the levels stay exact, being whole multiples of one small unit. Rounding the queries and weights then moves a
result a thousand times less than quantizing the cache did.

In bytes all three are rounded. AVX2 adds their products in 16 bits: those of a stream's two channels, and those of a
lane's tokens in all groups. So these sums set the units. AVX-512 takes the same numbers, and gives the same result.
"""

import functools
from typing import NamedTuple

from numba import float32, int16

from ..format import GROUPS, KEYS, PAGE, Segment
from .instruction_sets import InstructionSet
from .loops import SUM_LANES
from .memory import Floats, as_words, offset
from .runtime import helper

TINY = 1e-33  # keeps the largest number over a peak finite
LARGEST_WORD, _LARGEST_BYTE = (1 << 15) - 1, (1 << 7) - 1
LARGEST_LANE_WEIGHT = LARGEST_WORD // _LARGEST_BYTE - GROUPS // 2  # in bytes: of all groups together, before rounding


class Scheme(NamedTuple):
    """A level is unit · (number - middle)."""

    unit: float
    middle: float
    table: list[int]  # the number of each code, if one instruction can look it up


class Rounding(NamedTuple):
    """How a loop wants its queries."""

    per_word: int  # numbers; 0 for a loop in floats
    top_number: int  # of the levels
    unit: float
    middle: float


UNROUNDED = Rounding(per_word=0, top_number=0, unit=0.0, middle=0.0)


def _whole_levels(segment: Segment) -> list[int]:
    odd = range(1 - (1 << segment.level_width), 1 << segment.level_width, 2)
    return [k * ((2 << segment.curve) + abs(k)) for k in odd]


def _byte_scheme(levels: list[int], unit: float, side: int) -> Scheme:
    """Levels as bytes, with the step that loses least.

    One factor must be unsigned: a key's level, or a value's weight.
    """

    def loss(step: float) -> float:
        return sum((level - step * round(level / step)) ** 2 for level in levels)

    step = min((4 * levels[-1] / quarters for quarters in range(3 * _LARGEST_BYTE, 4 * _LARGEST_BYTE + 1)), key=loss)
    middle = _LARGEST_BYTE if side == KEYS else 0
    return Scheme(unit=unit * step, middle=middle, table=[round(level / step) + middle for level in levels])


def scheme_of(segment: Segment, side: int, instructions: InstructionSet) -> Scheme:
    levels, unit = _whole_levels(segment), 0.25 ** (segment.curve + 1)
    top = levels[-1]
    if instructions.per_word == 2:
        return _byte_scheme(levels, unit, side)
    if len(levels) > instructions.table_size or (instructions.table_has_bytes and top > 255):
        return Scheme(unit=unit, middle=0, table=[])
    if instructions.table_has_bytes:
        return Scheme(unit=2 * unit, middle=top / 2, table=[(level + top) // 2 for level in levels])
    return Scheme(unit=unit, middle=0, table=levels)


def can_take(instructions: InstructionSet, segment: Segment, side: int) -> bool:
    """Whether an integer loop can take the segment.

    With wider levels than these, either the rounding would show or a sum would overflow.
    """
    if not segment.curve or segment.channels % 4:
        return False
    if instructions.per_word == 2:
        return segment.level_width <= 5
    if side == KEYS:
        return segment.level_width <= 6
    return _whole_levels(segment)[-1] * LARGEST_WORD * (PAGE // SUM_LANES) < 1 << 31


@functools.cache
def rounding_of(segment: Segment, instructions: InstructionSet) -> Rounding:
    scheme = scheme_of(segment, KEYS, instructions)
    top_number = max(scheme.table or _whole_levels(segment))
    return Rounding(per_word=instructions.per_word, top_number=top_number, unit=scheme.unit, middle=scheme.middle)


@helper
def round_query(coords: Floats, channels: int, rounding: Rounding, given: Floats) -> None:
    """Write a query for `add_scores`: what a sum of products is multiplied by, what is then added, and its numbers."""
    peak, sizes, total = float32(TINY), float32(0.0), float32(0.0)
    for channel in range(channels):
        peak = max(peak, abs(coords[channel]))
        sizes += abs(coords[channel])
    streams = channels // 2
    if rounding.per_word == 2:
        for stream in range(streams):
            peak = max(peak, abs(coords[stream] + coords[streams + stream]))
    largest = float32(LARGEST_WORD if rounding.per_word == 1 else _LARGEST_BYTE)
    unit = max(peak / largest, sizes * float32(rounding.top_number / 2e9))  # no sum may pass 2^31
    words = as_words(offset(given, 2))
    for channel in range(channels):
        scaled = coords[channel] / unit
        rounded = int16(scaled + (float32(0.5) if scaled > 0 else float32(-0.5))) if abs(scaled) < 1 << 15 else int16(0)
        words[channel] = rounded
        total += float32(rounded)
    if rounding.per_word == 2:  # a stream's two channels share a word
        for stream in range(streams):
            words[stream] = words[stream] & 0xFF | words[streams + stream] << 8
    given[0] = unit * rounding.unit + float32(0.0) * sizes  # a NaN in the query lives on here
    given[1] = -unit * rounding.unit * rounding.middle * total
