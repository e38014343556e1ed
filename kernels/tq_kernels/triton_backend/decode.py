"""A store's tokens as an ordinary tensor. A program takes TOKENS positions of one head, and up to MOST_CHANNELS.

It needs no tensor cores and no inline assembly, so it also serves the GPUs that `attend` cannot.
"""

import triton
import triton.language as tl

from .codes import CHUNK, codes_at
from .scales import from_bfloat16_bits, read_scales
from .tiles import KEYS, PAGE
from .trellis import level_numbers_at
from .views import COUNTS, ENTRY, LENGTH, PACKED, SINKS, exact_at, field, first_entry, is_half

TOKENS = tl.constexpr(32)  # they lie in one page; with 64, an H100 would use instructions that the emulator lacks
MOST_CHANNELS = tl.constexpr(128)


@triton.jit
def _ranks(order_ptr: tl.tensor, dim: tl.tensor, channel: tl.tensor) -> tl.tensor:
    """The rank of each of these channels."""
    ranks = tl.zeros_like(channel)
    for first in range(0, dim, 32):
        rank = first + tl.arange(0, 32)[:, None]
        ranks += tl.sum(tl.where(tl.load(order_ptr + rank, rank < dim, -1) == channel[None, :], rank, 0), 0)
    return ranks


@triton.jit
def _decode_packed(
    store: tl.tuple,
    entry_ptr: tl.tensor,
    page_ptr: tl.tensor,
    slot: tl.tensor,
    basis: tl.tensor,
    channel: tl.tensor,
    dim: tl.tensor,
    SHAPE: tl.constexpr,
) -> tl.tensor:
    """Float32 [slots, channels] of one strip. Products in fp16 err less than a 16-bit result is rounded."""
    exists, rank = channel < dim, _ranks(store.order + basis, dim, channel)
    tokens = tl.zeros((TOKENS, channel.shape[0]), tl.float32)
    for segment in range(field(entry_ptr, "segments")):
        own_ptr = entry_ptr + segment * ENTRY
        coords, width = field(own_ptr, "channels"), field(own_ptr, "width")
        codes_ptr, levels_ptr = page_ptr + field(own_ptr, "codes"), store.constants + field(own_ptr, "levels")
        rotation_ptrs = store.constants + field(own_ptr, "rotation") + rank[None, :]
        product = tl.zeros_like(tokens)
        for first in range(0, coords, CHUNK):
            coord = first + tl.arange(0, CHUNK)
            if SHAPE.any_trellis and field(own_ptr, "trellis") != 0:
                numbers = level_numbers_at(
                    codes_ptr, slot[:, None], coord[None, :], coords, width, field(own_ptr, "trellis")
                )
            else:
                numbers = codes_at(codes_ptr, slot[:, None], coord[None, :], coords, width)
            levels = tl.load(levels_ptr + numbers)
            rotation = tl.load(rotation_ptrs + coord[:, None] * dim, (coord < coords)[:, None], 0.0)
            if is_half(store.exact.dtype):
                product = tl.dot(levels.to(tl.float16), rotation.to(tl.float16), product)
            else:
                product = tl.dot(levels, rotation, product, input_precision="ieee")
        tokens += product * from_bfloat16_bits(read_scales(own_ptr, page_ptr, slot))[:, None]
    tokens *= tl.load(store.stretch + basis + rank)[None, :]
    if SHAPE.centred:
        tokens += from_bfloat16_bits(tl.load(page_ptr + field(entry_ptr, "mean") + channel, exists, 0))[None, :]
    return tokens


@triton.jit
def _exact_slots(
    store: tl.tuple, row: tl.tensor, positions: tl.tensor, tail_slots: tl.tensor, SHAPE: tl.constexpr
) -> tl.tensor:
    """Where `exact` holds each position, or -1."""
    counts_ptr = store.counts + row * COUNTS
    in_tail = (positions >= tl.load(counts_ptr + PACKED)) & (positions < tl.load(counts_ptr + LENGTH))
    slots = tl.where(in_tail, SHAPE.sink_slots + positions % tail_slots, -1)
    for sink in range(tl.load(counts_ptr + SINKS)):
        slots = tl.where(positions == tl.load(store.sink_positions + row * SHAPE.sink_slots + sink), sink, slots)
    return slots


@triton.jit(
    do_not_specialize=[
        *("side", "first_row", "first_head", "heads", "start", "stop", "token_blocks"),
        *("page_stride", "tail_slots", "table_width"),
    ]
)
def decode(
    store: tl.tuple,
    output_ptr: tl.tensor,
    side: tl.tensor,
    first_row: tl.tensor,
    first_head: tl.tensor,
    heads: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    token_blocks: tl.tensor,
    page_stride: tl.tensor,
    tail_slots: tl.tensor,
    row_stride: tl.tensor,
    table_width: tl.tensor,
    limit: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """The grid is (rows · heads · token_blocks, parts). output is contiguous [rows, heads, stop - start, dim]."""
    token_block, row_and_head = tl.program_id(0) % token_blocks, (tl.program_id(0) // token_blocks).to(tl.int64)
    row, head = first_row + row_and_head // heads, first_head + row_and_head % heads
    dim, first_channel = tl.where(side == KEYS, SHAPE.key_dim, SHAPE.value_dim), side * SHAPE.key_dim
    first = (start // TOKENS + token_block) * TOKENS
    positions = first + tl.arange(0, TOKENS)
    channel = tl.program_id(1) * MOST_CHANNELS + tl.arange(0, min(SHAPE.dim_block, MOST_CHANNELS))
    packed = tl.load(store.counts + row * COUNTS + PACKED)

    tokens = tl.zeros((TOKENS, channel.shape[0]), tl.float32)
    if first < packed:
        page_id = tl.load(store.page_table + row * table_width + first // PAGE % table_width)
        tokens = _decode_packed(
            store=store,
            entry_ptr=first_entry(store, head, side, SHAPE),
            page_ptr=store.pages + page_id.to(tl.int64) * page_stride,
            slot=first % PAGE + tl.arange(0, TOKENS),
            basis=(row * SHAPE.heads + head) * SHAPE.channels + first_channel,
            channel=channel,
            dim=dim,
            SHAPE=SHAPE,
        )
        tokens = tl.where(tokens > limit, limit, tl.where(tokens < -limit, -limit, tokens))
        tokens = tl.where((positions < packed)[:, None], tokens, 0.0)

    slots = _exact_slots(store, row, positions, tail_slots, SHAPE)[:, None]
    wanted = ((positions >= start) & (positions < stop))[:, None] & (channel < dim)[None, :]
    exact_ptrs = exact_at(store, row, slots, head, row_stride, SHAPE) + first_channel + channel[None, :]
    output = tl.where(slots >= 0, tl.load(exact_ptrs, wanted & (slots >= 0)), tokens.to(output_ptr.dtype.element_ty))
    tl.store(
        output_ptr + (row_and_head * (stop - start) + positions[:, None] - start) * dim + channel[None, :],
        output,
        wanted,
    )
