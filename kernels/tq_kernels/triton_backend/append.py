"""Copying new tokens into the tails. A program takes TOKENS tokens of one head."""

import triton
import triton.language as tl

from .views import COUNTS, LENGTH, OVERFLOWED, PACKED, exact_at, is_last_program, span_at

TOKENS = tl.constexpr(16)


@triton.jit
def _copy(source_ptrs: tl.tensor, target_ptrs: tl.tensor, wanted: tl.tensor, DIM: tl.constexpr) -> None:
    for first in tl.static_range(0, DIM, 128):
        channel = first + tl.arange(0, 128)[None, :]
        tl.store(
            target_ptrs + channel, tl.load(source_ptrs + channel, wanted & (channel < DIM)), wanted & (channel < DIM)
        )


@triton.jit(do_not_specialize=["tokens", "token_blocks", "tail_slots", "max_length"])
def append(
    store: tl.tuple,
    spans_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    key_strides: tl.tuple,
    values_ptr: tl.tensor,
    value_strides: tl.tuple,
    tokens: tl.tensor,
    token_blocks: tl.tensor,
    tail_slots: tl.tensor,
    row_stride: tl.tensor,
    max_length: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    token_block, head = tl.program_id(0) % token_blocks, (tl.program_id(0) // token_blocks % SHAPE.heads).to(tl.int64)
    row, entry, first, count = span_at(spans_ptr, tl.program_id(0) // (token_blocks * SHAPE.heads), tokens)
    counts_ptr = store.counts + row * COUNTS
    length = tl.load(counts_ptr + LENGTH)
    fits = (count <= max_length - length) & (length + count - tl.load(counts_ptr + PACKED) <= tail_slots)
    fits &= tl.load(counts_ptr + OVERFLOWED) == 0

    token = token_block * TOKENS + tl.arange(0, TOKENS)[:, None]
    target_ptrs = exact_at(store, row, SHAPE.sink_slots + (length + token) % tail_slots, head, row_stride, SHAPE)
    place, wanted = (first + token).to(tl.int64), fits & (token < count)
    key_ptrs = keys_ptr + entry * key_strides.batch + head * key_strides.head + place * key_strides.token
    value_ptrs = values_ptr + entry * value_strides.batch + head * value_strides.head + place * value_strides.token
    _copy(key_ptrs, target_ptrs, wanted, SHAPE.key_dim)
    _copy(value_ptrs, target_ptrs + SHAPE.key_dim, wanted, SHAPE.value_dim)

    if is_last_program(counts_ptr, token_blocks * SHAPE.heads):
        tl.store(counts_ptr + LENGTH, length + count, fits)
        tl.store(counts_ptr + OVERFLOWED, 1 - fits.to(tl.int32))
