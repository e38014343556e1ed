"""Attention over packed pages. One warp takes ROWS queries of one KV head over up to SPLIT_PAGES pages.

Tokens and channels are the tensor cores' long axis and queries the short one, so a group of four query heads wastes
little. A single warp needs no barriers, and keeps every tile in registers. Dots are fp16, with queries and value
scales divided by their maximum and restored in fp32.
"""

import triton
import triton.language as tl

from .tiles import GROUPS, LANES, PAGE, levels_of, load_words, tile_at

ROWS = tl.constexpr(8)
SPLIT_PAGES = tl.constexpr(16)
LOG2_E = tl.constexpr(1.4426950408889634)
LOWEST = tl.constexpr(-1e30)  # a running maximum that is still finite when every score so far is -inf
_TINY = tl.constexpr(1e-30)
_HEADROOM = tl.constexpr(2.0**14)  # lifts weights to the top of fp16's range, so that small ones keep their bits


@triton.jit
def masked(scores: tl.tensor, mask_ptrs: tl.tensor, exists: tl.tensor) -> tl.tensor:
    mask = tl.load(mask_ptrs, mask=exists, other=0)
    if mask.dtype.is_floating():
        scores += mask.to(tl.float32) * LOG2_E
    else:
        scores = tl.where(mask != 0, scores, float("-inf"))
    return scores


@triton.jit
def _stretched(
    query_ptrs: tl.tensor,
    channel_stride: tl.tensor,
    keys: tl.tuple,
    head: tl.tensor,
    rank: tl.tensor,
    KEYS: tl.constexpr,
) -> tl.tensor:
    _, _, _, order_ptr, stretch_ptr, _, _ = keys
    order = tl.load(order_ptr + head * KEYS.dim + rank, rank < KEYS.dim, 0).to(tl.int32)
    stretch = tl.load(stretch_ptr + head * KEYS.dim + rank, rank < KEYS.dim, 0.0)
    return tl.load(query_ptrs[None, :] + order[:, None] * channel_stride).to(tl.float32) * stretch[:, None]


@triton.jit
def _add_folded(
    halves: tl.tuple,
    queries: tl.tensor,
    rotation_ptr: tl.tensor,
    rank: tl.tensor,
    KEYS: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    stream = tl.arange(0, TILE.size)[:, None]
    added: tl.tuple = ()
    for half in tl.static_range(2):
        rotation_ptrs = rotation_ptr + (TILE.channel + half * TILE.streams + stream) * KEYS.dim + rank[None, :]
        rotation = tl.load(rotation_ptrs, (stream < TILE.valid) & (rank < KEYS.dim)[None, :], 0.0)
        added += (tl.dot(rotation.to(tl.float16), queries, halves[half]),)
    return added


@triton.jit
def _fold(
    query_ptrs: tl.tensor, channel_stride: tl.tensor, keys: tl.tuple, head: tl.tensor, KEYS: tl.constexpr
) -> tl.tuple:
    """The queries in the keys' basis, two [size, ROWS] halves a tile, and the [ROWS] factor taken out of them."""
    _, _, _, _, _, _, rotation_ptr = keys
    whole = _stretched(query_ptrs, channel_stride, keys, head, tl.arange(0, KEYS.dim_block), KEYS)
    factor = tl.maximum(tl.max(tl.abs(whole), 0), _TINY)
    sums: tl.tuple = ()
    for index in tl.static_range(tl.constexpr(KEYS.count)):
        sums += (_zero_sums(tile_at(KEYS, index)),)
    for first in tl.range(0, KEYS.dim, 32, num_stages=1):  # unrolled, the whole rotation would spill from registers
        rank = first + tl.arange(0, 32)
        queries = (_stretched(query_ptrs, channel_stride, keys, head, rank, KEYS) / factor[None, :]).to(tl.float16)
        added: tl.tuple = ()
        for index in tl.static_range(tl.constexpr(KEYS.count)):
            added += (_add_folded(sums[index], queries, rotation_ptr, rank, KEYS, tile_at(KEYS, index)),)
        sums = added
    folded: tl.tuple = ()
    for index in tl.static_range(tl.constexpr(2 * KEYS.count)):
        folded += (sums[index // 2][index % 2].to(tl.float16),)
    return folded, factor


@triton.jit
def _mean_scores(
    query_ptrs: tl.tensor, channel_stride: tl.tensor, means_ptr: tl.tensor, pages: tl.tensor, KEYS: tl.constexpr
) -> tl.tensor:
    """[SPLIT_PAGES, ROWS]. Means can dwarf what is coded, so their products keep fp32's precision."""
    scores = tl.zeros((SPLIT_PAGES, ROWS), tl.float32)
    if KEYS.centred:
        page = tl.arange(0, SPLIT_PAGES)[:, None]
        for first in tl.range(0, KEYS.dim, 32, num_stages=1):
            channel = first + tl.arange(0, 32)
            exists = channel < KEYS.dim
            means = tl.load(means_ptr + page * KEYS.dim + channel[None, :], (page < pages) & exists[None, :], 0.0)
            queries = tl.load(query_ptrs[None, :] + channel[:, None] * channel_stride, exists[:, None], 0.0)
            scores = tl.dot(means.to(tl.float32), queries.to(tl.float32), scores, input_precision="tf32x3")
    return scores


@triton.jit
def _store_mean_sums(
    output_ptrs: tl.tensor,
    stored: tl.tensor,
    means_ptr: tl.tensor,
    masses: tl.tensor,
    pages: tl.tensor,
    VALUES: tl.constexpr,
) -> None:
    page = tl.arange(0, SPLIT_PAGES)[None, :]
    for first in tl.range(0, VALUES.dim, 32, num_stages=1):
        channel = first + tl.arange(0, 32)[:, None]
        means = tl.load(means_ptr + page * VALUES.dim + channel, (page < pages) & (channel < VALUES.dim), 0.0)
        sums = tl.dot(means.to(tl.float32), masses, input_precision="tf32x3")
        tl.store(output_ptrs + channel, sums, stored & (channel < VALUES.dim))


@triton.jit
def _repeated(tile: tl.tensor) -> tl.tuple:
    tiles: tl.tuple = ()
    for _ in tl.static_range(GROUPS):
        tiles += (tile,)
    return tiles


@triton.jit
def _by_group(page: tl.tensor) -> tl.tuple:
    """[PAGE] -> GROUPS columns [LANES, 1]. One wide load is prefetched; eight narrow ones would not be."""
    first, second = page.reshape(2, 2, 2, LANES).permute(3, 2, 1, 0).split()
    quarters = tl.split(first) + tl.split(second)
    groups: tl.tuple = ()
    for index in tl.static_range(4):
        even, odd = quarters[index].split()
        groups += (even[:, None], odd[:, None])
    return groups


@triton.jit
def _add_products(
    products: tl.tuple,
    page_ptr: tl.tensor,
    levels_ptr: tl.tensor,
    lower: tl.tensor,
    upper: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tuple:
    words = load_words(page_ptr, TILE, True)
    added: tl.tuple = ()
    for group in tl.static_range(GROUPS):
        product = tl.dot(levels_of(words, levels_ptr, TILE, group), lower, products[group])
        added += (tl.dot(levels_of(words, levels_ptr, TILE, GROUPS + group), upper, product),)
    return added


@triton.jit
def _page_scores(
    page_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    levels_ptr: tl.tensor,
    folded: tl.tuple,
    filled: tl.tensor,
    KEYS: tl.constexpr,
) -> tl.tuple:
    """GROUPS tiles [LANES, ROWS]; -inf for hidden slots and for those from `filled` on."""
    slot = tl.arange(0, PAGE)
    zeros = _repeated(tl.zeros((LANES, ROWS), tl.float32))
    products, scores = zeros, zeros
    for index in tl.static_range(tl.constexpr(KEYS.count)):
        lower, upper = folded[2 * index], folded[2 * index + 1]
        products = _add_products(products, page_ptr, levels_ptr, lower, upper, tile_at(KEYS, index))
        if tile_at(KEYS, index).ends_segment:
            scales = tl.load(scales_ptr + tile_at(KEYS, index).segment * PAGE + slot).to(tl.float32)
            if tile_at(KEYS, index).segment == 0:
                scores = _by_group(tl.where((scales < 0) | (slot >= filled), float("-inf"), 0.0))
            columns = _by_group(scales)
            scaled: tl.tuple = ()
            for group in tl.static_range(GROUPS):
                scaled += (products[group] * columns[group] + scores[group],)
            products, scores = zeros, scaled
    return scores


@triton.jit
def _add_values(
    sums: tl.tuple,
    top: tl.tensor,
    weights: tl.tuple,
    decay: tl.tensor,
    page_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    levels_ptr: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tuple:
    """A tile's two sums are in units of top / _HEADROOM, where top is the largest scale so far."""
    scales = tl.load(scales_ptr + TILE.segment * PAGE + tl.arange(0, PAGE)).to(tl.float32)
    new_top = tl.maximum(top, tl.max(scales))
    columns = _by_group(scales * (_HEADROOM / new_top))
    decay = (decay * (top / new_top))[None, :]
    lower, upper = sums[0] * decay, sums[1] * decay
    words = load_words(page_ptr, TILE, False)
    for group in tl.static_range(GROUPS):
        scaled = (weights[group] * columns[group]).to(tl.float16)
        lower = tl.dot(levels_of(words, levels_ptr, TILE, group), scaled, lower)
        upper = tl.dot(levels_of(words, levels_ptr, TILE, GROUPS + group), scaled, upper)
    return (lower, upper), new_top


@triton.jit
def _zero_sums(TILE: tl.constexpr) -> tl.tuple:
    zeros = tl.zeros((tl.constexpr(TILE.size), ROWS), tl.float32)
    return zeros, zeros


@triton.jit
def _store_sums(output_ptrs: tl.tensor, stored: tl.tensor, sums: tl.tuple, top: tl.tensor, TILE: tl.constexpr) -> None:
    stream = tl.arange(0, TILE.size)[:, None]
    for half in tl.static_range(2):
        channel = TILE.channel + half * TILE.streams + stream
        tl.store(output_ptrs + channel, sums[half] * (top / _HEADROOM), stored & (stream < TILE.valid))


@triton.jit(
    do_not_specialize=["mask_batch", "mask_head", "mask_step", "length", "capacity", "packed", "split_pages", "splits"]
)
def attend_pages(
    query_ptr: tl.tensor,
    query_strides: tl.tuple,
    mask_ptr: tl.tensor,
    mask_batch: tl.tensor,
    mask_head: tl.tensor,
    mask_step: tl.tensor,
    keys: tl.tuple,
    values: tl.tuple,
    partial_ptr: tl.tensor,
    scale: tl.tensor,
    length: tl.tensor,
    capacity: tl.tensor,
    packed: tl.tensor,
    split_pages: tl.tensor,
    splits: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    """partial is [batch * query heads * length, splits, (peak, total, coded sums, sums of means)]."""
    key_words_ptr, key_scales_ptr, key_means_ptr, _, _, key_levels_ptr, _ = keys
    value_words_ptr, value_scales_ptr, value_means_ptr, _, _, value_levels_ptr, _ = values
    head, split = (tl.program_id(0) // splits).to(tl.int64), tl.program_id(0) % splits
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    stored = (row < GROUP * length)[None, :]
    row = tl.minimum(row, GROUP * length - 1)
    batch, query_head, step = head // HEADS, head % HEADS * GROUP + row // length, (row % length).to(tl.int64)
    query_ptrs = query_ptr + batch * query_strides[0] + query_head * query_strides[1] + step * query_strides[2]
    start = split * split_pages * PAGE
    pages = tl.minimum(split_pages, tl.cdiv(packed - start, PAGE))
    first_page = head * capacity + split * split_pages

    folded, factor = _fold(query_ptrs, query_strides[3], keys, head, KEYS)
    factor = tl.maximum(factor * (scale * LOG2_E), _TINY)
    mean_scores = _mean_scores(query_ptrs, query_strides[3], key_means_ptr + first_page * KEYS.dim, pages, KEYS)
    mean_scores *= scale * LOG2_E
    peak = tl.full((ROWS,), LOWEST, tl.float32)
    masses = tl.zeros((SPLIT_PAGES, ROWS), tl.float32)
    sums: tl.tuple = ()
    tops: tl.tuple = ()
    for index in tl.static_range(tl.constexpr(VALUES.count)):
        sums += (_zero_sums(tile_at(VALUES, index)),)
        tops += (tl.full((), _TINY, tl.float32),)

    for nth in range(pages):
        page, position = first_page + nth, start + nth * PAGE
        this_page = tl.arange(0, SPLIT_PAGES)[:, None] == nth
        words_ptr, scales_ptr = key_words_ptr + page * KEYS.words, key_scales_ptr + page * (KEYS.segments * PAGE)
        unscaled = _page_scores(words_ptr, scales_ptr, key_levels_ptr, folded, packed - position, KEYS)
        scores: tl.tuple = ()
        highest = tl.full((LANES, ROWS), float("-inf"), tl.float32)
        for group in tl.static_range(GROUPS):
            score = unscaled[group] * factor[None, :]
            if mask_ptr is not None:
                token = position + group * LANES + tl.arange(0, LANES)[:, None]
                mask_rows = batch * mask_batch + query_head * mask_head + step * mask_step
                score = masked(score, mask_ptr + mask_rows[None, :] + token, token < packed)
            scores += (score,)
            highest = tl.maximum(highest, score)

        mean_score = tl.sum(tl.where(this_page, mean_scores, 0.0), 0)
        page_peak = tl.max(highest, 0)
        new_peak = tl.maximum(peak, page_peak + mean_score)
        decay, peak = tl.exp2(peak - new_peak), new_peak
        shift = tl.maximum(peak - mean_score, page_peak)  # rounding must not lift a weight above one
        weights: tl.tuple = ()
        mass = tl.zeros((LANES, ROWS), tl.float32)
        for group in tl.static_range(GROUPS):
            weights += (tl.exp2(scores[group] - shift[None, :]),)
            mass += weights[group]
        masses = tl.where(this_page, tl.sum(mass, 0)[None, :], masses * decay[None, :])

        words_ptr = value_words_ptr + page * VALUES.words
        scales_ptr = value_scales_ptr + page * (VALUES.segments * PAGE)
        new_sums: tl.tuple = ()
        new_tops: tl.tuple = ()
        for index in tl.static_range(tl.constexpr(VALUES.count)):
            tile_sums, top = _add_values(
                sums[index],
                tops[index],
                weights,
                decay,
                words_ptr,
                scales_ptr,
                value_levels_ptr,
                tile_at(VALUES, index),
            )
            new_sums += (tile_sums,)
            new_tops += (top,)
        sums, tops = new_sums, new_tops

    result = ((head * GROUP * length + row) * splits + split) * (2 + VALUES.coded + VALUES.dim)
    result_ptrs = partial_ptr + result[None, :]
    tl.store(result_ptrs, peak[None, :], stored)
    tl.store(result_ptrs + 1, tl.sum(masses, 0)[None, :], stored)
    for index in tl.static_range(tl.constexpr(VALUES.count)):
        _store_sums(result_ptrs + 2, stored, sums[index], tops[index], tile_at(VALUES, index))
    if VALUES.centred:
        means_ptr = value_means_ptr + first_page * VALUES.dim
        _store_mean_sums(result_ptrs + 2 + VALUES.coded, stored, means_ptr, masses, pages, VALUES)
