"""The rest of attention, one program a query: merge the splits, and unfold the values."""

import triton
import triton.language as tl

from .attend import LOG2_E, LOWEST, PEAK, PLAIN_SUMS, TOTAL, first_result
from .tiles import VALUES
from .views import aligned, field, first_entry, span_at

_BLOCK = tl.constexpr(32)


@triton.jit
def _merge_splits(
    partial_ptr: tl.tensor, page_splits: tl.tensor, splits: tl.tensor, result_count: tl.tensor, SHAPE: tl.constexpr
) -> tl.tuple:
    channel = tl.arange(0, SHAPE.dim_block)[None, :]
    peak, total = tl.full((), LOWEST, tl.float32), tl.zeros((), tl.float32)
    plain = tl.zeros((tl.constexpr(SHAPE.dim_block),), tl.float32)
    coded = tl.zeros_like(plain)
    for first in range(0, splits, _BLOCK):
        split = first + tl.arange(0, _BLOCK)
        result_ptrs = partial_ptr + split.to(tl.int64) * result_count * (PLAIN_SUMS + 2 * SHAPE.value_dim)
        peaks = tl.load(result_ptrs + PEAK, split < splits, LOWEST)
        totals = tl.load(result_ptrs + TOTAL, split < splits, 0.0)
        new_peak = tl.maximum(peak, tl.max(peaks))
        weights, decay, peak = tl.exp2(peaks - new_peak), tl.exp2(peak - new_peak), new_peak
        total = total * decay + tl.sum(weights * totals)
        has_sums = (totals > 0)[:, None] & (channel < SHAPE.value_dim)
        of_pages = (split < page_splits)[:, None]
        plain_ptrs = result_ptrs[:, None] + PLAIN_SUMS + channel
        plain_sums = tl.load(plain_ptrs, has_sums if SHAPE.centred else has_sums & ~of_pages, 0.0)
        coded_sums = tl.load(plain_ptrs + SHAPE.value_dim, has_sums & of_pages, 0.0)
        plain = plain * decay + tl.sum(weights[:, None] * plain_sums, 0)
        coded = coded * decay + tl.sum(weights[:, None] * coded_sums, 0)
    return peak, total, plain, coded


@triton.jit
def _unfold(store: tl.tuple, coded: tl.tensor, row: tl.tensor, head: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    rotation_ptr = store.constants + aligned(field(first_entry(store, head, VALUES, SHAPE), "rotation"), 16)
    basis = (row * SHAPE.heads + head) * SHAPE.channels + SHAPE.key_dim
    coord, channel = tl.arange(0, SHAPE.dim_block)[:, None], tl.arange(0, SHAPE.dim_block)[None, :]
    output = tl.zeros_like(coded)
    for first in range(0, SHAPE.value_dim, _BLOCK):
        rank = first + tl.arange(0, _BLOCK)
        exists = rank < SHAPE.value_dim
        rotation_ptrs = rotation_ptr + coord * SHAPE.value_dim + rank[None, :]
        rotation = tl.load(rotation_ptrs, (coord < SHAPE.value_dim) & exists[None, :], 0.0)
        ranked = tl.sum(coded[:, None] * rotation, 0) * tl.load(store.stretch + basis + rank, exists, 0.0)
        order = tl.load(store.order + basis + rank, exists, -1)
        output += tl.sum(tl.where(order[:, None] == channel, ranked[:, None], 0.0), 0)
    return output


@triton.jit(do_not_specialize=["tokens", "group", "page_splits", "splits", "result_count"])
def finish(
    store: tl.tuple,
    spans_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    sink_logits_ptr: tl.tensor,
    output_ptr: tl.tensor,
    limit: tl.tensor,
    tokens: tl.tensor,
    group: tl.tensor,
    page_splits: tl.tensor,
    splits: tl.tensor,
    result_count: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """output is contiguous [batch, query heads, tokens, value dim]."""
    query_heads, token = SHAPE.heads * group, tl.program_id(1)
    query_head = tl.program_id(0) % query_heads
    row, entry, first_token, token_count = span_at(spans_ptr, tl.program_id(0) // query_heads, tokens)
    if token >= token_count:
        return
    query = (entry * query_heads + query_head) * tokens + first_token + token
    result = first_result(entry, first_token, token_count, tokens, query_head // group, group, SHAPE)
    partial_ptr += (result + query_head % group * token_count + token) * (PLAIN_SUMS + 2 * SHAPE.value_dim)
    peak, total, plain, coded = _merge_splits(partial_ptr, page_splits, splits, result_count, SHAPE)
    if sink_logits_ptr is not None:
        total += tl.exp2(tl.minimum(tl.load(sink_logits_ptr + query_head) * LOG2_E - peak, 120.0))
    output = (plain + _unfold(store, coded, row, query_head // group, SHAPE)) / tl.where(total == 0, 1.0, total)
    output = tl.where(output > limit, limit, tl.where(output < -limit, -limit, output))
    channel = tl.arange(0, SHAPE.dim_block)
    tl.store(output_ptr + query * SHAPE.value_dim + channel, output, channel < SHAPE.value_dim)
