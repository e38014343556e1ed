"""Integer matrix products for a tile of queries, which are the lanes. Each 32 bits hold neighbouring factors."""

from typing import Any

from ..format import PAGE
from .loops import Loop
from .private import cgutils
from .simd import FLOAT, INT16, INT32, INT64, vector

TILE = 32  # queries
MOST_ROWS = 8  # that a product takes at a time. It may read and write so many, less one, past its last


def _products(loop: Loop, *, rows: Any, inner: Any, row_stride: int, inner_stride: int) -> None:
    """result [rows, TILE] = codes [rows, inner] @ given [inner, TILE], as floats. Of bytes, `given` is unsigned."""
    builder, instructions, operands = loop.builder, loop.instructions, loop.operands
    lanes = instructions.words // 2
    together = max(1, min(MOST_ROWS, instructions.accumulators * lanes // TILE))
    words, page = vector(INT16, instructions.words), builder.bitcast(operands.codes, INT32.as_pointer())
    places = [(row, lane) for row in range(together) for lane in range(0, TILE, lanes)]
    with cgutils.for_range_slice(builder, INT64(0), rows, INT64(together)) as (first_row, _):
        sums = {place: cgutils.alloca_once_value(builder, instructions.no_sums()) for place in places}
        with cgutils.for_range(builder, inner) as step:
            given = loop.at(operands.given, loop.times(step.index, TILE))
            of_page = loop.at(loop.at(page, loop.times(first_row, row_stride)), loop.times(step.index, inner_stride))
            for (row, lane), total in sums.items():
                factor = builder.bitcast(loop.splat(loop.load(of_page, row * row_stride, INT32), lanes), words)
                pair = (loop.load(given, lane, words), factor)
                builder.store(instructions.add_products(loop, builder.load(total), [pair]), total)
        result = loop.at(operands.result, loop.times(first_row, TILE))
        for (row, lane), total in sums.items():
            whole = instructions.pair_sums(loop, builder.load(total))
            loop.store(result, row * TILE + lane, builder.sitofp(whole, vector(FLOAT, lanes)))


def tile_scores(loop: Loop) -> None:
    """result [PAGE, TILE] from a page's keys [streams, PAGE] and the queries [streams, TILE]."""
    _products(loop, rows=INT64(PAGE), inner=loop.operands.streams, row_stride=1, inner_stride=PAGE)


def tile_sums(loop: Loop) -> None:
    """result [streams, TILE] from a page's values [streams, tokens] and the weights [tokens, TILE]."""
    inner = PAGE // 2 // loop.instructions.per_word
    _products(loop, rows=loop.operands.streams, inner=INT64(inner), row_stride=inner, inner_stride=1)
