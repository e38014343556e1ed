"""A page as tensor-core operands: how segments are cut into tiles, and how a tile's words become fp16 levels."""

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
ALIGNMENT = tl.constexpr(packed_format.BLOCK_ALIGNMENT)
INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))


@dataclass(frozen=True)
class Tile:
    """`size` streams of one segment, a power of two, of which the first `valid` exist."""

    segment: int
    width: int
    curve: int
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
    # Offsets in a block, in words.
    scales: int
    mean: int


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
        mean=codec.code_words + codec.scale_words,
    )


@triton.constexpr_function
def tiling_at(tiers: Tiers, tier: int, side: int) -> Tiling:
    return tiers.tilings[tier][side]


@triton.constexpr_function
def tile_at(tiling: Tiling, index: int) -> Tile:
    return tiling.tiles[index]


@triton.constexpr_function
def curve_assembly(width: int, curve: int, code: int) -> str:
    """PTX that makes two fp16 levels ($0) from two streams' words ($1, and $2 where the code runs on).

    The code is placed in the mantissa of a constant whose exponent makes one code step 2^-curve. Subtracting the
    middle code leaves u exactly, and one multiply-add bends it. Codes go to bit 1 or above so that the middle,
    a half step, has a bit too; within that, they stay put or share one shift, which ptxas then does only once.
    """
    shift = code * width % 16
    low_bits = min(width, 16 - shift)
    place = next((at for at in (shift, shift - 7) if 1 <= at <= 10 - width), 1)
    exponent = (25 - curve - place) << 10

    def both(half: int) -> str:
        return hex(half * 0x10001)

    def insert(register: str, right: int, bits: int, at: int, into: str) -> str:
        moved = f"shr.b32 t, {register}, {right};" if right >= 0 else f"shl.b32 t, {register}, {-right};"
        return f"{moved} lop3.b32 u, t, {both(((1 << bits) - 1) << at)}, {into}, 0xea;"

    steps = [insert("$1", shift - place, low_bits, place, both(exponent))]
    if low_bits < width:
        steps.append(insert("$2", -place - low_bits, width - low_bits, place + low_bits, "u"))
    steps.append(f"mov.b32 t, {both(exponent | ((1 << width) - 1) << place - 1)}; sub.f16x2 u, u, t;")
    return "{ .reg .b32 t, u; " + " ".join(steps) + " abs.f16x2 t, u; fma.rn.f16x2 $0, u, t, u; }"


@triton.jit
def load_words(block_ptr: tl.tensor, TILE: tl.constexpr, TOKENS_FIRST: tl.constexpr) -> tl.tuple:
    """`width` word tiles, each [LANES, size] or [size, LANES]."""
    if TOKENS_FIRST:
        stream, lane = tl.arange(0, TILE.size)[None, :], tl.arange(0, LANES)[:, None]
    else:
        stream, lane = tl.arange(0, TILE.size)[:, None], tl.arange(0, LANES)[None, :]
    words: tl.tuple = ()
    for index in tl.static_range(tl.constexpr(TILE.width)):
        word_ptrs = block_ptr + (TILE.word + index * TILE.streams * LANES) + (stream * LANES + lane)
        if TILE.valid == TILE.size:
            words += (tl.load(word_ptrs),)
        else:
            words += (tl.load(word_ptrs, mask=stream < TILE.valid, other=0),)
    return words


@triton.jit
def levels_of(words: tl.tuple, levels_ptr: tl.tensor, TILE: tl.constexpr, CODE: tl.constexpr) -> tl.tensor:
    """Every step is elementwise, so Triton loads the words straight into the operand's registers."""
    low, high = words[CODE * TILE.width // 16], words[(CODE * TILE.width + TILE.width - 1) // 16]
    if TILE.curve > 0 and not INTERPRETED:
        assembly: tl.constexpr = curve_assembly(TILE.width, TILE.curve, CODE)
        levels = tl.inline_asm_elementwise(assembly, "=r,r,r", [low, high], tl.float16, is_pure=True, pack=2)
    else:
        stream = (low.to(tl.int32) & 0xFFFF) | (high.to(tl.int32) << 16)
        codes = (stream >> (CODE * TILE.width % 16)) & ((1 << TILE.width) - 1)
        levels = tl.load(levels_ptr + TILE.level + codes).to(tl.float16)
    return levels
