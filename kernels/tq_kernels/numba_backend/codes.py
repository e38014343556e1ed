"""Encode, decode and plain inner products on the CPU."""

import numpy as np
from numba import float32, int32, prange, uint16, uint32

from ..format import GROUPS, LANES, PAGE, TRIALS, Fit
from . import simd
from .pages import Addresses, PageArrays, arrays, inlined, levels_at, parallel, reader, serial

_UNBIASED = int(Fit.UNBIASED)


@inlined
def _to_bfloat16(value: float) -> int:
    bits = simd.bits_of_float(value)
    return uint16((bits + uint32(0x7FFF) + ((bits >> uint32(16)) & uint32(1))) >> uint32(16))


@serial
def _match(
    unit: np.ndarray, radius: float, width: int, curve: int, table: np.ndarray, codes: np.ndarray
) -> tuple[float, float]:
    """Fill `codes` with the levels l nearest to radius · unit, and return <unit, l> and |l|."""
    along = square = float32(0.0)
    middle = int32(1 << (width - 1))
    if curve:
        step = float32(1.0) / float32(1 << curve)
        per_step = float32(1 << curve)
        # Two levels meet at u + u² + step²/4, for u a multiple of the step: solve that for u.
        offset = float32(0.25) - float32(0.25) * step * step
        for channel in range(len(unit)):
            size = abs(unit[channel])
            rank = min(int32((np.sqrt(size * radius + offset) - float32(0.5)) * per_step), int32(middle - 1))
            u = (float32(rank) + float32(0.5)) * step
            level = u + u * u
            along += size * level
            square += level * level
            codes[channel] = middle - 1 - rank if unit[channel] < 0 else middle + rank
    else:
        for channel in range(len(unit)):
            doubled = float32(2.0) * radius * unit[channel]
            code = 0
            for bit in range(width - 1, -1, -1):
                above = code + (1 << bit)
                code += (doubled >= table[uint32(above - 1)] + table[uint32(above)]) << bit
            along += unit[channel] * table[code]
            square += table[code] * table[code]
            codes[channel] = code
    return along, np.sqrt(square)


@serial
def _normalize(vector: np.ndarray, unit: np.ndarray) -> float:
    square = 0.0  # float64, as bfloat16's range does not survive squaring in float32
    for channel in range(len(vector)):
        square += np.float64(vector[channel]) * np.float64(vector[channel])
    norm = np.sqrt(square)
    if 0 < norm < np.inf:
        inverse = 1.0 / norm
        for channel in range(len(vector)):
            unit[channel] = vector[channel] * inverse
    else:
        for channel in range(len(vector)):
            unit[channel] = 0.0
    return float32(norm)


@serial
def _encode_page(
    tokens: np.ndarray, pages: PageArrays, head: int, page: int, segment: int, slot: int, fit: int, radius: float
) -> None:
    words, table, streams, width, curve, places, _ = reader(pages, head, page, segment)
    unit = np.empty(2 * streams, np.float32)
    best, trial = np.empty(2 * streams, np.int32), np.empty(2 * streams, np.int32)
    for token in range(len(tokens)):
        scale = _normalize(tokens[token], unit)
        if fit != _UNBIASED:
            _match(unit, float32(radius), width, curve, table, best)
        else:
            closest, divisor = float32(-1.0), float32(1.0)
            for magnification in TRIALS:
                along, length = _match(unit, float32(radius * magnification), width, curve, table, trial)
                if along / length > closest:
                    closest, divisor = along / length, along
                    best, trial = trial, best
            scale /= max(divisor, float32(1e-6))
        pages.scales[head, page, segment, slot + token] = _to_bfloat16(scale) if scale == scale else 0x7FC0
        group, lane = divmod(slot + token, LANES)
        for half in range(2):
            word, shift = places[half * GROUPS + group, 0], (half * GROUPS + group) * width % 16
            keep = ~(((1 << width) - 1) << shift)
            codes = best[half * streams :]
            for part in range(2 if shift + width > 16 else 1):
                target = words[word + part * streams * LANES + lane :]
                for stream in range(streams):
                    kept = target[stream * LANES] & (keep >> 16 * part)
                    target[stream * LANES] = kept | ((codes[stream] << shift) >> 16 * part)


@parallel
def encode(coords: np.ndarray, at: Addresses, segment: int, start: int, fit: int, radius: float) -> None:
    """coords is [batch * heads, tokens, channels]."""
    stop = start + coords.shape[1]
    touched = (stop - 1) // PAGE - start // PAGE + 1
    for task in prange(len(coords) * touched):
        head, nth = divmod(np.int64(task), touched)
        page = start // PAGE + nth
        first, last = max(start, page * PAGE), min(stop, (page + 1) * PAGE)
        tokens = coords[head, first - start : last - start]
        _encode_page(tokens, arrays(at), head, page, segment, first % PAGE, fit, radius)


@serial
def _decode_page(pages: PageArrays, head: int, page: int, coords: np.ndarray, column: int) -> None:
    for segment in range(len(pages.segments)):
        source = reader(pages, head, page, segment)
        streams = source[2]
        scales = pages.scales[head, page, segment]
        for channel in range(2 * streams):
            half, stream = divmod(channel, streams)
            at = (pages.segments[segment, 3] + channel) * coords.shape[1] + column
            for group in range(GROUPS):
                levels = simd.in_order(levels_at(source, half * GROUPS + group, stream))
                simd.store(coords, at + group * LANES, simd.multiply(levels, simd.load_bfloat16(scales, group * LANES)))


@parallel
def decode(at: Addresses, first: int, coords: np.ndarray) -> None:
    """Fill coords [batch * heads, coded channels, tokens] from page `first` on."""
    count = coords.shape[2] // PAGE
    for task in prange(len(coords) * count):
        head, nth = divmod(np.int64(task), count)
        _decode_page(arrays(at), head, first + nth, coords[head], nth * PAGE)


@serial
def _add_scores(pages: PageArrays, page: int, folded: np.ndarray, scores: np.ndarray) -> None:
    for segment in range(len(pages.segments)):
        source = reader(pages, 0, page, segment)
        streams, query, scales = source[2], folded[pages.segments[segment, 3] :], pages.scales[0, page, segment]
        for group in range(GROUPS):
            lower = upper = simd.splat(0.0)
            for stream in range(streams):
                lower = simd.multiply_add(levels_at(source, group, stream), simd.splat(query[stream]), lower)
                upper = simd.multiply_add(
                    levels_at(source, GROUPS + group, stream), simd.splat(query[streams + stream]), upper
                )
            total, at = simd.in_order(simd.add(lower, upper)), group * LANES
            simd.store(scores, at, simd.multiply_add(total, simd.load_bfloat16(scales, at), simd.load(scores, at)))


@parallel
def score(at: Addresses, first: int, folded: np.ndarray, scores: np.ndarray) -> None:
    """Add to scores [queries, pages, PAGE] the products of the first head with folded [queries, coded channels]."""
    for nth in prange(scores.shape[1]):
        for query in range(len(folded)):
            _add_scores(arrays(at), first + np.int64(nth), folded[query], scores[query, nth])
