"""A tile of a chunk's queries, and its running softmax. Queries are the lanes, so no step reduces across lanes."""

from typing import Any, NamedTuple

from numba import float32, types

from .lanes import LanesType, exp2, larger, loader, magnitude, store, where
from .memory import Floats, Longs, as_ints, as_longs, offset, operation
from .numbers import TINY
from .runtime import helper, inlined
from .simd import FLOAT, INT8, INT32, Emitter, vector
from .softmax import LOG2_E, UNSEEN, AttendCall
from .tile_loops import TILE
from .views import ABSENT, BOOL, floats_at

_FLOATS, _INTS = LanesType(types.float32, TILE), LanesType(types.int32, TILE)
load_tile = loader(TILE)
tile_of = operation(_FLOATS, types.float32)(lambda builder, value: Emitter(builder).splat(value, TILE))
_bits = operation(_INTS, _FLOATS)(lambda builder, lanes: builder.bitcast(lanes, vector(INT32, TILE)))
signed_byte = operation(_FLOATS, _INTS)(
    lambda builder, lanes: builder.sitofp(builder.trunc(lanes, vector(INT8, TILE)), vector(FLOAT, TILE))
)
_any = operation(types.boolean, LanesType(types.boolean, TILE))(
    lambda builder, lanes: builder.icmp_unsigned("!=", builder.bitcast(lanes, INT32), INT32(0))
)
_ROUNDER = float32(1.5 * 2**23)  # adding it rounds to a whole number, and leaves that in the low bits
# Means are applied for so many pages at once. Between those times, the queries and sums need not be in the CPU's cache.
GROUP_PAGES = 16
SMALL_FIELDS = 8 + 2 * GROUP_PAGES  # floats a query, in the fields of a Tile that have no channels


class Tile(NamedTuple):
    """Scores are in base 2, and sums are relative to 2^peak. Each field's last axis is TILE."""

    stops: Longs  # the first position that each may not see
    masks: Longs  # the byte in the mask for position 0
    peaks: Floats
    totals: Floats
    units: Floats  # of the folded queries, once those are rounded
    mean_scores: Floats  # [GROUP_PAGES]: the scores of each page's mean key
    # The next three adjoin, since a page that raises a peak rescales them together.
    decays: Floats  # what the sums are still to be multiplied by
    masses: Floats  # [GROUP_PAGES]: the weight of each page's mean value, which the sums still lack
    coded: Floats  # [coords]: the part of the sums that is still to be unfolded
    folded: Floats  # [coords]
    queries: Floats  # [key dim]
    sums: Floats  # [value dim]


def tile_floats(key_dim: int, value_dim: int, coords: int) -> int:
    return (SMALL_FIELDS + key_dim + value_dim + 2 * coords) * TILE


_tile_floats = inlined(tile_floats)


@inlined
def tile_at(tiles: Floats, number: int, key_dim: int, value_dim: int, coords: int) -> Tile:
    start = offset(tiles, number * _tile_floats(key_dim, value_dim, coords))
    coded = offset(start, SMALL_FIELDS * TILE)
    queries = offset(coded, 2 * coords * TILE)
    return Tile(
        stops=as_longs(start),
        masks=as_longs(offset(start, 2 * TILE)),
        peaks=offset(start, 4 * TILE),
        totals=offset(start, 5 * TILE),
        units=offset(start, 6 * TILE),
        mean_scores=offset(start, 7 * TILE),
        decays=offset(start, (7 + GROUP_PAGES) * TILE),
        masses=offset(start, (8 + GROUP_PAGES) * TILE),
        coded=coded,
        folded=offset(coded, coords * TILE),
        queries=queries,
        sums=offset(queries, key_dim * TILE),
    )


@helper
def restrict(
    call: AttendCall, tile: Tile, scores: Floats, start: int, position: int, count: int, spare: Floats
) -> None:
    """Cap and mask scores [count, TILE] of the positions from `position` on. None before `start` is visible."""
    if call.softcap > 0:
        cap = call.softcap * LOG2_E
        for place in range(0, count * TILE, TILE):
            score = load_tile(scores, place)
            decayed = exp2(magnitude(score) * (float32(-2.0) / call.softcap))
            size = (1 - decayed) / (1 + decayed) * cap
            store(scores, place, where(score == UNSEEN, score, where(score < 0, 0 - size, size)))
    first = min(count, max(0, start - position))
    for lane in range(TILE):
        stop = max(first, min(count, tile.stops[lane] - position))
        for index in range(first):
            scores[index * TILE + lane] = UNSEEN
        for index in range(stop, count):
            scores[index * TILE + lane] = UNSEEN
        if call.mask.kind != ABSENT:
            _mask(call, tile.masks[lane], offset(scores, first * TILE + lane), position + first, stop - first, spare)


@inlined
def _mask(call: AttendCall, row: int, scores: Floats, position: int, count: int, spare: Floats) -> None:
    """Apply one query's mask. It seldom hides anything, and finding that out is quicker than applying it."""
    mask, hides = offset(call.mask.data, row + position * call.mask_itemsize), False
    if call.mask.kind == BOOL:
        for index in range(count):
            hides |= mask[index] == 0
        if hides:
            for index in range(count):
                scores[index * TILE] = scores[index * TILE] if mask[index] else UNSEEN
        return
    added = floats_at(mask, call.mask.kind, count, spare)
    for index in range(count):
        hides |= added[index] != 0
    if hides:
        for index in range(count):
            scores[index * TILE] += LOG2_E * added[index]


@inlined
def sees_all(call: AttendCall, tile: Tile, start: int, position: int, count: int) -> bool:
    """Whether `restrict` would leave these positions' scores as they are."""
    is_plain = call.softcap == 0 and call.mask.kind == ABSENT and start <= position
    for lane in range(TILE):
        is_plain &= position + count <= tile.stops[lane]
    return is_plain


@inlined
def highest(scores: Floats, count: int) -> Any:
    peak = tile_of(UNSEEN)
    for place in range(0, count * TILE, TILE):
        peak = larger(load_tile(scores, place), peak)
    return peak


@inlined
def weigh(tile: Tile, scores: Floats, count: int, top: Any, units: Floats, sums: Floats, rows: int) -> Any:
    """Turn scores [count, TILE], of which `top` has the highest, into weights times each token's unit.

    If a peak rises, sums [rows, TILE] are rescaled. Returns the sum of the weights, and the largest of their products.
    """
    before = load_tile(tile.peaks, 0)
    peak, mass, largest = larger(top, before), tile_of(0.0), tile_of(TINY)
    for slot in range(count):
        weight = exp2(load_tile(scores, slot * TILE) - peak)
        mass += weight
        store(scores, slot * TILE, weight * units[slot])
        largest = larger(weight * units[slot], largest)
    decay = exp2(before - peak)
    store(tile.totals, 0, load_tile(tile.totals, 0) * decay + mass)
    store(tile.peaks, 0, peak)
    if _any(decay < 1):
        for place in range(0, rows * TILE, TILE):
            store(sums, place, load_tile(sums, place) * decay)
    return mass, largest


@inlined
def rounded(numbers: Any, gain: Any, middle: float) -> Any:
    """Integers whose low 16 bits are those of numbers · gain + middle, to the nearest."""
    return _bits(numbers * gain + (_ROUNDER + middle))


@inlined
def pack_rows(source: Floats, target: Floats, stride: int, rows: int, gain: Any, middle: float, per_word: int) -> None:
    """Round TILE columns of so many rows, and put each two or four rows' numbers into one row. It can work in place."""
    if per_word == 1:
        for row in range(0, rows, 2):
            low = rounded(load_tile(source, row * stride), gain, middle)
            high = rounded(load_tile(source, (row + 1) * stride), gain, middle)
            store(as_ints(target), row // 2 * stride, low & 0xFFFF | high << 16)
        return
    for row in range(0, rows, 4):
        first = rounded(load_tile(source, row * stride), gain, middle) & 0xFF
        second = rounded(load_tile(source, (row + 1) * stride), gain, middle) & 0xFF
        third = rounded(load_tile(source, (row + 2) * stride), gain, middle) & 0xFF
        fourth = rounded(load_tile(source, (row + 3) * stride), gain, middle)
        store(as_ints(target), row // 4 * stride, first | second << 8 | third << 16 | fourth << 24)


@inlined
def unit_for(columns: Floats, stride: int, rows: int, largest: float) -> Any:
    """For each of TILE columns, the step at which its largest size is `largest`. It is NaN where a number is."""
    peak, total = tile_of(TINY), tile_of(0.0)
    for row in range(rows):
        numbers = load_tile(columns, row * stride)
        peak = larger(magnitude(numbers), peak)
        total += numbers * 0
    return peak / largest + total
