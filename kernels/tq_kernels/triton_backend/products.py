"""Products of a program's queries, or its weights, with one strip's codes or with a few plain vectors.

Tokens and channels are the tensor cores' long axis and queries the short one, so a group of four query heads wastes
little. Dots with codes are fp16, with queries and value scales divided by their maximum and restored in fp32.
"""

import triton
import triton.language as tl
from triton.language.target_info import is_hip

from .levels import levels_of, load_words
from .scales import as_bytes, from_bfloat16_bits, widened
from .tiles import GROUPS, LANES, PAGE, tile_at
from .views import as_bfloat16, is_half

QUERIES = tl.constexpr(8)
TINY = tl.constexpr(1e-30)
_PLAIN_AT_ONCE = tl.constexpr(1024)  # values: each pass waits for memory once, and more would spill registers
_HEADROOM = tl.constexpr(2.0**14)  # lifts weights to the top of fp16's range, so that small ones keep their bits


@triton.constexpr_function
def _precision(suits_tf32: bool) -> str:
    return "ieee" if is_hip() else "tf32" if suits_tf32 else "tf32x3"


@triton.jit
def dot_queries(query_ptrs: tl.tensor, vector_ptrs: tl.tensor, exists: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """Products with the queries, [vectors, QUERIES].

    Means and exact tokens can dwarf what is coded, so their products keep fp32's precision.
    """
    scores = tl.zeros((vector_ptrs.shape[0], QUERIES), tl.float32)
    step: tl.constexpr = _PLAIN_AT_ONCE // vector_ptrs.shape[0]
    for first in tl.range(0, DIM, step, num_stages=1):
        channel = first + tl.arange(0, step)
        vectors = tl.load(vector_ptrs[:, None] + channel[None, :], exists[:, None] & (channel < DIM)[None, :], 0.0)
        queries = tl.load(query_ptrs[None, :] + channel[:, None], (channel < DIM)[:, None], 0.0)
        is_exact: tl.constexpr = is_half(vector_ptrs.dtype) and is_half(query_ptrs.dtype)
        precision: tl.constexpr = _precision(is_exact)  # tf32 holds any 16-bit float
        scores = tl.dot(vectors.to(tl.float32), queries.to(tl.float32), scores, input_precision=precision)
    return scores


@triton.jit
def store_weighted(
    output_ptrs: tl.tensor,
    stored: tl.tensor,
    vector_ptrs: tl.tensor,
    exists: tl.tensor,
    weights: tl.tensor,
    DIM: tl.constexpr,
    FOR_HALVES: tl.constexpr,
) -> None:
    """Store each query's sum of the vectors under weights [vectors, QUERIES].

    FOR_HALVES: the vectors and the final output have 16 bits, so weights rounded to tf32 are exact enough.
    """
    precision: tl.constexpr = _precision(FOR_HALVES)
    if FOR_HALVES:  # tensor cores would truncate
        weights = ((weights.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    for first in tl.range(0, DIM, 16, num_stages=1):  # wider steps spill registers in Triton 3.6 and 3.9
        channel = first + tl.arange(0, 16)[:, None]
        vectors = tl.load(vector_ptrs[None, :] + channel, exists[None, :] & (channel < DIM), 0.0)
        sums = tl.dot(vectors.to(tl.float32), weights, input_precision=precision)
        tl.store(output_ptrs[None, :] + channel, sums, stored[None, :] & (channel < DIM))


@triton.jit
def load_folded(folded_ptrs: tl.tensor, KEYS: tl.constexpr) -> tl.tuple:
    """Folded queries as two fp16 halves [size, QUERIES] a tile, and the [QUERIES] factor taken out of them."""
    halves: tl.tuple = ()
    factor = tl.full((QUERIES,), TINY, tl.float32)
    for index in tl.static_range(tl.constexpr(KEYS.count)):
        halves += _load_halves(folded_ptrs, tile_at(KEYS, index))
        factor = tl.maximum(factor, tl.max(tl.maximum(tl.abs(halves[2 * index]), tl.abs(halves[2 * index + 1])), 0))
    folded: tl.tuple = ()
    for index in tl.static_range(tl.constexpr(2 * KEYS.count)):
        folded += ((halves[index] * (1 / factor)[None, :]).to(tl.float16),)
    return folded, factor


@triton.jit
def _load_halves(folded_ptrs: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    stream = tl.arange(0, TILE.size)[:, None]
    lower_ptrs = folded_ptrs[None, :] + (TILE.coord + stream)
    return tl.load(lower_ptrs, stream < TILE.valid, 0.0), tl.load(lower_ptrs + TILE.streams, stream < TILE.valid, 0.0)


@triton.jit
def _repeated(tile: tl.tensor) -> tl.tuple:
    tiles: tl.tuple = ()
    for _ in tl.static_range(GROUPS):
        tiles += (tile,)
    return tiles


@triton.jit
def by_group(page: tl.tensor) -> tl.tuple:
    """Split [PAGE] into GROUPS columns [LANES, 1]. One wide load is prefetched; eight narrow ones would not be."""
    first, second = page.reshape(2, 2, 2, LANES).permute(3, 2, 1, 0).split()
    quarters = tl.split(first) + tl.split(second)
    groups: tl.tuple = ()
    for index in tl.static_range(4):
        even, odd = quarters[index].split()
        groups += (even[:, None], odd[:, None])
    return groups


@triton.jit
def load_scales(strip_ptr: tl.tensor, segment: tl.constexpr, TILING: tl.constexpr) -> tl.tensor:
    slots = segment * PAGE + tl.arange(0, PAGE)
    if TILING.has_bases:
        scale_bytes = tl.load(as_bytes(strip_ptr + TILING.scales) + slots)
        scales = from_bfloat16_bits(widened(scale_bytes, tl.load(strip_ptr + TILING.mean + segment)))
    else:
        scales = tl.load(as_bfloat16(strip_ptr) + TILING.scales + slots).to(tl.float32)
    return scales


@triton.jit
def _add_products(
    products: tl.tuple,
    strip_ptr: tl.tensor,
    levels_ptr: tl.tensor,
    lower: tl.tensor,
    upper: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tuple:
    words = load_words(strip_ptr, TILE, True)
    added: tl.tuple = ()
    for group in tl.static_range(GROUPS):
        product = tl.dot(levels_of(words, levels_ptr, TILE, group), lower, products[group])
        added += (tl.dot(levels_of(words, levels_ptr, TILE, GROUPS + group), upper, product),)
    return added


@triton.jit
def strip_scores(strip_ptr: tl.tensor, levels_ptr: tl.tensor, folded: tl.tuple, KEYS: tl.constexpr) -> tl.tuple:
    """GROUPS tiles [LANES, QUERIES] of the folded queries' products with the coords."""
    zeros = _repeated(tl.zeros((LANES, QUERIES), tl.float32))
    products, scores = zeros, zeros
    for index in tl.static_range(tl.constexpr(KEYS.count)):
        lower, upper = folded[2 * index], folded[2 * index + 1]
        products = _add_products(products, strip_ptr, levels_ptr, lower, upper, tile_at(KEYS, index))
        if tile_at(KEYS, index).ends_segment:
            columns = by_group(load_scales(strip_ptr, tile_at(KEYS, index).segment, KEYS))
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
    strip_ptr: tl.tensor,
    levels_ptr: tl.tensor,
    VALUES: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """A tile's two sums are in units of top / _HEADROOM, where top is the largest scale so far."""
    scales = load_scales(strip_ptr, TILE.segment, VALUES)
    new_top = tl.maximum(top, tl.max(scales))
    columns = by_group(scales * (_HEADROOM / new_top))
    decay = (decay * (top / new_top))[None, :]
    lower, upper = sums[0] * decay, sums[1] * decay
    words = load_words(strip_ptr, TILE, False)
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
