"""The inner loops that read one segment of one block, with tokens as the lanes.

Each is generated for its code width and number of queries, so that every shift and mask is a constant. Kernels reach
them through their addresses.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils

from ..bitpack import WORD_BITS
from ..format import GROUPS, LANES, PAGE, Segment
from .memory import Floats, Words, numba_type, operation
from .runtime import compile_cached
from .simd import FLOAT, INT16, INT32, INT64, Emitter, constant, vector

MOST_QUERIES = 4  # that share one unpacking: their accumulators fill half of AVX2's registers
SUM_LANES = LANES // 2

# Words widen to 32 bits with no shuffle if the even tokens come first.
_EVENS_FIRST = [*range(0, LANES, 2), *range(1, LANES, 2)]
_IN_ORDER = [_EVENS_FIRST.index(lane) for lane in range(LANES)]


class Operands(NamedTuple):
    codes: Words
    scales: Words
    levels: Floats
    streams: int
    given: Floats
    result: Floats


class _Loop(Emitter):
    def __init__(self, builder: Any, operands: Operands, width: int, curve: int, queries: int) -> None:
        super().__init__(builder)
        self.operands, self.width, self.curve, self.queries = operands, width, curve, queries

    def times(self, index: Any, factor: int) -> Any:
        return self.builder.mul(index, INT64(factor))

    def channel(self, half: int, stream: Any) -> Any:
        return self.builder.add(self.times(self.operands.streams, half), stream)

    def scales(self, group: int) -> Any:
        return self.load_bfloat16(self.operands.scales, group * LANES)

    def _words(self, word: int, stream: Any) -> Any:
        row = self.builder.add(self.times(self.operands.streams, word), stream)
        return self.load(self.operands.codes, self.times(row, LANES), vector(INT16))

    def levels(self, half: int, group: int, stream: Any) -> Any:
        """Of LANES tokens in one channel, the even tokens first."""
        builder, width = self.builder, self.width
        word, shift = divmod((half * GROUPS + group) * width, WORD_BITS)
        words = self._words(word, stream)
        if shift + width > WORD_BITS:
            rest = builder.shl(self._words(word + 1, stream), constant(INT16, WORD_BITS - shift))
            words, shift = builder.or_(builder.lshr(words, constant(INT16, shift)), rest), 0
        pairs = builder.bitcast(words, vector(INT32, LANES // 2))
        both = self.shuffle(pairs, range(LANES), builder.lshr(pairs, constant(INT32, WORD_BITS, LANES // 2)))
        codes = builder.and_(both, constant(INT32, ((1 << width) - 1) << shift))
        if not self.curve:
            return self._look_up(builder.lshr(codes, constant(INT32, shift)))
        # The code stays where it is, in the mantissa of a float whose exponent makes one step worth 2^-curve.
        base = 2.0 ** (23 - shift - self.curve)
        based = builder.or_(codes, builder.bitcast(constant(FLOAT, base), vector(INT32)))
        middle = ((1 << width) - 1) / 2 * 2.0**-self.curve
        if shift:
            steps = builder.fsub(builder.bitcast(based, vector(FLOAT)), constant(FLOAT, base + middle))
        else:  # the mantissa has no bit left for the half step in `middle`
            steps = self.multiply_add(
                builder.sitofp(codes, vector(FLOAT)), constant(FLOAT, 2.0**-self.curve), constant(FLOAT, -middle)
            )
        return self.multiply_add(steps, self.call("fabs", steps), steps)

    def _look_up(self, codes: Any) -> Any:
        found = vector(FLOAT)(ir.Undefined)
        for lane in map(INT32, range(LANES)):
            level = self.builder.load(self.at(self.operands.levels, self.builder.extract_element(codes, lane)))
            found = self.builder.insert_element(found, level, lane)
        return found


def add_scores(loop: _Loop) -> None:
    """result [queries, PAGE] += (coords @ given).T, for given [channels, queries]."""
    builder, operands = loop.builder, loop.operands
    together = 2 if loop.queries <= 2 else 1  # groups at once: too few accumulators would wait for each other
    for first in range(0, GROUPS, together):
        places = [(group, query) for group in range(first, first + together) for query in range(loop.queries)]
        sums = {place: cgutils.alloca_once_value(builder, constant(FLOAT, 0.0)) for place in places}
        for half in range(2):
            with cgutils.for_range(builder, operands.streams) as stream:
                given = loop.at(operands.given, loop.times(loop.channel(half, stream.index), loop.queries))
                for (group, query), total in sums.items():
                    factor = loop.splat(builder.load(loop.at(given, query)))
                    levels = loop.levels(half, group, stream.index)  # LLVM computes them once for all queries
                    builder.store(loop.multiply_add(levels, factor, builder.load(total)), total)
        for (group, query), total in sums.items():
            slot = query * PAGE + group * LANES
            products = loop.shuffle(builder.load(total), _IN_ORDER)
            before = loop.load(operands.result, slot, vector(FLOAT))
            loop.store(operands.result, slot, loop.multiply_add(products, loop.scales(group), before))


def add_weighted(loop: _Loop) -> None:
    """result [channels, queries, SUM_LANES] += given [queries, PAGE] · coords, each lane summing its own tokens."""
    builder, operands = loop.builder, loop.operands
    scaled = builder.bitcast(cgutils.alloca_once(builder, vector(FLOAT), loop.queries * GROUPS), FLOAT.as_pointer())
    for slot in range(0, loop.queries * PAGE, LANES):
        weights = builder.fmul(loop.load(operands.given, slot, vector(FLOAT)), loop.scales(slot % PAGE // LANES))
        loop.store(scaled, slot, loop.shuffle(weights, _EVENS_FIRST))
    for half in range(2):
        with cgutils.for_range(builder, operands.streams) as stream:
            sums = [constant(FLOAT, -0.0)] * loop.queries
            for group in range(GROUPS):
                levels = loop.levels(half, group, stream.index)
                for query in range(loop.queries):
                    weights = loop.load(scaled, query * PAGE + group * LANES, vector(FLOAT))
                    sums[query] = loop.multiply_add(levels, weights, sums[query])
            result = loop.at(operands.result, loop.times(loop.channel(half, stream.index), loop.queries * SUM_LANES))
            for query, total in enumerate(sums):
                before = loop.load(result, query * SUM_LANES, vector(FLOAT, SUM_LANES))
                loop.store(result, query * SUM_LANES, builder.fadd(builder.fadd(*loop.halves(total)), before))


def unpack(loop: _Loop) -> None:
    """result [channels, PAGE] = coords.T."""
    for half in range(2):
        with cgutils.for_range(loop.builder, loop.operands.streams) as stream:
            result = loop.at(loop.operands.result, loop.times(loop.channel(half, stream.index), PAGE))
            for group in range(GROUPS):
                levels = loop.shuffle(loop.levels(half, group, stream.index), _IN_ORDER)
                loop.store(result, group * LANES, loop.builder.fmul(levels, loop.scales(group)))


_LOOPS = {loop.__name__: loop for loop in (add_scores, add_weighted, unpack)}
_OPERANDS = numba_type(Operands)


@numba.extending.intrinsic(prefer_literal=True)
def _emit_loop(typing_context: Any, operands: Any, name: Any, width: Any, curve: Any, queries: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        fields = Operands(*cgutils.unpack_tuple(builder, builder.load(values[0])))
        loop = _Loop(builder, fields, width.literal_value, curve.literal_value, queries.literal_value)
        _LOOPS[name.literal_value](loop)
        return context.get_dummy_value()

    return types.void(operands, name, width, curve, queries), generate


@functools.cache
def _compiled(name: str, width: int, curve: int, queries: int) -> Any:
    def product(operands: Any) -> None:
        _emit_loop(operands, name, width, curve, queries)

    compiler = functools.partial(numba.cfunc, types.void(types.CPointer(_OPERANDS)))
    return compile_cached(compiler, product, f"_{name}_{width}_{curve}_{queries}")


def address_of(loop: Callable[[_Loop], None], segment: Segment, queries: int = 1) -> int:
    return int(_compiled(loop.__name__, segment.width, segment.curve, queries).address)


@operation(types.void, types.int64, _OPERANDS)
def run_product(builder: Any, address: Any, operands: Any) -> None:
    stored = cgutils.alloca_once_value(builder, operands)
    builder.call(builder.inttoptr(address, ir.FunctionType(ir.VoidType(), [stored.type]).as_pointer()), [stored])
