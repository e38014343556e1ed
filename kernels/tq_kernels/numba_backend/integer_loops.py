"""Attention's inner loops in 16-bit integers, for AVX2. They take about three fifths of the float loops' instructions.

Levels on the curve are whole multiples of one small unit, so they stay exact. Queries and weights are rounded to
15 bits, which moves a result a thousand times less than quantizing the cache did.
"""

import functools
from typing import Any, NamedTuple

from llvmlite import ir
from numba import float32, int16

from ..format import GROUPS, LANES, PAGE, Segment
from .loops import SUM_LANES, Loop
from .memory import Floats, as_words, offset
from .private import cgutils
from .runtime import helper
from .simd import FLOAT, INT8, INT16, INT32, INT64, constant, vector

_LARGEST = (1 << 15) - 1
_TINY = 1e-33  # keeps _LARGEST over a peak finite
_LINE_WORDS = 32
_SUMS = vector(INT32, SUM_LANES)
# AVX2 interleaves within each half of a register, so these are the tokens that one instruction takes.
_OCTETS = ([0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15])


class _Scheme(NamedTuple):
    """A level is unit · (number - middle)."""

    unit: float
    middle: float
    top: int  # the largest number
    table: list[int]  # the number of each code, if one instruction can look it up


def _scheme(width: int, curve: int) -> _Scheme:
    odd = range(1 - (1 << width), 1 << width, 2)
    levels, unit = [k * ((2 << curve) + abs(k)) for k in odd], 0.25 ** (curve + 1)
    top = levels[-1]
    if top > 255 or width > 4:
        return _Scheme(unit=unit, middle=0, top=top, table=[])
    return _Scheme(unit=2 * unit, middle=top / 2, top=top, table=[(level + top) // 2 for level in levels])


def top_number(segment: Segment) -> int:
    """The largest integer that stands for a level, or 0 if these loops cannot take the segment."""
    top = _scheme(segment.width, segment.curve).top
    sums_fit = top * _LARGEST * (PAGE // SUM_LANES) < 1 << 31
    return top if segment.curve and segment.channels % 4 == 0 and sums_fit else 0


def _x86(loop: Loop, name: str, result: Any, *operands: Any) -> Any:
    signature = ir.FunctionType(result, [operand.type for operand in operands])
    return loop.builder.call(
        cgutils.get_or_insert_function(loop.builder.module, signature, f"llvm.x86.{name}"), operands
    )


def _add_pair_products(loop: Loop, left: Any, right: Any, sums: Any) -> Any:
    return loop.builder.add(sums, _x86(loop, "avx2.pmadd.wd", _SUMS, left, right))


def _numbers(loop: Loop, words: Any, shift: int) -> Any:
    """Of the codes that start at bit `shift` of these words."""
    builder, table, code_mask = loop.builder, _scheme(loop.width, loop.curve).table, (1 << loop.width) - 1
    if table:  # the high byte of each code is 0, and so is the number that it looks up
        codes = builder.and_(builder.lshr(words, constant(INT16, shift)), constant(INT16, code_mask))
        kind = vector(INT8, 2 * LANES)
        repeated = kind(table * (2 * LANES // len(table)))
        return builder.bitcast(_x86(loop, "avx2.pshuf.b", kind, repeated, builder.bitcast(codes, kind)), vector(INT16))
    moved = builder.lshr(words, constant(INT16, shift - 1)) if shift else builder.add(words, words)
    odd = builder.sub(builder.and_(moved, constant(INT16, 2 * code_mask)), constant(INT16, code_mask))
    size = builder.select(builder.icmp_signed("<", odd, constant(INT16, 0)), builder.sub(constant(INT16, 0), odd), odd)
    return builder.mul(odd, builder.add(size, constant(INT16, 2 << loop.curve)))


@helper
def round_query(coords: Floats, channels: int, top: int, query: int, queries: int, given: Floats) -> None:
    """Write one query's part of what `add_scores` is given: units [queries], sums [queries], then int16 pairs."""
    peak, sizes, total = float32(_TINY), float32(0.0), float32(0.0)
    for channel in range(channels):
        peak = max(peak, abs(coords[channel]))
        sizes += abs(coords[channel])
    unit = max(peak / float32(_LARGEST), sizes * float32(top / 2e9))  # no sum may pass 2^31
    pairs = as_words(offset(given, 2 * queries))
    for channel in range(channels):
        scaled = coords[channel] / unit
        rounded = int16(scaled + (float32(0.5) if scaled > 0 else float32(-0.5))) if abs(scaled) < 1 << 15 else int16(0)
        pairs[(channel // 2 * queries + query) * 2 + channel % 2] = rounded
        total += float32(rounded)
    given[query], given[queries + query] = unit + float32(0.0) * sizes, total  # a NaN in the query lives on in its unit


def _score_sums(loop: Loop, groups: range, octet: int) -> dict[tuple[int, int], Any]:
    """By group and query, for the eight tokens of an octet. Two streams' words are interleaved, to pair channels."""
    builder, operands = loop.builder, loop.operands
    places = [(group, query) for query in range(loop.queries) for group in groups]
    sums = {place: cgutils.alloca_once_value(builder, _SUMS(None)) for place in places}
    stream_pairs, order = builder.lshr(operands.streams, INT64(1)), []
    for token in _OCTETS[octet]:
        order += [token, LANES + token]
    with cgutils.for_range(builder, stream_pairs) as pair:
        first, second = loop.times(pair.index, 2), builder.add(loop.times(pair.index, 2), INT64(1))
        for word in range(groups.start + octet, min(groups.stop, loop.width), 2):
            line = builder.add(loop.times(stream_pairs, word), pair.index)
            loop.prefetch(operands.next_codes, loop.times(line, _LINE_WORDS))

        def words(word: int) -> Any:
            return loop.shuffle(loop.words(word, first), order, loop.words(word, second))

        for half in range(2):
            numbers = {group: _numbers(loop, *loop.words_with(half, group, words)) for group in groups}
            pairs = loop.at(
                operands.given, loop.times(builder.add(loop.times(stream_pairs, half), pair.index), loop.queries)
            )
            for (group, query), total in sums.items():
                factors = builder.bitcast(
                    loop.splat(loop.load(pairs, 2 * loop.queries + query, INT32), SUM_LANES), vector(INT16)
                )
                builder.store(_add_pair_products(loop, numbers[group], factors, builder.load(total)), total)
    return {place: builder.load(total) for place, total in sums.items()}


def add_scores(loop: Loop) -> None:
    """result [queries, PAGE] += the products of the coords with the queries that `round_query` has written."""
    builder, operands, scheme = loop.builder, loop.operands, _scheme(loop.width, loop.curve)
    in_order = [[*_OCTETS[0], *_OCTETS[1]].index(token) for token in range(LANES)]
    together = 4 if loop.queries <= 2 else 2  # groups at once: eight accumulators leave enough registers
    for first in range(0, GROUPS, together):
        low, high = (_score_sums(loop, range(first, first + together), octet) for octet in range(2))
        for group, query in low:
            unit = builder.fmul(loop.load(operands.given, query, FLOAT), FLOAT(scheme.unit))
            products = builder.sitofp(loop.shuffle(low[group, query], in_order, high[group, query]), vector(FLOAT))
            if scheme.middle:
                excess = builder.fmul(loop.load(operands.given, loop.queries + query, FLOAT), FLOAT(scheme.middle))
                products = builder.fsub(products, loop.splat(excess))
            slot = query * PAGE + group * LANES
            before = loop.load(operands.result, slot, vector(FLOAT))
            scores = loop.multiply_add(builder.fmul(products, loop.splat(unit)), loop.scales(group), before)
            loop.store(operands.result, slot, scores)


class _Weights(NamedTuple):
    """One query's weights of a page, with the values' scales."""

    rounded: Any  # points to int16 [PAGE]
    unit: Any
    start: Any  # the sums that cancel the scheme's middle


def _round_weights(loop: Loop, query: int) -> _Weights:
    builder, scheme = loop.builder, _scheme(loop.width, loop.curve)
    scaled = [
        builder.fmul(loop.load(loop.operands.given, query * PAGE + group * LANES, vector(FLOAT)), loop.scales(group))
        for group in range(GROUPS)
    ]

    def larger(left: Any, right: Any) -> Any:  # by their bits: none is negative, and a NaN wins
        return builder.select(builder.icmp_unsigned(">", left, right), left, right)

    bits = [builder.bitcast(weights, vector(INT32)) for weights in (constant(FLOAT, _TINY), *scaled)]
    peak = builder.bitcast(loop.reduce(larger, functools.reduce(larger, bits)), FLOAT)
    gain, total = loop.splat(builder.fdiv(FLOAT(_LARGEST), peak)), _SUMS(None)
    rounded = builder.bitcast(cgutils.alloca_once(builder, vector(INT16), GROUPS), INT16.as_pointer())
    for group, weights in enumerate(scaled):
        halves = [_x86(loop, "avx.cvt.ps2dq.256", _SUMS, half) for half in loop.halves(builder.fmul(weights, gain))]
        narrow = loop.shuffle(
            _x86(loop, "avx2.packssdw", vector(INT16), *halves),
            [0, 1, 2, 3, *range(8, 12), *range(4, 8), *range(12, 16)],
        )
        loop.store(rounded, group * LANES, narrow)
        total = _add_pair_products(loop, narrow, constant(INT16, -int(2 * scheme.middle)), total)
    unit = loop.splat(builder.fmul(peak, FLOAT(scheme.unit / _LARGEST)), SUM_LANES)
    start = builder.ashr(total, constant(INT32, 1, SUM_LANES)) if scheme.middle else _SUMS(None)
    return _Weights(rounded=rounded, unit=unit, start=start)


def add_weighted(loop: Loop) -> None:
    """result [channels, queries, SUM_LANES] += given [queries, PAGE] · coords, each lane summing its own tokens."""
    builder, operands = loop.builder, loop.operands
    weights = [_round_weights(loop, query) for query in range(loop.queries)]
    with cgutils.for_range(builder, operands.streams) as stream:
        for word in range(0, loop.width * LANES, _LINE_WORDS):
            loop.prefetch(operands.next_codes, builder.add(loop.times(stream.index, loop.width * LANES), INT64(word)))
        words = functools.partial(loop.words, stream=stream.index)
        for half in range(2):
            sums = [own.start for own in weights]
            for group in range(GROUPS):
                numbers = _numbers(loop, *loop.words_with(half, group, words))
                for query, own in enumerate(weights):
                    factors = loop.load(own.rounded, group * LANES, vector(INT16))
                    sums[query] = _add_pair_products(loop, numbers, factors, sums[query])
            result = loop.at(operands.result, loop.times(loop.channel(half, stream.index), loop.queries * SUM_LANES))
            for query, own in enumerate(weights):
                before = loop.load(result, query * SUM_LANES, vector(FLOAT, SUM_LANES))
                added = loop.multiply_add(builder.sitofp(sums[query], vector(FLOAT, SUM_LANES)), own.unit, before)
                loop.store(result, query * SUM_LANES, added)
