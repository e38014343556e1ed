"""Queries in the keys' basis, once for all the splits. A program is one warp, with a share of one query's coords."""

import triton
import triton.language as tl

from .tiles import KEYS
from .views import ENTRY, aligned, field, first_entry, first_result, span_at

COORDS = tl.constexpr(8)  # made at a time


@triton.jit(do_not_specialize=["tokens", "group", "shares"])
def fold(
    store: tl.tuple,
    spans_ptr: tl.tensor,
    query_ptr: tl.tensor,
    query_strides: tl.tuple,
    scratch_ptr: tl.tensor,
    tokens: tl.tensor,
    group: tl.tensor,
    shares: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """The grid is (spans · query heads, tokens, shares). scratch begins with [results, folded size]."""
    query_heads, token = SHAPE.heads * group, tl.program_id(1)
    query_head = tl.program_id(0) % query_heads
    row, entry, first_token, token_count = span_at(spans_ptr, tl.program_id(0) // query_heads, tokens)
    if token >= token_count:
        return
    head, rank = query_head // group, tl.arange(0, SHAPE.dim_block)[None, :]
    entry_ptr = first_entry(store, head, KEYS, SHAPE)
    last_ptr = entry_ptr + (SHAPE.most_segments - 1) * ENTRY
    coords = field(last_ptr, "first_coord") + field(last_ptr, "channels")
    rotation_ptr = store.constants + aligned(field(entry_ptr, "rotation"), 16)
    basis, exists = (row * SHAPE.heads + head) * SHAPE.channels + rank, rank < SHAPE.key_dim
    order, stretch = tl.load(store.order + basis, exists, 0).to(tl.int32), tl.load(store.stretch + basis, exists, 0.0)

    query_ptr += entry * query_strides.batch + query_head.to(tl.int64) * query_strides.head
    query_ptr += (first_token + token).to(tl.int64) * query_strides.token
    ranked = tl.load(query_ptr + order, exists, 0.0).to(tl.float32) * stretch
    result = first_result(entry, first_token, token_count, tokens, head, group, SHAPE)
    result += query_head % group * token_count + token
    for first in range(tl.program_id(2) * COORDS, coords, shares * COORDS):
        coord = first + tl.arange(0, COORDS)
        rotation_ptrs = rotation_ptr + coord[:, None] * SHAPE.key_dim + rank
        rotation = tl.load(rotation_ptrs, (coord < coords)[:, None] & exists, 0.0)
        tl.store(scratch_ptr + result * SHAPE.folded_size + coord, tl.sum(rotation * ranked, 1))
