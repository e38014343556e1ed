"""How segments are cut into tiles for the tensor cores."""

from dataclasses import dataclass

import triton
import triton.language as tl

from .. import format as packed_format
from ..format import Codec
from ..once import once
from ..plan import Plan

PAGE = tl.constexpr(packed_format.PAGE)
LANES = tl.constexpr(packed_format.LANES)
GROUPS = tl.constexpr(packed_format.GROUPS)
KEYS, VALUES = tl.constexpr(packed_format.KEYS), tl.constexpr(packed_format.VALUES)
ALIGNMENT = tl.constexpr(packed_format.STRIP_ALIGNMENT)


@dataclass(frozen=True)
class Tile:
    """`size` streams of one segment, a power of two, of which the first `valid` exist."""

    segment: int
    width: int
    curve: int
    trellis: bool
    word_before: int  # a trellis's first stream
    first: int  # of its streams
    streams: int  # of the whole segment: the distance between the two halves, in channels
    size: int
    valid: int
    word: int
    coord: int
    level: int
    ends_segment: bool


@dataclass(frozen=True)
class Tiling:
    """A codec at compile time."""

    number: int  # in the plan
    tiles: tuple[Tile, ...]
    count: int
    # Offsets in a strip, in words.
    scales: int
    mean: int
    has_bases: bool


@dataclass(frozen=True, eq=False)
class Tiers:
    """A model's tiers at compile time. Every launch hashes it, so it goes by identity."""

    tilings: tuple[tuple[Tiling, Tiling], ...]  # of each tier's keys and values
    count: int
    are_curved: bool


_interned = once(Tiers)


@once
def tiers_of(plan: Plan) -> Tiers:
    tilings = tuple(tuple(_tiling(plan.codecs[number], number) for number in tier) for tier in plan.model_tiers)
    return _interned(tilings, len(tilings), plan.codecs[0].segments[0].curve > 0)


def _tiling(codec: Codec, number: int) -> Tiling:
    tiles = []
    for index, segment in enumerate(codec.segments):
        streams, first = segment.channels // 2, 0
        while first < streams:
            size = next((size for size in (64, 32) if size <= streams - first), 16)
            tile = Tile(
                segment=index,
                width=segment.width,
                curve=segment.curve,
                trellis=bool(segment.trellis),
                word_before=segment.trellis.word_before,
                first=first,
                streams=streams,
                size=size,
                valid=min(size, streams - first),
                word=codec.first_word(index) + first * packed_format.LANES,
                coord=codec.first_coord(index) + first,
                level=index * codec.level_count,
                ends_segment=first + size >= streams,
            )
            tiles.append(tile)
            first += size
    return Tiling(
        number=number,
        tiles=tuple(tiles),
        count=len(tiles),
        scales=codec.code_words,
        mean=codec.mean_start,
        has_bases=codec.bases > 0,
    )


@triton.constexpr_function
def tiling_at(tiers: Tiers, tier: int, side: int) -> Tiling:
    return tiers.tilings[tier][side]


@triton.constexpr_function
def tile_at(tiling: Tiling, index: int) -> Tile:
    return tiling.tiles[index]
