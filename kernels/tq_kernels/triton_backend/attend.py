"""Attention over one split of a row: up to SPLIT_PAGES pages, or EXACT_SLOTS of its sinks and tail.

A program is one warp with QUERIES queries of one KV head, so it needs no barriers and keeps every tile in registers.
It stores a partial result for each query, which `finish` merges. Scores are in base 2.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .products import (
    QUERIES,
    TINY,
    add_values,
    by_group,
    dot_queries,
    load_folded,
    load_scales,
    store_sums,
    store_weighted,
    strip_scores,
    zero_sums,
)
from .tiles import ALIGNMENT, GROUPS, KEYS, LANES, PAGE, VALUES, tile_at, tiling_at
from .views import (
    COUNTS,
    LENGTH,
    OVERFLOWED,
    PACKED,
    PEAK,
    PLAIN_SUMS,
    TICKET,
    TOTAL,
    aligned,
    as_bfloat16,
    exact_at,
    field,
    first_entry,
    first_result,
    is_half,
    span_at,
)

SPLIT_PAGES = tl.constexpr(16)
EXACT_SLOTS = tl.constexpr(32)
LOG2_E = tl.constexpr(1.4426950408889634)
LOWEST = tl.constexpr(-1e30)  # a running maximum that is still finite when every score so far is -inf


class Queries(NamedTuple):
    """A program's queries. Those of a KV head are numbered through its group of query heads, then through the tokens.

    All fields are scalars: vectors that lived through the loop over pages would spill registers.
    """

    origin: Any  # points to query 0
    head_stride: Any
    token_stride: Any
    tokens: Any
    first: Any
    count: Any
    folded: Any  # points to the program's first query, folded
    results: Any  # and to that query's partial result
    result_stride: Any
    scale: Any
    softcap: Any


class Visible(NamedTuple):
    """The positions start to stop - 1, as far as the mask allows."""

    start: Any
    stop: Any
    mask: Any  # points to position 0 for query 0
    has_mask: Any
    head_stride: Any
    token_stride: Any


@triton.jit
def _number(queries: tl.tuple, lanes: tl.tensor) -> tl.tensor:
    return queries.first + tl.minimum(lanes, queries.count - 1)  # lanes past the last query repeat it


@triton.jit
def _offsets(queries: tl.tuple, lanes: tl.tensor, strides: tl.tuple) -> tl.tensor:
    member, token = _number(queries, lanes) // queries.tokens, _number(queries, lanes) % queries.tokens
    return member.to(tl.int64) * strides.head_stride + token.to(tl.int64) * strides.token_stride


@triton.jit
def _query_pointers(queries: tl.tuple) -> tl.tensor:
    return queries.origin + _offsets(queries, tl.arange(0, QUERIES), queries)


@triton.jit
def _store_totals(queries: tl.tuple, stored: tl.tensor, peak: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Store the peaks and totals, and return the pointers to the partial results."""
    result_ptrs = queries.results + tl.arange(0, QUERIES) * queries.result_stride
    tl.store(result_ptrs + PEAK, peak, stored)
    tl.store(result_ptrs + TOTAL, total, stored)
    tl.store(result_ptrs + TICKET, 0.0, stored)
    return result_ptrs


@triton.jit
def _load_mask(mask_ptrs: tl.tensor, has_mask: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(mask_ptrs, inside & (has_mask != 0), 1)


@triton.jit
def _bias(mask: tl.tensor, inside: tl.tensor) -> tl.tensor:
    if mask.dtype.is_floating():
        bias = tl.where(inside, mask.to(tl.float32) * LOG2_E, float("-inf"))
    else:
        bias = tl.where(inside & (mask != 0), 0.0, float("-inf"))
    return bias


@triton.jit
def _capped(scores: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    """softcap · tanh(scores / softcap), both in base 2."""
    decayed = tl.exp2(tl.abs(scores) * (-2 / softcap))
    return tl.where(scores < 0, -LOG2_E, LOG2_E) * softcap * (1 - decayed) / (1 + decayed)


@triton.jit
def _attend_exact(
    queries: tl.tuple,
    visible: tl.tuple,
    token_ptrs: tl.tensor,
    positions: tl.tensor,
    newest: tl.tensor,
    CAPPED: tl.constexpr,
    SHAPE: tl.constexpr,
) -> None:
    """Attend to sinks and the tail. `newest` is the last position that each query may see."""
    lanes, exists = tl.arange(0, QUERIES), (positions >= visible.start) & (positions < visible.stop)
    scores = dot_queries(_query_pointers(queries), token_ptrs, exists, SHAPE.key_dim) * queries.scale
    if CAPPED:
        scores = _capped(scores, queries.softcap)
    inside = exists[:, None] & (positions[:, None] <= newest[None, :])
    mask_ptrs = visible.mask + _offsets(queries, lanes, visible)[None, :] + positions[:, None]
    bias = _bias(_load_mask(mask_ptrs, visible.has_mask, inside), inside)
    scores = tl.where(bias == float("-inf"), bias, scores + bias)
    peak = tl.maximum(tl.max(scores, 0), LOWEST)
    weights = tl.exp2(scores - peak[None, :])
    stored = lanes < queries.count
    result_ptrs = _store_totals(queries, stored, peak, tl.sum(weights, 0))
    for_halves: tl.constexpr = is_half(queries.origin.dtype) and is_half(token_ptrs.dtype)
    value_ptrs = token_ptrs + SHAPE.key_dim
    store_weighted(result_ptrs + PLAIN_SUMS, stored, value_ptrs, exists, weights, SHAPE.value_dim, for_halves)


@triton.jit
def _share_a_mask(queries: tl.tuple, visible: tl.tuple, start: tl.tensor, stop: tl.tensor) -> tl.tensor:
    """Whether all the queries have the same mask over these positions."""
    rows = _offsets(queries, tl.arange(0, QUERIES), visible)
    first_row, differences = tl.min(rows), 0
    for first in range(start, tl.where(tl.max(rows) == first_row, start, stop), 32):
        positions = first + tl.arange(0, 32)[None, :]
        inside = (positions >= visible.start) & (positions < stop)
        given = _load_mask(visible.mask + rows[:, None] + positions, visible.has_mask, inside)
        first_one = _load_mask(visible.mask + first_row + positions, visible.has_mask, inside)
        differences += tl.sum((given != first_one).to(tl.int32))
    return differences == 0


@triton.jit
def _attend_pages(
    store: tl.tuple,
    queries: tl.tuple,
    visible: tl.tuple,
    mask_ptr: tl.tensor,
    lane_bits: tl.tensor,
    head: tl.tensor,
    table_ptr: tl.tensor,
    table_width: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    page_stride: tl.tensor,
    CAPPED: tl.constexpr,
    SHAPE: tl.constexpr,
    KEY_TILING: tl.constexpr,
    VALUE_TILING: tl.constexpr,
) -> None:
    """Attend to pages, for the queries whose bits are set, which all have this row of the mask.

    `start` is the first position of a page.
    """
    key_entry, value_entry = first_entry(store, head, KEYS, SHAPE), first_entry(store, head, VALUES, SHAPE)
    keys_ptr = store.pages + aligned(field(key_entry, "codes"), ALIGNMENT)
    values_ptr = store.pages + aligned(field(value_entry, "codes"), ALIGNMENT)
    key_levels_ptr = store.constants + field(key_entry, "levels")
    value_levels_ptr = store.constants + field(value_entry, "levels")
    page, pages = tl.arange(0, SPLIT_PAGES), tl.cdiv(stop - start, PAGE)
    # Loaded before the loop: a load that waits for another in the same pass would not be prefetched.
    page_ids = tl.load(table_ptr + (start // PAGE + page) % table_width, page < pages, 0)

    folded_ptrs = queries.folded + tl.minimum(tl.arange(0, QUERIES), queries.count - 1) * SHAPE.folded_size
    folded, factor = load_folded(folded_ptrs, KEY_TILING)
    factor *= queries.scale
    mean_scores = tl.zeros((SPLIT_PAGES, QUERIES), tl.float32)
    if SHAPE.centred:
        mean_ptrs = as_bfloat16(keys_ptr) + KEY_TILING.mean + page_ids.to(tl.int64) * page_stride
        mean_scores = dot_queries(_query_pointers(queries), mean_ptrs, page < pages, SHAPE.key_dim) * queries.scale
    peak = tl.full((QUERIES,), LOWEST, tl.float32)
    masses = tl.zeros((SPLIT_PAGES, QUERIES), tl.float32)
    sums: tl.tuple = ()
    tops: tl.tuple = ()
    for index in tl.static_range(tl.constexpr(VALUE_TILING.count)):
        sums += (zero_sums(tile_at(VALUE_TILING, index)),)
        tops += (tl.full((), TINY, tl.float32),)
    positions = start + tl.arange(0, PAGE)
    mask = _load_mask(mask_ptr + positions, visible.has_mask, (positions >= visible.start) & (positions < stop))

    tl.assume(pages > 0)
    for nth in range(pages):
        page_offset = tl.sum(tl.where(page == nth, page_ids, 0)).to(tl.int64) * page_stride
        this_page = page[:, None] == nth
        positions = start + nth * PAGE + tl.arange(0, PAGE)
        inside = (positions >= visible.start) & (positions < stop)
        mean_score = tl.sum(tl.where(this_page, mean_scores, 0.0), 0)
        products = strip_scores(keys_ptr + page_offset, key_levels_ptr, folded, KEY_TILING)
        is_sink = load_scales(keys_ptr + page_offset, 0, KEY_TILING) < 0
        biases = by_group(_bias(mask, inside & ~is_sink))
        # The next page's: bytes are too narrow for Triton's own prefetching.
        mask = _load_mask(mask_ptr + positions + PAGE, visible.has_mask, positions + PAGE < stop)
        scores: tl.tuple = ()
        highest = tl.full((LANES, QUERIES), float("-inf"), tl.float32)
        for group in tl.static_range(GROUPS):
            score = products[group] * factor[None, :]
            if CAPPED:
                score = _capped(score + mean_score[None, :], queries.softcap)
            scores += (score + biases[group],)
            highest = tl.maximum(highest, scores[group])
        if CAPPED:
            mean_score = tl.zeros_like(mean_score)

        page_peak = tl.max(highest, 0)
        new_peak = tl.maximum(peak, page_peak + mean_score)
        decay, peak = tl.exp2(peak - new_peak), new_peak
        shift = tl.maximum(peak - mean_score, page_peak)  # rounding must not lift a weight above one
        weights: tl.tuple = ()
        mass = tl.zeros((LANES, QUERIES), tl.float32)
        for group in tl.static_range(GROUPS):
            weights += (tl.exp2(scores[group] - shift[None, :]),)
            mass += weights[group]
        masses = tl.where(this_page, tl.sum(mass, 0)[None, :], masses * decay[None, :])

        new_sums: tl.tuple = ()
        new_tops: tl.tuple = ()
        for index in tl.static_range(tl.constexpr(VALUE_TILING.count)):
            tile_sums, top = add_values(
                sums=sums[index],
                top=tops[index],
                weights=weights,
                decay=decay,
                strip_ptr=values_ptr + page_offset,
                levels_ptr=value_levels_ptr,
                VALUES=VALUE_TILING,
                TILE=tile_at(VALUE_TILING, index),
            )
            new_sums += (tile_sums,)
            new_tops += (top,)
        sums, tops = new_sums, new_tops

    stored = (lane_bits >> tl.arange(0, QUERIES)) & 1 != 0
    result_ptrs = _store_totals(queries, stored, peak, tl.sum(masses, 0))
    for index in tl.static_range(tl.constexpr(VALUE_TILING.count)):
        coded_ptrs = result_ptrs + (PLAIN_SUMS + SHAPE.value_dim)
        store_sums(coded_ptrs, stored, sums[index], tops[index], tile_at(VALUE_TILING, index))
    if SHAPE.centred:
        mean_ptrs = as_bfloat16(values_ptr) + VALUE_TILING.mean + page_ids.to(tl.int64) * page_stride
        for_halves: tl.constexpr = is_half(queries.origin.dtype)
        store_weighted(result_ptrs + PLAIN_SUMS, stored, mean_ptrs, page < pages, masses, SHAPE.value_dim, for_halves)


@triton.jit(
    do_not_specialize=[
        *("has_mask", "mask_batch_stride", "mask_head_stride", "mask_token_stride", "mask_start", "mask_stop"),
        *("causal", "lookback", "tokens", "group", "page_splits", "splits", "result_count"),
        *("page_stride", "tail_slots", "table_width"),
    ],
    do_not_specialize_on_alignment=["mask_ptr"],
)
def attend(
    store: tl.tuple,
    spans_ptr: tl.tensor,
    query_ptr: tl.tensor,
    query_strides: tl.tuple,
    mask_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    has_mask: tl.tensor,
    mask_batch_stride: tl.tensor,
    mask_head_stride: tl.tensor,
    mask_token_stride: tl.tensor,
    mask_start: tl.tensor,
    mask_stop: tl.tensor,
    causal: tl.tensor,
    lookback: tl.tensor,
    tokens: tl.tensor,
    group: tl.tensor,
    page_splits: tl.tensor,
    splits: tl.tensor,
    result_count: tl.tensor,
    page_stride: tl.tensor,
    tail_slots: tl.tensor,
    row_stride: tl.tensor,
    table_width: tl.tensor,
    CAPPED: tl.constexpr,
    SHAPE: tl.constexpr,
    TIERS: tl.constexpr,
) -> None:
    """The grid is (spans · heads · splits, groups of queries, turns).

    scratch is [result_count, a folded query] and then [result_count, splits, a partial result].
    """
    split, head = tl.program_id(0) % splits, tl.program_id(0) // splits % SHAPE.heads
    row, entry, first_token, token_count = span_at(spans_ptr, tl.program_id(0) // (splits * SHAPE.heads), tokens)
    first_query, turn = tl.program_id(1) * QUERIES, tl.program_id(2)
    if first_query >= group * token_count:
        return

    query_head, place = (head * group).to(tl.int64), first_token.to(tl.int64)
    partial_ptr = scratch_ptr + result_count.to(tl.int64) * SHAPE.folded_size
    result = first_result(entry, first_token, token_count, tokens, head, group, SHAPE) + first_query
    queries = Queries(
        origin=query_ptr + entry * query_strides.batch + query_head * query_strides.head + place * query_strides.token,
        head_stride=query_strides.head,
        token_stride=query_strides.token,
        tokens=token_count,
        first=first_query,
        count=tl.minimum(QUERIES, group * token_count - first_query),
        folded=scratch_ptr + result * SHAPE.folded_size,
        results=partial_ptr + (result * splits + split) * SHAPE.partial_size,
        result_stride=splits * SHAPE.partial_size,
        scale=scale * LOG2_E,
        softcap=softcap,
    )
    counts_ptr, lanes = store.counts + row * COUNTS, tl.arange(0, QUERIES)
    length, packed = tl.load(counts_ptr + LENGTH), tl.load(counts_ptr + PACKED)
    visible = Visible(
        start=tl.maximum(length - lookback, mask_start),
        stop=tl.minimum(length, mask_stop),
        mask=mask_ptr + entry * mask_batch_stride + query_head * mask_head_stride - mask_start,
        has_mask=has_mask,
        head_stride=mask_head_stride,
        token_stride=mask_token_stride,
    )

    first_page, packed_stop = visible.start // PAGE, tl.minimum(packed, visible.stop)
    split_pages = tl.cdiv(tl.maximum(tl.cdiv(packed_stop, PAGE) - first_page, 0), page_splits)
    start = (first_page + split * split_pages) * PAGE
    stop = tl.minimum(packed_stop, start + split_pages * PAGE)
    if tl.load(counts_ptr + OVERFLOWED) != 0:
        _store_totals(queries, lanes < queries.count, LOWEST, float("nan"))
        return
    if split >= page_splits:
        if turn == 0:
            slot = (split - page_splits) * EXACT_SLOTS + tl.arange(0, EXACT_SLOTS)
            in_tail = (slot >= SHAPE.sink_slots) & (slot < SHAPE.sink_slots + tail_slots)
            tail_positions = packed + (slot - SHAPE.sink_slots + tail_slots - packed % tail_slots) % tail_slots
            sink_positions = tl.load(store.sink_positions + row * SHAPE.sink_slots + slot, slot < SHAPE.sink_slots, -1)
            _attend_exact(
                queries=queries,
                visible=visible,
                token_ptrs=exact_at(store, row, slot, head, row_stride, SHAPE),
                positions=tl.where(in_tail, tail_positions, sink_positions),
                newest=tl.where(causal != 0, length - token_count + _number(queries, lanes) % token_count, length),
                CAPPED=CAPPED,
                SHAPE=SHAPE,
            )
        return
    if start >= stop:
        _store_totals(queries, lanes < queries.count, LOWEST, 0.0)
        return
    # The loop over pages reads one row of the mask. Queries seldom differ there; when they do, each has a turn.
    shared = _share_a_mask(queries, visible, start, stop)
    if turn >= tl.where(shared, 1, queries.count):
        return
    key_codec = field(first_entry(store, head, KEYS, SHAPE), "codec")
    value_codec = field(first_entry(store, head, VALUES, SHAPE), "codec")
    for tier in tl.static_range(tl.constexpr(TIERS.count)):
        is_tier = (key_codec == tiling_at(TIERS, tier, KEYS).number) & (
            value_codec == tiling_at(TIERS, tier, VALUES).number
        )
        if TIERS.count == 1 or is_tier:
            _attend_pages(
                store=store,
                queries=queries,
                visible=visible,
                mask_ptr=visible.mask + _offsets(queries, turn, visible),
                lane_bits=tl.where(shared, (1 << queries.count) - 1, 1 << turn),
                head=head,
                table_ptr=store.page_table + row * table_width,
                table_width=table_width,
                start=start,
                stop=stop,
                page_stride=aligned(page_stride, ALIGNMENT),
                CAPPED=CAPPED,
                SHAPE=SHAPE,
                KEY_TILING=tiling_at(TIERS, tier, KEYS),
                VALUE_TILING=tiling_at(TIERS, tier, VALUES),
            )
