"""What the inner loops share. Each reads one segment of one block, with tokens as the lanes.

A loop is generated for its code width and number of queries, so that every shift and mask is a constant.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from ..bitpack import WORD_BITS
from ..format import GROUPS, LANES
from .memory import Floats, Words
from .simd import INT16, INT64, Emitter, constant, vector

MOST_QUERIES = 4  # that share one unpacking: their accumulators fill half of AVX2's registers
SUM_LANES = LANES // 2


class Operands(NamedTuple):
    codes: Words
    next_codes: Words  # of the block that comes after this one, to prefetch
    scales: Words
    levels: Floats
    streams: int
    given: Floats
    result: Floats


class Loop(Emitter):
    def __init__(self, builder: Any, operands: Operands, width: int, curve: int, queries: int) -> None:
        super().__init__(builder)
        self.operands, self.width, self.curve, self.queries = operands, width, curve, queries

    def times(self, index: Any, factor: int) -> Any:
        return self.builder.mul(index, INT64(factor))

    def channel(self, half: int, stream: Any) -> Any:
        return self.builder.add(self.times(self.operands.streams, half), stream)

    def scales(self, group: int) -> Any:
        return self.load_bfloat16(self.operands.scales, group * LANES)

    def words(self, word: int, stream: Any) -> Any:
        row = self.builder.add(self.times(self.operands.streams, word), stream)
        return self.load(self.operands.codes, self.times(row, LANES), vector(INT16))

    def words_with(self, half: int, group: int, words: Callable[[int], Any]) -> tuple[Any, int]:
        """Words that hold these tokens' whole codes, and the bit at which they start. `words` gives a stream's nth."""
        builder = self.builder
        word, shift = divmod((half * GROUPS + group) * self.width, WORD_BITS)
        if shift + self.width <= WORD_BITS:
            return words(word), shift
        rest = builder.shl(words(word + 1), constant(INT16, WORD_BITS - shift))
        return builder.or_(builder.lshr(words(word), constant(INT16, shift)), rest), 0
