"""From a tile's words to fp16 levels."""

import triton
import triton.language as tl
from triton.language.target_info import is_hip

from .assembly import plain_assembly, trellis_assembly
from .tiles import GROUPS, LANES

_INTERPRETED = bool(triton.knobs.runtime.interpret)


@triton.constexpr_function
def _has_ptx() -> bool:
    return not (_INTERPRETED or is_hip())


@triton.jit
def _on_curve(numbers: tl.tensor, WIDTH: tl.constexpr, CURVE: tl.constexpr) -> tl.tensor:
    steps = (numbers.to(tl.float32) - ((1 << WIDTH) - 1) / 2) * (1 / (1 << CURVE))
    return (steps * tl.abs(steps) + steps).to(tl.float16)


@triton.jit
def load_words(strip_ptr: tl.tensor, TILE: tl.constexpr, TOKENS_FIRST: tl.constexpr) -> tl.tuple:
    """`width` word tiles, each [LANES, size] or [size, LANES]. A trellis adds its last again, 1 and 2 streams back."""
    if TOKENS_FIRST:
        stream, lane = tl.arange(0, TILE.size)[None, :], tl.arange(0, LANES)[:, None]
    else:
        stream, lane = tl.arange(0, TILE.size)[:, None], tl.arange(0, LANES)[None, :]
    words: tl.tuple = ()
    for index in tl.static_range(tl.constexpr(TILE.width)):
        word_ptrs = strip_ptr + (TILE.word + index * TILE.streams * LANES) + (stream * LANES + lane)
        if TILE.valid == TILE.size:
            words += (tl.load(word_ptrs),)
        else:
            words += (tl.load(word_ptrs, mask=stream < TILE.valid, other=0),)
    if TILE.trellis:
        for back in tl.static_range(1, 3):
            exists = (stream >= back - TILE.first) & (stream < TILE.valid)
            words += (tl.load(word_ptrs - back * LANES, mask=exists, other=TILE.word_before),)
    return words


@triton.jit
def _plain_levels(words: tl.tuple, levels_ptr: tl.tensor, TILE: tl.constexpr, CODE: tl.constexpr) -> tl.tensor:
    low, high = words[CODE * TILE.width // 16], words[(CODE * TILE.width + TILE.width - 1) // 16]
    if TILE.curve > 0 and _has_ptx():
        text: tl.constexpr = plain_assembly(TILE.width, TILE.curve, CODE)
        levels = tl.inline_asm_elementwise(text, "=r,r,r", [low, high], tl.float16, is_pure=True, pack=2)
    else:
        stream = (low.to(tl.int32) & 0xFFFF) | (high.to(tl.int32) << 16)
        codes = (stream >> (CODE * TILE.width % 16)) & ((1 << TILE.width) - 1)
        if TILE.curve > 0:
            levels = _on_curve(codes, TILE.width, TILE.curve)
        else:
            levels = tl.load(levels_ptr + TILE.level + codes).to(tl.float16)
    return levels


@triton.jit
def _trellis_levels(words: tl.tuple, TILE: tl.constexpr, CODE: tl.constexpr) -> tl.tensor:
    path, before, before_that = words[TILE.width - 1], words[TILE.width], words[TILE.width + 1]
    if _has_ptx():
        text: tl.constexpr = trellis_assembly(TILE.width, TILE.curve, CODE)
        inputs = [path, before, before_that, words[0], words[1], words[2]]  # planes that it lacks go unread
        levels = tl.inline_asm_elementwise(text, "=r,r,r,r,r,r,r", inputs, tl.float16, is_pure=True, pack=2)
    else:
        one_back = (path << GROUPS) | ((before >> GROUPS) & 0xFF)
        three_back = (before << GROUPS) | ((before_that >> GROUPS) & 0xFF)
        numbers = 2 * (((path ^ one_back ^ three_back) >> CODE) & 1) + ((before >> CODE) & 1)
        for plane in tl.static_range(tl.constexpr(TILE.width - 1)):
            numbers += ((words[plane] >> CODE) & 1) << (plane + 2)
        levels = _on_curve(numbers, TILE.width + 1, TILE.curve)
    return levels


@triton.jit
def levels_of(words: tl.tuple, levels_ptr: tl.tensor, TILE: tl.constexpr, CODE: tl.constexpr) -> tl.tensor:
    """Every step is elementwise, so Triton loads the words straight into the operand's registers."""
    return _trellis_levels(words, TILE, CODE) if TILE.trellis else _plain_levels(words, levels_ptr, TILE, CODE)
