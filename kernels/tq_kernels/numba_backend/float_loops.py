"""The inner loops in float32, for any levels and any CPU."""

from typing import Any

from llvmlite import ir

from ..bitpack import WORD_BITS
from ..format import GROUPS, LANES, PAGE
from .loops import SUM_LANES, Loop
from .private import cgutils
from .simd import FLOAT, INT32, constant, vector

# Words widen to 32 bits with no shuffle if the even tokens come first.
_EVENS_FIRST = [*range(0, LANES, 2), *range(1, LANES, 2)]
_IN_ORDER = [_EVENS_FIRST.index(lane) for lane in range(LANES)]


def _levels(loop: Loop, words: Any, shift: int) -> Any:
    """The levels of LANES tokens in one channel, whose numbers start at this bit. The even tokens come first."""
    builder, width = loop.builder, loop.segment.level_width
    pairs = builder.bitcast(words, vector(INT32, LANES // 2))
    both = loop.shuffle(pairs, range(LANES), builder.lshr(pairs, constant(INT32, WORD_BITS, LANES // 2)))
    codes = builder.and_(both, constant(INT32, ((1 << width) - 1) << shift))
    if not loop.segment.curve:
        return _look_up(loop, builder.lshr(codes, constant(INT32, shift)))
    # The code stays where it is, in the mantissa of a float whose exponent makes one step worth 2^-curve.
    base = 2.0 ** (23 - shift - loop.segment.curve)
    based = builder.or_(codes, builder.bitcast(constant(FLOAT, base), vector(INT32)))
    middle = ((1 << width) - 1) / 2 * 2.0**-loop.segment.curve
    if shift:
        steps = builder.fsub(builder.bitcast(based, vector(FLOAT)), constant(FLOAT, base + middle))
    else:  # the mantissa has no bit left for the half step in `middle`
        steps = loop.multiply_add(
            builder.sitofp(codes, vector(FLOAT)), constant(FLOAT, 2.0**-loop.segment.curve), constant(FLOAT, -middle)
        )
    return loop.multiply_add(steps, loop.call("fabs", steps), steps)


def _look_up(loop: Loop, codes: Any) -> Any:
    found = vector(FLOAT)(ir.Undefined)
    for lane in map(INT32, range(LANES)):
        level = loop.builder.load(loop.at(loop.operands.levels, loop.builder.extract_element(codes, lane)))
        found = loop.builder.insert_element(found, level, lane)
    return found


def add_scores(loop: Loop) -> None:
    """result [queries, PAGE] += given [queries, channels] @ coords.T."""
    builder, operands = loop.builder, loop.operands
    together = 2 if loop.queries <= 2 else 1  # groups at once: too few accumulators would wait for each other
    for first in range(0, GROUPS, together):
        places = [(group, query) for group in range(first, first + together) for query in range(loop.queries)]
        sums = {place: cgutils.alloca_once_value(builder, constant(FLOAT, 0.0)) for place in places}
        read = loop.reader()
        with cgutils.for_range(builder, operands.streams) as stream:
            level_bits = read(stream.index)
            for half in range(2):
                for (group, query), total in sums.items():
                    factor = loop.splat(builder.load(loop.at(loop.query(query), loop.channel(half, stream.index))))
                    levels = _levels(loop, *level_bits(half, group))  # LLVM computes them once for all queries
                    builder.store(loop.multiply_add(levels, factor, builder.load(total)), total)
        for (group, query), total in sums.items():
            slot = query * PAGE + group * LANES
            products = loop.shuffle(builder.load(total), _IN_ORDER)
            before = loop.load(operands.result, slot, vector(FLOAT))
            loop.store(operands.result, slot, loop.multiply_add(products, loop.scales(group), before))


def add_weighted(loop: Loop) -> None:
    """result += given [queries, PAGE] · coords, each lane summing its own tokens. `Loop.sums` has its layout."""
    builder, operands = loop.builder, loop.operands
    scaled = builder.bitcast(cgutils.alloca_once(builder, vector(FLOAT), loop.queries * GROUPS), FLOAT.as_pointer())
    for slot in range(0, loop.queries * PAGE, LANES):
        weights = builder.fmul(loop.load(operands.given, slot, vector(FLOAT)), loop.scales(slot % PAGE // LANES))
        loop.store(scaled, slot, loop.shuffle(weights, _EVENS_FIRST))
    for half in range(2):
        read = loop.reader()
        with cgutils.for_range(builder, operands.streams) as stream:
            sums, level_bits = [constant(FLOAT, -0.0)] * loop.queries, read(stream.index)
            for group in range(GROUPS):
                levels = _levels(loop, *level_bits(half, group))
                for query in range(loop.queries):
                    weights = loop.load(scaled, query * PAGE + group * LANES, vector(FLOAT))
                    sums[query] = loop.multiply_add(levels, weights, sums[query])
            for query, total in enumerate(sums):
                result = loop.sums(loop.channel(half, stream.index), query)
                before = loop.load(result, 0, vector(FLOAT, SUM_LANES))
                loop.store(result, 0, builder.fadd(builder.fadd(*loop.halves(total)), before))


def unpack(loop: Loop) -> None:
    """result [channels, PAGE] = coords.T."""
    for half in range(2):
        read = loop.reader()
        with cgutils.for_range(loop.builder, loop.operands.streams) as stream:
            result = loop.at(loop.operands.result, loop.times(loop.channel(half, stream.index), PAGE))
            level_bits = read(stream.index)
            for group in range(GROUPS):
                levels = loop.shuffle(_levels(loop, *level_bits(half, group)), _IN_ORDER)
                loop.store(result, group * LANES, loop.builder.fmul(levels, loop.scales(group)))
