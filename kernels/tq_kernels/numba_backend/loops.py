"""What the inner loops share. Each reads one segment of one strip, with tokens as the lanes.

A loop is generated for its code width and number of queries, so that every shift and mask is a constant.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..bitpack import WORD_BITS
from ..format import GROUPS, LANES, Segment
from .memory import Floats, Words
from .private import cgutils
from .simd import INT16, INT64, Emitter, constant, vector

MOST_QUERIES = 4  # that share one unpacking: their accumulators fill half of AVX2's registers
SUM_LANES = LANES // 2

# From a half and a group to words that hold those tokens' whole level numbers, and the bit at which they start.
LevelBits = Callable[[int, int], tuple[Any, int]]


class Operands(NamedTuple):
    codes: Words
    next_codes: Words  # of the strip that comes after this one, to prefetch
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

    def shifted(self, words: Any, down: int) -> Any:
        shift = self.builder.lshr if down >= 0 else self.builder.shl
        return shift(words, constant(INT16, abs(down), words.type.count))

    def channel(self, half: int, stream: Any) -> Any:
        return self.builder.add(self.times(self.operands.streams, half), stream)

    def query(self, query: int) -> Any:
        """Where a query starts in `given`, which for scores is [queries, channels]."""
        return self.at(self.operands.given, self.times(self.operands.streams, 2 * query))

    def sums(self, channel: Any, query: int) -> Any:
        """Where a channel's sums are in `result`, which is [channels / 2, queries, 2, SUM_LANES]."""
        pair, member = self.builder.lshr(channel, INT64(1)), self.builder.and_(channel, INT64(1))
        of_pair = self.at(self.operands.result, self.times(pair, self.queries * LANES))
        return self.at(self.at(of_pair, self.times(member, SUM_LANES)), query * LANES)

    def scales(self, group: int) -> Any:
        return self.load_bfloat16(self.operands.scales, group * LANES)

    def words(self, word: int, stream: Any, count: int = LANES) -> Any:
        """More than LANES run on into the next stream."""
        row = self.builder.add(self.times(self.operands.streams, word), stream)
        return self.load(self.operands.codes, self.times(row, LANES), vector(INT16, count))

    def reader(self, order: Sequence[int] = range(LANES)) -> Callable[[Any], LevelBits]:
        """A reader for one pass over the streams, from the first on.

        `order` picks among the words of one stream, or of two.
        """
        builder, trellis = self.builder, self.segment.trellis
        is_of_two = max(order) >= LANES
        # A trellis needs the path bits of the two streams before, so those of the latest reads are kept.
        start = constant(INT16, trellis.word_before, len(order))
        latest, before_latest = (cgutils.alloca_once_value(builder, start) for _ in range(2))

        def read(stream: Any) -> LevelBits:
            count = 2 * LANES if is_of_two else LANES
            words = [self.shuffle(self.words(word, stream, count), order) for word in range(self.segment.width)]
            if not trellis:
                return functools.partial(self._from_stream, words)
            path, before, before_that = words[-1], builder.load(latest), builder.load(before_latest)
            builder.store(before, before_latest)
            builder.store(path, latest)
            if is_of_two:
                one_stream_back = [order.index(word ^ LANES) + len(order) * (word >= LANES) for word in order]
                before, before_that = self.shuffle(before, one_stream_back, path), before
            return self._from_trellis(words, before, before_that)

        return read

    def _from_stream(self, words: list[Any], half: int, group: int) -> tuple[Any, int]:
        word, shift = divmod((half * GROUPS + group) * self.segment.width, WORD_BITS)
        if shift + self.segment.width <= WORD_BITS:
            return words[word], shift
        return self.call("fshr", words[word + 1], words[word], constant(INT16, shift, words[word].type.count)), 0

    def _from_trellis(self, planes: list[Any], before: Any, before_that: Any) -> LevelBits:
        """`trellis_subset` for all of a word's bits at once. Four planes are then transposed into words of nibbles."""
        builder, path = self.builder, planes[-1]

        def each(value: int) -> Any:
            return constant(INT16, value, path.type.count)

        def merged(low: Any, high: Any, mask: int) -> Any:
            return builder.or_(builder.and_(low, each(mask)), builder.and_(high, each(~mask)))

        def interleaved(low: Any, high: Any, bits: int) -> list[Any]:
            """Each run of so many bits of `low` with the same run of `high` above it: the even runs, and the odd."""
            mask = {1: 0x5555, 2: 0x3333}[bits]
            return [merged(low, builder.shl(high, each(bits)), mask), merged(builder.lshr(low, each(bits)), high, mask)]

        one_back, three_back = (self.call("fshr", *pair, each(8)) for pair in ((path, before), (before, before_that)))
        bits = [before, builder.xor(path, builder.xor(one_back, three_back)), *planes[:-1], each(0), each(0)]
        low_pairs, high_pairs = interleaved(bits[0], bits[1], 1), interleaved(bits[2], bits[3], 1)
        nibbles = [interleaved(low, high, 2) for low, high in zip(low_pairs, high_pairs, strict=True)]

        def level_bits(half: int, group: int) -> tuple[Any, int]:
            code = half * GROUPS + group
            words, shift = nibbles[code % 2][code // 2 % 2], code // 4 * 4
            if self.segment.level_width <= 4:
                return words, shift
            return merged(self.shifted(words, shift), self.shifted(bits[4], code - 4), 0xF), 0

        return level_bits
