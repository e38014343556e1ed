"""The rest of attention: merge a query's splits, and unfold its values.

When there are few queries and so many splits, several programs share a query. Each merges COLUMNS of its sums, and the
last to be done unfolds them all.
"""

import triton
import triton.language as tl

from .attend import LOG2_E, LOWEST
from .tiles import VALUES
from .views import PEAK, PLAIN_SUMS, TICKET, TOTAL, aligned, field, first_entry, first_result, span_at

COLUMNS = tl.constexpr(32)
_SUMS_AT_ONCE = tl.constexpr(8192)  # floats, which then all wait for memory together
_ROTATION_AT_ONCE = tl.constexpr(16384)


@triton.jit
def _merge(
    partial_ptr: tl.tensor,
    column: tl.tensor,
    page_splits: tl.tensor,
    splits: tl.tensor,
    sink_logit: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """Replace these columns of the first split's sums by those of all splits, divided by the total weight."""
    step: tl.constexpr = max(4, _SUMS_AT_ONCE // column.shape[0])
    is_plain, exists = column < SHAPE.value_dim, column < 2 * SHAPE.value_dim
    peak, total, sums = tl.full((), LOWEST, tl.float32), tl.zeros((), tl.float32), tl.zeros(column.shape, tl.float32)
    for first in range(0, splits, step):
        split = first + tl.arange(0, step)
        result_ptrs = partial_ptr + split * SHAPE.partial_size
        peaks = tl.load(result_ptrs + PEAK, split < splits, LOWEST)
        totals = tl.load(result_ptrs + TOTAL, split < splits, 0.0)
        plain = tl.load(
            result_ptrs[:, None] + PLAIN_SUMS + column[None, :], (totals > 0)[:, None] & exists[None, :], 0.0
        )
        of_pages = (split < page_splits)[:, None]
        is_written = of_pages | is_plain[None, :] if SHAPE.centred else of_pages != is_plain[None, :]
        new_peak = tl.maximum(peak, tl.max(peaks))
        weights, decay, peak = tl.exp2(peaks - new_peak), tl.exp2(peak - new_peak), new_peak
        total = total * decay + tl.sum(weights * totals)
        sums = sums * decay + tl.sum(weights[:, None] * tl.where(is_written, plain, 0.0), 0)
    total += tl.exp2(tl.minimum(sink_logit - peak, 120.0))
    tl.debug_barrier()
    tl.store(partial_ptr + PLAIN_SUMS + column, sums / tl.where(total == 0, 1.0, total), exists)
    tl.debug_barrier()


@triton.jit
def _unfold(
    store: tl.tuple,
    sums_ptr: tl.tensor,
    output_ptr: tl.tensor,
    row: tl.tensor,
    head: tl.tensor,
    limit: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """Other programs wrote the sums, so they are read past this multiprocessor's own cache."""
    rotation_ptr = store.constants + aligned(field(first_entry(store, head, VALUES, SHAPE), "rotation"), 16)
    basis = (row * SHAPE.heads + head) * SHAPE.channels + SHAPE.key_dim
    coord = tl.arange(0, SHAPE.dim_block)[:, None]
    coded = tl.load(sums_ptr + SHAPE.value_dim + coord, coord < SHAPE.value_dim, 0.0, cache_modifier=".cg")
    step: tl.constexpr = min(SHAPE.dim_block, _ROTATION_AT_ONCE // SHAPE.dim_block)
    for first in range(0, SHAPE.value_dim, step):
        rank = first + tl.arange(0, step)
        exists = rank < SHAPE.value_dim
        channel = tl.load(store.order + basis + rank, exists, 0).to(tl.int32)
        stretch = tl.load(store.stretch + basis + rank, exists, 0.0)
        plain = tl.load(sums_ptr + channel, exists, 0.0, cache_modifier=".cg")
        rotation_ptrs = rotation_ptr + coord * SHAPE.value_dim + rank[None, :]
        rotation = tl.load(rotation_ptrs, (coord < SHAPE.value_dim) & exists[None, :], 0.0)
        output = plain + tl.sum(coded * rotation, 0) * stretch
        output = tl.where(output > limit, limit, tl.where(output < -limit, -limit, output))
        tl.store(output_ptr + channel, output, exists)


@triton.jit(do_not_specialize=["tokens", "group", "page_splits", "splits", "result_count", "shares"])
def finish(
    store: tl.tuple,
    spans_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    sink_logits_ptr: tl.tensor,
    output_ptr: tl.tensor,
    limit: tl.tensor,
    tokens: tl.tensor,
    group: tl.tensor,
    page_splits: tl.tensor,
    splits: tl.tensor,
    result_count: tl.tensor,
    shares: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """The grid is (spans · query heads, tokens, shares). output is contiguous [batch, query heads, tokens, dim]."""
    query_heads, token = SHAPE.heads * group, tl.program_id(1)
    query_head = tl.program_id(0) % query_heads
    row, entry, first_token, token_count = span_at(spans_ptr, tl.program_id(0) // query_heads, tokens)
    if token >= token_count:
        return
    result = first_result(entry, first_token, token_count, tokens, query_head // group, group, SHAPE)
    result += query_head % group * token_count + token
    partial_ptr = scratch_ptr + result_count.to(tl.int64) * SHAPE.folded_size + result * splits * SHAPE.partial_size
    sink_logit = float("-inf") if sink_logits_ptr is None else tl.load(sink_logits_ptr + query_head) * LOG2_E
    if shares == 1:
        _merge(partial_ptr, tl.arange(0, 2 * SHAPE.dim_block), page_splits, splits, sink_logit, SHAPE)
    else:
        _merge(partial_ptr, tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS), page_splits, splits, sink_logit, SHAPE)
        if tl.atomic_add((partial_ptr + TICKET).to(tl.pointer_type(tl.int32), bitcast=True), 1) != shares - 1:
            return
    output_ptr += ((entry * query_heads + query_head) * tokens + first_token + token) * SHAPE.value_dim
    _unfold(store, partial_ptr + PLAIN_SUMS, output_ptr, row, query_head // group, limit, SHAPE)
