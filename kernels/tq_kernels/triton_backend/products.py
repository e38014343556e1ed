"""Products of a program's queries, or its weights, with one block's codes or with a few plain vectors.

Tokens and channels are the tensor cores' long axis and queries the short one, so a group of four query heads wastes
little. Dots with codes are fp16, with queries and value scales divided by their maximum and restored in fp32.
"""

import triton
import triton.language as tl

from .tiles import GROUPS, LANES, PAGE, levels_of, load_words, tile_at
from .views import as_bfloat16

QUERIES = tl.constexpr(8)
TINY = tl.constexpr(1e-30)
_HEADROOM = tl.constexpr(2.0**14)  # lifts weights to the top of fp16's range, so that small ones keep their bits


@triton.jit
def dot_queries(query_ptrs: tl.tensor, vector_ptrs: tl.tensor, exists: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """[vectors, QUERIES]. Means and exact tokens can dwarf what is coded, so their products keep fp32's precision."""
    scores = tl.zeros((vector_ptrs.shape[0], QUERIES), tl.float32)
    for first in tl.range(0, DIM, 16, num_stages=1):
        channel = first + tl.arange(0, 16)
        vectors = tl.load(vector_ptrs[:, None] + channel[None, :], exists[:, None] & (channel < DIM)[None, :], 0.0)
        queries = tl.load(query_ptrs[None, :] + channel[:, None], (channel < DIM)[:, None], 0.0)
        scores = tl.dot(vectors.to(tl.float32), queries.to(tl.float32), scores, input_precision="tf32x3")
    return scores


@triton.jit
def store_weighted(
    output_ptrs: tl.tensor,
    stored: tl.tensor,
    vector_ptrs: tl.tensor,
    exists: tl.tensor,
    weights: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    """Store each query's sum of the vectors under weights [vectors, QUERIES]."""
    for first in tl.range(0, DIM, 16, num_stages=1):
        channel = first + tl.arange(0, 16)[:, None]
        vectors = tl.load(vector_ptrs[None, :] + channel, exists[None, :] & (channel < DIM), 0.0)
        sums = tl.dot(vectors.to(tl.float32), weights, input_precision="tf32x3")
        tl.store(output_ptrs[None, :] + channel, sums, stored[None, :] & (channel < DIM))


@triton.jit
def _ranked(
    query_ptrs: tl.tensor, order_ptr: tl.tensor, stretch_ptr: tl.tensor, rank: tl.tensor, stop: tl.constexpr
) -> tl.tensor:
    order = tl.load(order_ptr + rank, rank < stop, 0).to(tl.int32)
    stretch = tl.load(stretch_ptr + rank, rank < stop, 0.0)
    return tl.load(query_ptrs[None, :] + order[:, None]).to(tl.float32) * stretch[:, None]


@triton.jit
def _fold_tile(
    query_ptrs: tl.tensor,
    order_ptr: tl.tensor,
    stretch_ptr: tl.tensor,
    rotation_ptr: tl.tensor,
    factor: tl.tensor,
    DIM: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    stream = tl.arange(0, TILE.size)[:, None]
    lower, upper = zero_sums(TILE)
    step: tl.constexpr = 32 if TILE.stop_rank - TILE.first_rank > 32 else 16  # with no loop, it would spill registers
    for first in tl.range(TILE.first_rank, TILE.stop_rank, step, num_stages=1):
        rank = first + tl.arange(0, step)
        queries = (_ranked(query_ptrs, order_ptr, stretch_ptr, rank, TILE.stop_rank) / factor[None, :]).to(tl.float16)
        rotation_ptrs = rotation_ptr + (TILE.coord + stream) * DIM + rank[None, :]
        exists = (stream < TILE.valid) & (rank < TILE.stop_rank)[None, :]
        lower = tl.dot(tl.load(rotation_ptrs, exists, 0.0).to(tl.float16), queries, lower)
        upper = tl.dot(tl.load(rotation_ptrs + TILE.streams * DIM, exists, 0.0).to(tl.float16), queries, upper)
    return lower.to(tl.float16), upper.to(tl.float16)


@triton.jit
def fold(
    query_ptrs: tl.tensor,
    order_ptr: tl.tensor,
    stretch_ptr: tl.tensor,
    rotation_ptr: tl.tensor,
    DIM_BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tuple:
    """The queries in the keys' basis, two [size, QUERIES] halves a tile, and the [QUERIES] factor taken out of them."""
    whole = _ranked(query_ptrs, order_ptr, stretch_ptr, tl.arange(0, DIM_BLOCK), KEYS.dim)
    factor = tl.maximum(tl.max(tl.abs(whole), 0), TINY)
    folded: tl.tuple = ()
    for index in tl.static_range(tl.constexpr(KEYS.count)):
        folded += _fold_tile(query_ptrs, order_ptr, stretch_ptr, rotation_ptr, factor, KEYS.dim, tile_at(KEYS, index))
    return folded, factor


@triton.jit
def _repeated(tile: tl.tensor) -> tl.tuple:
    tiles: tl.tuple = ()
    for _ in tl.static_range(GROUPS):
        tiles += (tile,)
    return tiles


@triton.jit
def by_group(page: tl.tensor) -> tl.tuple:
    """[PAGE] -> GROUPS columns [LANES, 1]. One wide load is prefetched; eight narrow ones would not be."""
    first, second = page.reshape(2, 2, 2, LANES).permute(3, 2, 1, 0).split()
    quarters = tl.split(first) + tl.split(second)
    groups: tl.tuple = ()
    for index in tl.static_range(4):
        even, odd = quarters[index].split()
        groups += (even[:, None], odd[:, None])
    return groups


@triton.jit
def load_scales(block_ptr: tl.tensor, segment: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tensor:
    return tl.load(as_bfloat16(block_ptr) + (LAYOUT.scales + segment * PAGE) + tl.arange(0, PAGE)).to(tl.float32)


@triton.jit
def _add_products(
    products: tl.tuple,
    block_ptr: tl.tensor,
    levels_ptr: tl.tensor,
    lower: tl.tensor,
    upper: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tuple:
    words = load_words(block_ptr, TILE, True)
    added: tl.tuple = ()
    for group in tl.static_range(GROUPS):
        product = tl.dot(levels_of(words, levels_ptr, TILE, group), lower, products[group])
        added += (tl.dot(levels_of(words, levels_ptr, TILE, GROUPS + group), upper, product),)
    return added


@triton.jit
def block_scores(block_ptr: tl.tensor, levels_ptr: tl.tensor, folded: tl.tuple, KEYS: tl.constexpr) -> tl.tuple:
    """GROUPS tiles [LANES, QUERIES] of the folded queries' products with the coords."""
    zeros = _repeated(tl.zeros((LANES, QUERIES), tl.float32))
    products, scores = zeros, zeros
    for index in tl.static_range(tl.constexpr(KEYS.count)):
        lower, upper = folded[2 * index], folded[2 * index + 1]
        products = _add_products(products, block_ptr, levels_ptr, lower, upper, tile_at(KEYS, index))
        if tile_at(KEYS, index).ends_segment:
            columns = by_group(load_scales(block_ptr, tile_at(KEYS, index).segment, KEYS))
            scaled: tl.tuple = ()
            for group in tl.static_range(GROUPS):
                scaled += (products[group] * columns[group] + scores[group],)
            products, scores = zeros, scaled
    return scores


@triton.jit
def zero_sums(TILE: tl.constexpr) -> tl.tuple:
    zeros = tl.zeros((tl.constexpr(TILE.size), QUERIES), tl.float32)
    return zeros, zeros


@triton.jit
def add_values(
    sums: tl.tuple,
    top: tl.tensor,
    weights: tl.tuple,
    decay: tl.tensor,
    block_ptr: tl.tensor,
    levels_ptr: tl.tensor,
    VALUES: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """A tile's two sums are in units of top / _HEADROOM, where top is the largest scale so far."""
    scales = load_scales(block_ptr, TILE.segment, VALUES)
    new_top = tl.maximum(top, tl.max(scales))
    columns = by_group(scales * (_HEADROOM / new_top))
    decay = (decay * (top / new_top))[None, :]
    lower, upper = sums[0] * decay, sums[1] * decay
    words = load_words(block_ptr, TILE, False)
    for group in tl.static_range(GROUPS):
        scaled = (weights[group] * columns[group]).to(tl.float16)
        lower = tl.dot(levels_of(words, levels_ptr, TILE, group), scaled, lower)
        upper = tl.dot(levels_of(words, levels_ptr, TILE, GROUPS + group), scaled, upper)
    return (lower, upper), new_top


@triton.jit
def store_sums(output_ptrs: tl.tensor, stored: tl.tensor, sums: tl.tuple, top: tl.tensor, TILE: tl.constexpr) -> None:
    stream = tl.arange(0, TILE.size)[:, None]
    for half in tl.static_range(2):
        coord = TILE.coord + half * TILE.streams + stream
        tl.store(output_ptrs[None, :] + coord, sums[half] * (top / _HEADROOM), stored[None, :] & (stream < TILE.valid))
