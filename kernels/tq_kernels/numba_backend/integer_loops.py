"""Attention's inner loops in 16-bit integers, for every instruction set that has a row in `instruction_sets`.

Levels on the curve are whole multiples of one small unit, so they stay exact. Queries and weights are rounded to
15 bits, which moves a result a thousand times less than quantizing the cache did.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from numba import float32, int16

from ..format import GROUPS, KEYS, LANES, PAGE, Segment
from .instruction_sets import InstructionSet
from .loops import SUM_LANES, Loop
from .memory import Floats, as_words, offset
from .private import cgutils
from .runtime import helper
from .simd import FLOAT, INT16, INT32, INT64, constant, vector

_LARGEST = (1 << 15) - 1
_TINY = 1e-33  # keeps _LARGEST over a peak finite
_PAIR_WORDS = 2 * LANES  # of two neighbouring streams, which is a cache line


class _Scheme(NamedTuple):
    """A level is unit · (number - middle)."""

    unit: float
    middle: float
    table: list[int]  # the number of each code, if one instruction can look it up


def _whole_levels(segment: Segment) -> list[int]:
    odd = range(1 - (1 << segment.level_width), 1 << segment.level_width, 2)
    return [k * ((2 << segment.curve) + abs(k)) for k in odd]


def _scheme(segment: Segment, instructions: InstructionSet) -> _Scheme:
    levels, unit = _whole_levels(segment), 0.25 ** (segment.curve + 1)
    top = levels[-1]
    if len(levels) > instructions.table_size or (instructions.table_has_bytes and top > 255):
        return _Scheme(unit=unit, middle=0, table=[])
    if instructions.table_has_bytes:
        return _Scheme(unit=2 * unit, middle=top / 2, table=[(level + top) // 2 for level in levels])
    return _Scheme(unit=unit, middle=0, table=levels)


def top_number(segment: Segment, side: int) -> int:
    """The largest integer that stands for a level, or 0 if these loops cannot take the segment."""
    top = _whole_levels(segment)[-1]
    # A query is rounded more coarsely so that its sums fit, but with wider keys than these that would show.
    sums_fit = segment.level_width <= 6 if side == KEYS else top * _LARGEST * (PAGE // SUM_LANES) < 1 << 31
    return top if segment.curve and segment.channels % 4 == 0 and sums_fit else 0


def _numbers(loop: Loop, words: Any, shift: int) -> Any:
    """Of the codes that start at bit `shift` of these words."""
    builder, segment, code_mask = loop.builder, loop.segment, (1 << loop.segment.level_width) - 1

    def each(value: int) -> Any:
        return constant(INT16, value, words.type.count)

    if table := _scheme(segment, loop.instructions).table:
        return loop.instructions.look_up(loop, table, builder.lshr(words, each(shift)))
    moved = builder.lshr(words, each(shift - 1)) if shift else builder.add(words, words)
    odd = builder.sub(builder.and_(moved, each(2 * code_mask)), each(code_mask))
    size = builder.select(builder.icmp_signed("<", odd, each(0)), builder.sub(each(0), odd), odd)
    return builder.mul(odd, builder.add(size, each(2 << segment.curve)))


@helper
def round_query(coords: Floats, channels: int, top: int, given: Floats) -> None:
    """Write one query as `add_scores` is given it: its unit, the sum of its numbers, and then those as int16."""
    peak, sizes, total = float32(_TINY), float32(0.0), float32(0.0)
    for channel in range(channels):
        peak = max(peak, abs(coords[channel]))
        sizes += abs(coords[channel])
    unit = max(peak / float32(_LARGEST), sizes * float32(top / 2e9))  # no sum may pass 2^31
    numbers = as_words(offset(given, 2))
    for channel in range(channels):
        scaled = coords[channel] / unit
        rounded = int16(scaled + (float32(0.5) if scaled > 0 else float32(-0.5))) if abs(scaled) < 1 << 15 else int16(0)
        numbers[channel] = rounded
        total += float32(rounded)
    given[0], given[1] = unit + float32(0.0) * sizes, total  # a NaN in the query lives on in its unit


def _prefetch_pair(loop: Loop, pair: Any, words: Sequence[int]) -> None:
    """A share of the next block, so that it arrives evenly while this one is worked on."""
    for word in words:
        line = loop.builder.add(loop.times(pair, loop.segment.width), INT64(word))
        loop.prefetch(loop.operands.next_codes, loop.times(line, _PAIR_WORDS))


def _score_sums(loop: Loop, groups: range, tokens: Sequence[int], prefetched: range) -> dict[tuple[int, int], Any]:
    """By group and query, for these tokens of each group. Two streams' words are interleaved, to pair channels."""
    builder, instructions = loop.builder, loop.instructions
    places = [(group, query) for group in groups for query in range(loop.queries)]
    sums = {place: cgutils.alloca_once_value(builder, instructions.no_sums()) for place in places}
    stream_pairs = builder.lshr(loop.operands.streams, INT64(1))
    order = [token + stream * LANES for token in tokens for stream in range(2)]
    with cgutils.for_range(builder, stream_pairs) as pair:
        _prefetch_pair(loop, pair.index, prefetched)
        level_bits = loop.level_bits(loop.times(pair.index, 2), _PAIR_WORDS, order)
        for half in range(2):
            numbers = {group: _numbers(loop, *level_bits(half, group)) for group in groups}
            channel_pair = builder.add(loop.times(stream_pairs, half), pair.index)
            for (group, query), total in sums.items():
                both = loop.load(loop.at(loop.query(query), channel_pair), 2, INT32)
                factors = builder.bitcast(loop.splat(both, len(tokens)), numbers[group].type)
                builder.store(instructions.add_products(loop, builder.load(total), numbers[group], factors), total)
    return {place: instructions.pair_sums(loop, builder.load(total)) for place, total in sums.items()}


def add_scores(loop: Loop) -> None:
    """result [queries, PAGE] += the products of the coords with the queries that `round_query` has written."""
    builder, operands, instructions = loop.builder, loop.operands, loop.instructions
    scheme, token_sets = _scheme(loop.segment, instructions), instructions.token_sets
    in_order = [[token for tokens in token_sets for token in tokens].index(token) for token in range(LANES)]
    together = min(GROUPS, instructions.accumulators >> (loop.queries - 1).bit_length())
    passes = GROUPS // together * len(token_sets)
    shares = (range(first, loop.segment.width, passes) for first in range(passes))
    for first in range(0, GROUPS, together):
        parts = [_score_sums(loop, range(first, first + together), tokens, next(shares)) for tokens in token_sets]
        for group, query in parts[0]:
            sums = loop.shuffle(parts[0][group, query], in_order, parts[-1][group, query])
            products = builder.sitofp(sums, vector(FLOAT))
            if scheme.middle:
                excess = builder.fmul(loop.load(loop.query(query), 1, FLOAT), FLOAT(scheme.middle))
                products = builder.fsub(products, loop.splat(excess))
            unit = builder.fmul(loop.load(loop.query(query), 0, FLOAT), FLOAT(scheme.unit))
            slot = query * PAGE + group * LANES
            before = loop.load(operands.result, slot, vector(FLOAT))
            scores = loop.multiply_add(builder.fmul(products, loop.splat(unit)), loop.scales(group), before)
            loop.store(operands.result, slot, scores)


class _Weights(NamedTuple):
    """One query's weights of a page, with the values' scales."""

    rounded: list[Any]  # of each group, once for each stream that the loop takes at a time
    unit: Any
    start: Any  # the sums that cancel the scheme's middle


def _round_weights(loop: Loop, query: int) -> _Weights:
    builder, instructions = loop.builder, loop.instructions
    scheme, words = _scheme(loop.segment, instructions), instructions.words
    scaled = [
        builder.fmul(loop.load(loop.operands.given, query * PAGE + group * LANES, vector(FLOAT)), loop.scales(group))
        for group in range(GROUPS)
    ]

    def larger(left: Any, right: Any) -> Any:  # by their bits: none is negative, and a NaN wins
        return builder.select(builder.icmp_unsigned(">", left, right), left, right)

    bits = [builder.bitcast(weights, vector(INT32)) for weights in (constant(FLOAT, _TINY), *scaled)]
    peak = builder.bitcast(loop.reduce(larger, functools.reduce(larger, bits)), FLOAT)
    gain, excess, rounded = loop.splat(builder.fdiv(FLOAT(_LARGEST), peak)), instructions.no_sums(), []
    for weights in scaled:
        # Adding 2^23 rounds to a whole number, and leaves it in the low bits.
        whole = builder.bitcast(loop.multiply_add(weights, gain, constant(FLOAT, 2.0**23)), vector(INT32))
        rounded.append(loop.shuffle(builder.trunc(whole, vector(INT16)), [lane % LANES for lane in range(words)]))
        if scheme.middle:
            excess = instructions.add_products(loop, excess, rounded[-1], constant(INT16, -int(2 * scheme.middle)))
    unit = loop.splat(builder.fmul(peak, FLOAT(scheme.unit / _LARGEST)), words // 2)
    return _Weights(rounded=rounded, unit=unit, start=builder.ashr(excess, constant(INT32, 1, instructions.sum_lanes)))


def add_weighted(loop: Loop) -> None:
    """result += given [queries, PAGE] · coords, each lane summing its own tokens. `Loop.sums` has its layout."""
    builder, instructions = loop.builder, loop.instructions
    weights = [_round_weights(loop, query) for query in range(loop.queries)]
    floats = vector(FLOAT, instructions.words // 2)
    with cgutils.for_range(builder, builder.lshr(loop.operands.streams, INT64(1))) as pair:
        _prefetch_pair(loop, pair.index, range(loop.segment.width))
        for member in range(0, 2, instructions.words // LANES):
            stream = builder.add(loop.times(pair.index, 2), INT64(member))
            level_bits = loop.level_bits(stream, instructions.words)
            sums = {(half, query): own.start for half in range(2) for query, own in enumerate(weights)}
            halves_at_once = 2 if 4 * loop.queries <= instructions.accumulators else 1
            for first in range(0, 2, halves_at_once):
                halves = range(first, first + halves_at_once)
                for group, half in ((group, half) for group in range(GROUPS) for half in halves):
                    numbers = _numbers(loop, *level_bits(half, group))
                    for query, own in enumerate(weights):
                        sums[half, query] = instructions.add_products(
                            loop, sums[half, query], numbers, own.rounded[group]
                        )
                for half, query in ((half, query) for half in halves for query in range(loop.queries)):
                    result = loop.sums(loop.channel(half, stream), query)
                    products = builder.sitofp(instructions.pair_sums(loop, sums[half, query]), floats)
                    loop.store(
                        result, 0, loop.multiply_add(products, weights[query].unit, loop.load(result, 0, floats))
                    )


def only_products(loop: Loop) -> None:
    """Multiplies each word of the codes by `queries` vectors and does nothing else, to show what the processor can."""
    builder, instructions, operands = loop.builder, loop.instructions, loop.operands
    kind = vector(INT16, instructions.words)
    factors = [loop.load(operands.codes, query, kind) for query in range(loop.queries)]
    sums = [cgutils.alloca_once_value(builder, instructions.no_sums()) for _ in factors]
    with cgutils.for_range(builder, operands.streams) as step:
        words = loop.load(operands.codes, loop.times(step.index, instructions.words), kind)
        for total, factor in zip(sums, factors, strict=True):
            builder.store(instructions.add_products(loop, builder.load(total), words, factor), total)
    loop.store(operands.result, 0, functools.reduce(builder.xor, map(builder.load, sums)))
