"""The rest of attention, one program a query: merge the splits, unfold the values, and add the exact tokens."""

import triton
import triton.language as tl

from .attend_pages import LOG2_E, LOWEST, masked

_BLOCK = tl.constexpr(32)


@triton.jit
def _merge_splits(
    partial_ptr: tl.tensor, splits: tl.tensor, VALUES: tl.constexpr, CODED_BLOCK: tl.constexpr
) -> tl.tuple:
    coord, channel = tl.arange(0, CODED_BLOCK)[None, :], tl.arange(0, VALUES.dim_block)[None, :]
    peak, total = tl.full((), LOWEST, tl.float32), tl.zeros((), tl.float32)
    coded, means = tl.zeros((CODED_BLOCK,), tl.float32), tl.zeros((tl.constexpr(VALUES.dim_block),), tl.float32)
    for first in range(0, splits, _BLOCK):
        split = first + tl.arange(0, _BLOCK)
        exists = split < splits
        split_ptrs = partial_ptr + split * (2 + VALUES.coded + VALUES.dim)
        peaks = tl.load(split_ptrs, exists, LOWEST)
        new_peak = tl.maximum(peak, tl.max(peaks))
        weights, decay, peak = tl.exp2(peaks - new_peak), tl.exp2(peak - new_peak), new_peak
        total = total * decay + tl.sum(weights * tl.load(split_ptrs + 1, exists, 0.0))
        sums = tl.load(split_ptrs[:, None] + 2 + coord, exists[:, None] & (coord < VALUES.coded), 0.0)
        coded = coded * decay + tl.sum(weights[:, None] * sums, 0)
        if VALUES.centred:
            mean_ptrs = split_ptrs[:, None] + 2 + VALUES.coded + channel
            mean_sums = tl.load(mean_ptrs, exists[:, None] & (channel < VALUES.dim), 0.0)
            means = means * decay + tl.sum(weights[:, None] * mean_sums, 0)
    return peak, total, coded, means


@triton.jit
def _add_unfolded(
    output: tl.tensor,
    coded: tl.tensor,
    values: tl.tuple,
    head: tl.tensor,
    VALUES: tl.constexpr,
    CODED_BLOCK: tl.constexpr,
) -> tl.tensor:
    _, _, _, order_ptr, stretch_ptr, _, rotation_ptr = values
    coord, channel = tl.arange(0, CODED_BLOCK)[:, None], tl.arange(0, VALUES.dim_block)[None, :]
    for first in range(0, VALUES.dim, _BLOCK):
        rank = first + tl.arange(0, _BLOCK)
        exists = rank < VALUES.dim
        rotation = tl.load(
            rotation_ptr + coord * VALUES.dim + rank[None, :], (coord < VALUES.coded) & exists[None, :], 0.0
        )
        permuted = tl.sum(coded[:, None] * rotation, 0) * tl.load(stretch_ptr + head * VALUES.dim + rank, exists, 0.0)
        order = tl.load(order_ptr + head * VALUES.dim + rank, exists, -1)
        output += tl.sum(tl.where(order[:, None] == channel, permuted[:, None], 0.0), 0)
    return output


@triton.jit
def _add_exact(
    state: tl.tuple,
    query: tl.tensor,
    tokens: tl.tuple,
    slots: tl.tensor,
    positions: tl.tensor,
    mask_ptr: tl.tensor,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
) -> tl.tuple:
    """Attend to a block of slots whose places in the sequence are `positions` (-1: free)."""
    peak, total, output = state
    key_channel, value_channel = tl.arange(0, KEYS.dim_block)[None, :], tl.arange(0, VALUES.dim_block)[None, :]
    exists = positions >= 0
    keys = tl.load(tokens[0] + slots[:, None] * KEYS.dim + key_channel, exists[:, None] & (key_channel < KEYS.dim), 0.0)
    scores = tl.where(exists, tl.sum(keys.to(tl.float32) * query[None, :], 1), float("-inf"))
    if mask_ptr is not None:
        scores = masked(scores, mask_ptr + positions, exists)
    new_peak = tl.maximum(peak, tl.max(scores))
    weights, decay = tl.exp2(scores - new_peak), tl.exp2(peak - new_peak)
    value_ptrs = tokens[1] + slots[:, None] * VALUES.dim + value_channel
    values = tl.load(value_ptrs, exists[:, None] & (value_channel < VALUES.dim), 0.0).to(tl.float32)
    return new_peak, total * decay + tl.sum(weights), output * decay + tl.sum(weights[:, None] * values, 0)


@triton.jit(
    do_not_specialize=["mask_batch", "mask_head", "mask_step", "length", "tail_capacity", "packed", "recent", "splits"]
)
def finish(
    query_ptr: tl.tensor,
    query_strides: tl.tuple,
    mask_ptr: tl.tensor,
    mask_batch: tl.tensor,
    mask_head: tl.tensor,
    mask_step: tl.tensor,
    values: tl.tuple,
    sinks: tl.tuple,
    tails: tl.tuple,
    sink_positions_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    output_ptr: tl.tensor,
    scale: tl.tensor,
    length: tl.tensor,
    tail_capacity: tl.tensor,
    packed: tl.tensor,
    recent: tl.tensor,
    splits: tl.tensor,
    SINK_SLOTS: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    CODED_BLOCK: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:
    """output is contiguous [batch, query heads, length, value dim]."""
    row = tl.program_id(0).to(tl.int64)
    head, step = row // (GROUP * length), row % length
    batch, query_head = head // HEADS, row // length % (HEADS * GROUP)
    query_ptr += batch * query_strides[0] + query_head * query_strides[1] + step * query_strides[2]
    key_channel = tl.arange(0, KEYS.dim_block)
    query = tl.load(query_ptr + key_channel * query_strides[3], key_channel < KEYS.dim, 0.0).to(tl.float32)
    query *= scale * LOG2_E
    if mask_ptr is not None:
        mask_ptr += batch * mask_batch + query_head * mask_head + step * mask_step

    partial_ptr += row * splits * (2 + VALUES.coded + VALUES.dim)
    peak, total, coded, means = _merge_splits(partial_ptr, splits, VALUES, CODED_BLOCK)
    state = (peak, total, _add_unfolded(means, coded, values, head, VALUES, CODED_BLOCK))
    if SINK_SLOTS > 0:
        for first in range(0, SINK_SLOTS, _BLOCK):
            slot = first + tl.arange(0, _BLOCK)
            positions = tl.load(sink_positions_ptr + batch * SINK_SLOTS + slot, slot < SINK_SLOTS, -1)
            state = _add_exact(state, query, sinks, head * SINK_SLOTS + slot, positions, mask_ptr, KEYS, VALUES)
    for first in range(0, recent, _BLOCK):
        slot = first + tl.arange(0, _BLOCK)
        positions = tl.where(slot < recent, packed + slot, -1)
        state = _add_exact(state, query, tails, head * tail_capacity + slot, positions, mask_ptr, KEYS, VALUES)

    _, total, output = state
    output = output / tl.where(total == 0, 1.0, total)
    output = tl.where(output > LIMIT, LIMIT, tl.where(output < -LIMIT, -LIMIT, output))
    channel = tl.arange(0, VALUES.dim_block)
    tl.store(output_ptr + row * VALUES.dim + channel, output, channel < VALUES.dim)
