"""Numba's view of packed pages, and the two products that read them: scores from keys and sums of values."""

import functools
from typing import Any, NamedTuple

import numpy as np
from numba import carray, float32, njit, uint16, uint32

from ..bitpack import CODES_PER_STREAM, WORD_BITS
from ..format import GROUPS, LANES, PAGE, Pages, Segment, offsets
from . import simd

ROWS = 4  # queries that share one unpacking: their accumulators fill half of AVX2's registers

# Sums may be reordered so that they vectorize; infinities and NaN keep their meaning.
_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"reassoc", "contract", "nsz"}}
serial = njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)
inlined = njit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)
parallel = njit(parallel=True, cache=True, **_OPTIONS)  # an entry point: its cached code includes all that it calls

Addresses = tuple[int, ...]


class PageArrays(NamedTuple):
    """format.Pages with batch and heads as one axis, and bfloat16 as its bits."""

    words: np.ndarray
    scales: np.ndarray
    means: np.ndarray
    order: np.ndarray
    stretch: np.ndarray
    levels: np.ndarray
    rotation: np.ndarray
    segments: np.ndarray  # [segments, (channels, width, curve, first channel)]
    places: np.ndarray  # [segments, codes, the four numbers of `_place`]


def _place(segment: Segment, first_word: int, code: int) -> tuple[int, int, int, int]:
    """A code's first word, its shift if it runs on into the next one, its mask, and what one unit of it is worth.

    A code within one word is masked where it stands, and its step (float32 bits) is smaller to match.
    """
    word, shift = divmod(code * segment.width, WORD_BITS)
    moved = shift if shift + segment.width > WORD_BITS else 0
    step = np.float32(2.0 ** -(segment.curve + shift - moved)).view(np.uint32)
    return (
        first_word + word * segment.channels // 2 * LANES,
        moved,
        (1 << segment.width) - 1 << shift - moved,
        int(step),
    )


@functools.cache
def _tables(segments: tuple[Segment, ...]) -> tuple[int, int, Any]:
    """The addresses of `segments` and `places`, and the arrays themselves, which this cache keeps alive."""
    starts = [offsets(segments, index) for index in range(len(segments))]
    described = [
        (one.channels, one.width, one.curve, channel) for one, (channel, _) in zip(segments, starts, strict=True)
    ]
    places = [
        [_place(one, word, code) for code in range(CODES_PER_STREAM)]
        for one, (_, word) in zip(segments, starts, strict=True)
    ]
    tables = np.array(described, np.int64), np.array(places, np.uint32)
    return tables[0].ctypes.data, tables[1].ctypes.data, tables


def addresses(pages: Pages) -> Addresses:
    """Plain integers cross into Numba several times faster than arrays, which a short context would notice."""
    (segments, levels, rotation), words, scales, means, order, stretch = pages
    batch, heads, capacity, words_a_page = words.shape
    return (
        *(words.data_ptr(), scales.data_ptr(), means.data_ptr(), order.data_ptr(), stretch.data_ptr()),
        *(levels.data_ptr(), rotation.data_ptr(), *_tables(segments)[:2]),
        *(batch * heads, capacity, words_a_page, means.shape[3], *levels.shape, *rotation.shape),
    )


@serial
def arrays(at: Addresses) -> PageArrays:
    heads, capacity, words_a_page, mean_dim, segments, level_count, coded, dim = at[9:]
    return PageArrays(
        carray(simd.pointer(at[0]), (heads, capacity, words_a_page), np.uint16),
        carray(simd.pointer(at[1]), (heads, capacity, segments, PAGE), np.uint16),
        carray(simd.pointer(at[2]), (heads, capacity, mean_dim), np.uint16),
        carray(simd.pointer(at[3]), (heads, dim), np.uint16),
        carray(simd.pointer(at[4]), (heads, dim), np.float32),
        carray(simd.pointer(at[5]), (segments, level_count), np.float32),
        carray(simd.pointer(at[6]), (coded, dim), np.float32),
        carray(simd.pointer(at[7]), (segments, 4), np.int64),
        carray(simd.pointer(at[8]), (segments, CODES_PER_STREAM, 4), np.uint32),
    )


@inlined
def from_bfloat16(bits: int) -> float:
    return simd.float_from_bits(uint32(bits) << uint32(16))


@inlined
def reader(pages: PageArrays, head: int, page: int, segment: int) -> Any:
    """What `levels_at` needs to know of one segment in one page."""
    described = pages.segments[segment]
    width, curve = described[1], described[2]
    lowest = float32(1 - (1 << width)) / float32(2 << curve)
    return (
        pages.words[head, page],
        pages.levels[segment],
        described[0] // 2,
        width,
        curve,
        pages.places[segment],
        lowest,
    )


@inlined
def levels_at(source: Any, code: int, stream: int) -> Any:
    """The levels of LANES tokens in one channel, the even tokens first."""
    words, table, streams, _, curve, places, lowest = source
    place = places[uint32(code)]
    low, shift, mask = place[0] + stream * LANES, place[1], place[2]
    if shift:
        codes = simd.straddling_codes(words, low, low + streams * LANES, uint16(shift), mask)
    else:
        codes = simd.masked_words(words, low, mask)
    step = simd.splat(simd.float_from_bits(place[3]))
    if curve:
        return simd.bend(simd.multiply_add(codes, step, simd.splat(lowest)))
    return simd.look_up(table, simd.multiply(codes, step))


@serial
def add_scores(pages: PageArrays, head: int, page: int, folded: np.ndarray, scores: np.ndarray) -> None:
    """scores [ROWS, PAGE] += folded.T @ coords.T, for folded [coded channels, ROWS]."""
    for segment in range(len(pages.segments)):
        source = reader(pages, head, page, segment)
        streams = source[2]
        scales = pages.scales[head, page, segment]
        for group in range(GROUPS):
            sum0 = sum1 = sum2 = sum3 = simd.splat(0.0)
            for half in range(2):
                queries = folded[pages.segments[segment, 3] + half * streams :]
                for stream in range(streams):
                    levels = levels_at(source, half * GROUPS + group, stream)
                    sum0 = simd.multiply_add(levels, simd.splat(queries[stream, 0]), sum0)
                    sum1 = simd.multiply_add(levels, simd.splat(queries[stream, 1]), sum1)
                    sum2 = simd.multiply_add(levels, simd.splat(queries[stream, 2]), sum2)
                    sum3 = simd.multiply_add(levels, simd.splat(queries[stream, 3]), sum3)
            scale = simd.load_bfloat16(scales, group * LANES)
            for row, total in enumerate((sum0, sum1, sum2, sum3)):
                at = row * PAGE + group * LANES
                simd.store(scores, at, simd.multiply_add(simd.in_order(total), scale, simd.load(scores, at)))


@serial
def add_weighted(pages: PageArrays, head: int, page: int, weights: np.ndarray, sums: np.ndarray) -> None:
    """sums [coded channels, ROWS, LANES] += weights · coords, each lane summing its own tokens.

    weights is [2 * ROWS, PAGE]; its second half is scratch space.
    """
    for segment in range(len(pages.segments)):
        source = reader(pages, head, page, segment)
        streams = source[2]
        scales = pages.scales[head, page, segment]
        for row in range(ROWS):
            for at in range(0, PAGE, LANES):
                scaled = simd.multiply(simd.load(weights, row * PAGE + at), simd.load_bfloat16(scales, at))
                simd.store(weights, (ROWS + row) * PAGE + at, simd.evens_first(scaled))
        for half in range(2):
            for stream in range(streams):
                at = (pages.segments[segment, 3] + half * streams + stream) * ROWS * LANES
                sum0, sum1 = simd.load(sums, at), simd.load(sums, at + LANES)
                sum2, sum3 = simd.load(sums, at + 2 * LANES), simd.load(sums, at + 3 * LANES)
                for group in range(GROUPS):
                    levels = levels_at(source, half * GROUPS + group, stream)
                    token = ROWS * PAGE + group * LANES
                    sum0 = simd.multiply_add(levels, simd.load(weights, token), sum0)
                    sum1 = simd.multiply_add(levels, simd.load(weights, token + PAGE), sum1)
                    sum2 = simd.multiply_add(levels, simd.load(weights, token + 2 * PAGE), sum2)
                    sum3 = simd.multiply_add(levels, simd.load(weights, token + 3 * PAGE), sum3)
                for row, total in enumerate((sum0, sum1, sum2, sum3)):
                    simd.store(sums, at + row * LANES, total)
