"""What the inner loops share. Each reads one segment of one block, with tokens as the lanes.

A loop is generated for its code width and number of queries, so that every shift and mask is a constant.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from ..bitpack import WORD_BITS
from ..format import GROUPS, LANES, Segment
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
    def __init__(self, builder: Any, operands: Operands, segment: Segment, queries: int, instructions: Any) -> None:
        """The segment's channels are not fixed. `instructions` is the InstructionSet of an integer loop."""
        super().__init__(builder)
        self.operands, self.segment, self.queries, self.instructions = operands, segment, queries, instructions

    def times(self, index: Any, factor: int) -> Any:
        return self.builder.mul(index, INT64(factor))

    def channel(self, half: int, stream: Any) -> Any:
        return self.builder.add(self.times(self.operands.streams, half), stream)

    def query(self, query: int) -> Any:
        """For scores, `given` is [queries, channels]."""
        return self.at(self.operands.given, self.times(self.operands.streams, 2 * query))

    def sums(self, channel: Any, query: int) -> Any:
        """For weighted sums, `result` is [channels / 2, queries, 2, SUM_LANES]."""
        pair, member = self.builder.lshr(channel, INT64(1)), self.builder.and_(channel, INT64(1))
        of_pair = self.at(self.operands.result, self.times(pair, self.queries * LANES))
        return self.at(self.at(of_pair, self.times(member, SUM_LANES)), query * LANES)

    def scales(self, group: int) -> Any:
        return self.load_bfloat16(self.operands.scales, group * LANES)

    def words(self, word: int, stream: Any, count: int = LANES) -> Any:
        """More than LANES run on into the next stream."""
        row = self.builder.add(self.times(self.operands.streams, word), stream)
        return self.load(self.operands.codes, self.times(row, LANES), vector(INT16, count))

    def words_with(self, half: int, group: int, words: Callable[[int], Any]) -> tuple[Any, int]:
        """Words that hold these tokens' whole codes, and the bit at which they start. `words` gives a stream's nth."""
        word, shift = divmod((half * GROUPS + group) * self.segment.width, WORD_BITS)
        low = words(word)
        if shift + self.segment.width <= WORD_BITS:
            return low, shift
        return self.call("fshr", words(word + 1), low, constant(INT16, shift, low.type.count)), 0
