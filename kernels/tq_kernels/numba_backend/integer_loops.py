"""Attention's inner loops in integers, for every instruction set that has a row in `instruction_sets`."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..format import GROUPS, KEYS, LANES, PAGE, VALUES
from .loops import Loop
from .numbers import LARGEST_LANE_WEIGHT, LARGEST_WORD, TINY, scheme_of
from .private import cgutils
from .simd import FLOAT, INT8, INT16, INT32, INT64, constant, vector

_PAIR_WORDS = 2 * LANES  # of two neighbouring streams, which is a cache line


def _as_bytes(loop: Loop, low: tuple[Any, int], high: tuple[Any, int]) -> Any:
    """Two codes of each word, at the bottom of its two bytes."""
    builder, (low_words, low_shift), (high_words, high_shift) = loop.builder, low, high
    if low_words is high_words and loop.instructions.bytes_of:
        return loop.instructions.bytes_of(loop, low_words, (low_shift, high_shift))
    # Whole bytes are merged first where that can be, since the codes in one byte then share the merge.
    last_shift = low_shift % 8 if low_shift % 8 + loop.segment.level_width <= 8 else 0
    kind = vector(INT8, 2 * low_words.type.count)
    moved = loop.shifted(low_words, low_shift - last_shift), loop.shifted(high_words, high_shift - last_shift - 8)
    first, second = (builder.bitcast(words, kind) for words in moved)
    merged = loop.shuffle(first, [byte + byte % 2 * kind.count for byte in range(kind.count)], second)
    return builder.bitcast(loop.shifted(builder.bitcast(merged, low_words.type), last_shift), kind)


def _numbers(loop: Loop, side: int, codes: Sequence[tuple[Any, int]]) -> Any:
    """The numbers of as many codes as a word has numbers.

    Each is given as words, and the bit at which it starts in them.
    """
    builder, segment, code_mask = loop.builder, loop.segment, (1 << loop.segment.level_width) - 1
    words, shift = codes[0]

    def each(value: int) -> Any:
        return constant(INT16, value, words.type.count)

    if table := scheme_of(segment, side, loop.instructions).table:
        indices = loop.shifted(words, shift) if len(codes) == 1 else _as_bytes(loop, *codes)
        return loop.instructions.look_up(loop, table, indices)
    odd = builder.sub(builder.and_(loop.shifted(words, shift - 1), each(2 * code_mask)), each(code_mask))
    size = builder.select(builder.icmp_signed("<", odd, each(0)), builder.sub(each(0), odd), odd)
    return builder.mul(odd, builder.add(size, each(2 << segment.curve)))


def _group_sets(loop: Loop, size: int) -> list[range]:
    """Groups to take together. As far as can be, their codes come from the same words."""
    if loop.segment.trellis:
        return [range(first, GROUPS, GROUPS // size) for first in range(GROUPS // size)]
    return [range(first, first + size) for first in range(0, GROUPS, size)]


def _prefetch_pair(loop: Loop, pair: Any, words: range) -> None:
    """A share of these words of the next strip, so that it arrives evenly and in order while this one is worked on."""
    first = loop.times(loop.operands.streams, words.start * LANES)
    share = loop.at(loop.at(loop.operands.next_codes, first), loop.times(pair, len(words) * _PAIR_WORDS))
    for line in range(len(words)):
        loop.prefetch(share, line * _PAIR_WORDS)


def _score_sums(loop: Loop, groups: range, tokens: Sequence[int], prefetched: range) -> dict[tuple[int, int], Any]:
    """Sums of products by group and query, for these tokens of each group.

    Two streams' words are interleaved, to pair channels.
    """
    builder, instructions = loop.builder, loop.instructions
    places = [(group, query) for group in groups for query in range(loop.queries)]
    sums = {place: cgutils.alloca_once_value(builder, instructions.no_sums()) for place in places}
    stream_pairs = builder.lshr(loop.operands.streams, INT64(1))
    read = loop.reader([token + stream * LANES for token in tokens for stream in range(2)])
    with cgutils.for_range(builder, stream_pairs) as pair:
        _prefetch_pair(loop, pair.index, prefetched)
        level_bits = read(loop.times(pair.index, 2))
        for first in range(0, 2, instructions.per_word):
            halves = range(first, first + instructions.per_word)
            numbers = {group: _numbers(loop, KEYS, [level_bits(half, group) for half in halves]) for group in groups}
            place = builder.add(loop.times(stream_pairs, first), pair.index)
            for (group, query), total in sums.items():
                of_channels = loop.load(loop.at(loop.query(query), place), 2, INT32)
                factors = builder.bitcast(loop.splat(of_channels, len(tokens)), numbers[group].type)
                builder.store(instructions.add_products(loop, builder.load(total), [(numbers[group], factors)]), total)
    return {place: instructions.pair_sums(loop, builder.load(total)) for place, total in sums.items()}


def add_scores(loop: Loop) -> None:
    """result [queries, PAGE] += the products of the coords with the queries that `round_query` has written."""
    builder, operands, instructions = loop.builder, loop.operands, loop.instructions
    token_sets = instructions.token_sets
    in_order = [[token for tokens in token_sets for token in tokens].index(token) for token in range(LANES)]
    together = min(GROUPS, instructions.accumulators >> (loop.queries - 1).bit_length())
    passes = GROUPS // together * len(token_sets)
    shares = itertools.starmap(
        range, itertools.pairwise(loop.segment.width * nth // passes for nth in range(passes + 1))
    )
    for groups in _group_sets(loop, together):
        parts = [_score_sums(loop, groups, tokens, next(shares)) for tokens in token_sets]
        # All are read before any score is written, or LLVM would read them again after each.
        scales = {group: loop.scales(group) for group in groups}
        units, starts = (
            [loop.splat(loop.load(loop.query(query), field, FLOAT)) for query in range(loop.queries)]
            for field in range(2)
        )
        for group, query in parts[0]:
            sums = loop.shuffle(parts[0][group, query], in_order, parts[-1][group, query])
            products = loop.multiply_add(builder.sitofp(sums, vector(FLOAT)), units[query], starts[query])
            slot = query * PAGE + group * LANES
            before = loop.load(operands.result, slot, vector(FLOAT))
            loop.store(operands.result, slot, loop.multiply_add(products, scales[group], before))


class _Weights(NamedTuple):
    """One query's weights of a page, with the values' scales."""

    rounded: list[Any]  # of each set of groups, once for each stream that the loop takes at a time
    unit: Any
    start: Any  # the sums that cancel the scheme's middle


def _round_weights(loop: Loop, query: int) -> _Weights:
    builder, instructions = loop.builder, loop.instructions
    scheme, words = scheme_of(loop.segment, VALUES, instructions), instructions.words
    scaled = [
        builder.fmul(loop.load(loop.operands.given, query * PAGE + group * LANES, vector(FLOAT)), loop.scales(group))
        for group in range(GROUPS)
    ]

    def larger(left: Any, right: Any) -> Any:  # by their bits: none is negative, and a NaN wins
        return builder.select(builder.icmp_unsigned(">", left, right), left, right)

    if instructions.per_word == 1:
        bounded, largest = scaled, LARGEST_WORD
    else:
        bounded, largest = [functools.reduce(builder.fadd, scaled)], LARGEST_LANE_WEIGHT
    bits = [builder.bitcast(weights, vector(INT32)) for weights in (constant(FLOAT, TINY), *bounded)]
    peak = builder.bitcast(loop.reduce(larger, functools.reduce(larger, bits)), FLOAT)
    gain, excess, rounded = loop.splat(builder.fdiv(FLOAT(largest), peak)), instructions.no_sums(), []
    for groups in _group_sets(loop, instructions.per_word):
        # Adding 2^23 rounds to a whole number, and leaves it in the low bits.
        sums = (loop.multiply_add(scaled[group], gain, constant(FLOAT, 2.0**23)) for group in groups)
        whole, *high = (builder.bitcast(total, vector(INT16, 2 * LANES)) for total in sums)
        if high:
            whole = builder.or_(whole, loop.shifted(high[0], -8))
        rounded.append(loop.shuffle(whole, [word % LANES * 2 for word in range(words)]))
        if scheme.middle:
            excess = instructions.add_products(loop, excess, [(rounded[-1], constant(INT16, -int(2 * scheme.middle)))])
    unit = loop.splat(builder.fmul(peak, FLOAT(scheme.unit / largest)), words // 2)
    return _Weights(rounded=rounded, unit=unit, start=builder.ashr(excess, constant(INT32, 1, instructions.sum_lanes)))


def add_weighted(loop: Loop) -> None:
    """result += given [queries, PAGE] · coords, each lane summing its own tokens. `Loop.sums` has its layout."""
    builder, instructions = loop.builder, loop.instructions
    weights = [_round_weights(loop, query) for query in range(loop.queries)]
    group_sets = _group_sets(loop, instructions.per_word)
    floats, read = vector(FLOAT, instructions.words // 2), loop.reader(range(instructions.words))
    with cgutils.for_range(builder, builder.lshr(loop.operands.streams, INT64(1))) as pair:
        _prefetch_pair(loop, pair.index, range(loop.segment.width))
        for member in range(0, 2, instructions.words // LANES):
            stream = builder.add(loop.times(pair.index, 2), INT64(member))
            level_bits = read(stream)
            for half in range(2):
                codes = ([level_bits(half, group) for group in groups] for groups in group_sets)
                numbers = [_numbers(loop, VALUES, word_codes) for word_codes in codes]
                for query, query_weights in enumerate(weights):
                    sums = instructions.add_products(
                        loop, query_weights.start, list(zip(query_weights.rounded, numbers, strict=True))
                    )
                    products = builder.sitofp(instructions.pair_sums(loop, sums), floats)
                    result = loop.sums(loop.channel(half, stream), query)
                    loop.store(result, 0, loop.multiply_add(products, query_weights.unit, loop.load(result, 0, floats)))


def only_products(loop: Loop) -> None:
    """Multiplies each word of the codes by `queries` vectors and does nothing else, to show what the processor can."""
    builder, instructions, operands = loop.builder, loop.instructions, loop.operands
    kind, together = vector(INT16, instructions.words), GROUPS // instructions.per_word
    factors = [loop.load(operands.codes, query, kind) for query in range(loop.queries)]
    sums = [cgutils.alloca_once_value(builder, instructions.no_sums()) for _ in factors]
    with cgutils.for_range(builder, builder.udiv(operands.streams, INT64(together))) as step:
        first = loop.at(operands.codes, loop.times(step.index, together * instructions.words))
        words = [loop.load(first, index * instructions.words, kind) for index in range(together)]
        for query, total in enumerate(sums):
            pairs = [(word, factors[(query + index) % loop.queries]) for index, word in enumerate(words)]
            builder.store(instructions.add_products(loop, builder.load(total), pairs), total)
    loop.store(operands.result, 0, functools.reduce(builder.xor, map(builder.load, sums)))
