"""Packing. A program takes one side of one head of a row, over a share of the pages that are due."""

from types import FunctionType

import triton
import triton.language as tl

from .. import calls, format
from .codes import CHUNK, encode_segment, page_slots, token_norms
from .fit import LARGEST, TOKENS, Real, Tail, counted_mean, fit, is_real, next_real, read_tokens
from .scales import bfloat16_bits, from_bfloat16_bits, hide
from .tiles import KEYS, PAGE
from .views import (
    COUNTS,
    ENTRY,
    FITTED,
    LENGTH,
    OVERFLOWED,
    PACKED,
    SINKS,
    exact_at,
    field,
    first_entry,
    is_last_program,
    span_at,
)

_RECENT_QUERIES = tl.constexpr(calls.RECENT_QUERIES)
_RESIDUAL = tl.constexpr(int(format.Scaling.RESIDUAL))
_packable = triton.jit(FunctionType(format.packable.__code__, globals()))  # it must see triton.language


@triton.jit
def _query_squares(
    newest_ptr: tl.tensor,
    strides: tl.tuple,
    group: tl.tensor,
    tokens: tl.tensor,
    length: tl.tensor,
    real: tl.tuple,
    SHAPE: tl.constexpr,
) -> tl.tuple:
    """Summed over the real ones of the newest `tokens`, and averaged over the group; and how many those are."""
    channel = tl.arange(0, SHAPE.dim_block)[None, :]
    squares, count = tl.zeros((tl.constexpr(SHAPE.dim_block),), tl.float32), 0
    for first in range(0, tokens, TOKENS):
        back = first + tl.arange(0, TOKENS)
        wanted = (back < tokens) & is_real(real, length - 1 - back)
        count += tl.sum(wanted.to(tl.int32))
        pointers = newest_ptr - back[:, None].to(tl.int64) * strides.token + channel
        for _ in range(group):
            queries = tl.load(pointers, wanted[:, None] & (channel < SHAPE.key_dim), 0.0).to(tl.float32)
            squares += tl.sum(queries * queries, 0)
            pointers += strides.head
    return squares / group, count


@triton.jit
def _multiply(
    matrix_ptr: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    source_ptr: tl.tensor,
    target_ptr: tl.tensor,
    SUBTRACT: tl.constexpr,
) -> None:
    """Store matrix @ source [columns, PAGE] in target [rows, PAGE], or take it from what is there."""
    slot = tl.arange(0, PAGE)[None, :]
    tl.debug_barrier()
    for first_row in range(0, rows, CHUNK):
        row = first_row + tl.arange(0, CHUNK)[:, None]
        product = tl.zeros((CHUNK, PAGE), tl.float32)
        for first in tl.range(0, columns, CHUNK, num_stages=1):
            column = first + tl.arange(0, CHUNK)
            matrix_ptrs = matrix_ptr + row * row_stride + column[None, :] * column_stride
            matrix = tl.load(matrix_ptrs, (row < rows) & (column < columns)[None, :], 0.0)
            source = tl.load(source_ptr + column[:, None] * PAGE + slot, (column < columns)[:, None], 0.0)
            product = tl.dot(matrix, source, product, input_precision="ieee")
        if SUBTRACT:
            product = tl.load(target_ptr + row * PAGE + slot, row < rows, 0.0) - product
        tl.store(target_ptr + row * PAGE + slot, product, row < rows)
    tl.debug_barrier()


@triton.jit
def _pack_page(
    tail: tl.tuple,
    page: tl.tensor,
    page_ptr: tl.tensor,
    entry_ptr: tl.tensor,
    constants_ptr: tl.tensor,
    order_ptr: tl.tensor,
    stretch_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    hides_sinks: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    start, stop = tl.maximum(tail.packed, page * PAGE), tl.minimum(tail.due, page * PAGE + PAGE)
    rank = tl.arange(0, SHAPE.dim_block)
    order = tl.load(order_ptr + rank, rank < tail.dim, 0).to(tl.int32)
    mean = tl.zeros((tl.constexpr(SHAPE.dim_block),), tl.float32)
    if SHAPE.centred:
        mean_ptr = page_ptr + field(entry_ptr, "mean")
        if start == page * PAGE:  # after a crop, the page's older tokens depend on the mean it has
            mean = counted_mean(tail, start, stop, SHAPE)
            tl.store(mean_ptr + rank, bfloat16_bits(tl.where(tl.abs(mean) < LARGEST, mean, 0.0)), rank < tail.dim)
        tl.debug_barrier()
        mean = from_bfloat16_bits(tl.load(mean_ptr + order, rank < tail.dim, 0))

    uncoded_ptr, coords_ptr = scratch_ptr, scratch_ptr + SHAPE.dim_block * PAGE  # each [dim_block, PAGE]
    stretch = tl.load(stretch_ptr + rank, rank < tail.dim, 1.0)
    tl.debug_barrier()
    for first in range(0, PAGE, TOKENS):
        slots = first + tl.arange(0, TOKENS)
        positions = page * PAGE + slots
        is_sink = (positions < tail.sinks_stop) & is_real(tail.real, positions)
        coded = (positions >= start) & (positions < stop) & ~is_sink
        residuals = (read_tokens(tail, positions, coded, order, SHAPE) - mean[None, :]) / stretch[None, :]
        tl.store(uncoded_ptr + rank[None, :] * PAGE + slots[:, None], tl.where(coded[:, None], residuals, 0.0))

    segments, slot = field(entry_ptr, "segments"), page_slots()
    present = (page * PAGE + slot >= start) & (page * PAGE + slot < stop)
    for segment in range(segments):
        own_ptr = entry_ptr + segment * ENTRY
        channels, ranks = field(own_ptr, "channels"), field(own_ptr, "rank_count")
        rotation_ptr = constants_ptr + field(own_ptr, "rotation") + field(own_ptr, "first_rank")
        ranks_ptr = uncoded_ptr + field(own_ptr, "first_rank") * PAGE
        _multiply(rotation_ptr, tail.dim, 1, channels, ranks, ranks_ptr, coords_ptr, SUBTRACT=False)
        first_slot, stop_slot = start - page * PAGE, stop - page * PAGE
        encode_segment(own_ptr, constants_ptr, page_ptr, coords_ptr, PAGE, first_slot, stop_slot, SHAPE.any_trellis)
        if SHAPE.any_residual:
            if field(own_ptr, "scaling") == _RESIDUAL:
                norms = token_norms(ranks_ptr + slot, PAGE, present, ranks)
                tl.store(page_ptr + field(own_ptr, "scales") + slot, bfloat16_bits(norms), present)
            elif field(entry_ptr + (segments - 1) * ENTRY, "scaling") == _RESIDUAL:
                _multiply(rotation_ptr, 1, tail.dim, ranks, channels, coords_ptr, ranks_ptr, SUBTRACT=True)
    tl.debug_barrier()
    hidden = hides_sinks & present & (page * PAGE + slot < tail.sinks_stop) & is_real(tail.real, page * PAGE + slot)
    hide(entry_ptr, page_ptr, slot, hidden)


@triton.jit
def _sinks_stop(real: tl.tuple, packed: tl.tensor, due: tl.tensor, free_slots: tl.tensor) -> tl.tensor:
    """Free sink slots go to the first real tokens among those that are due."""
    position = packed
    while (free_slots > 0) & (position < due):
        position = tl.minimum(due, next_real(real, position, due) + 1)
        free_slots -= 1
    return position


@triton.jit
def _keep_sinks(store: tl.tuple, row: tl.tensor, row_stride: tl.tensor, tail: tl.tuple, SHAPE: tl.constexpr) -> None:
    """Copy the sinks out of the tail, for all of the row's heads."""
    used = tl.load(store.counts + row * COUNTS + SINKS)
    position = next_real(tail.real, tail.packed, tail.sinks_stop)
    while position < tail.sinks_stop:
        source_ptr = exact_at(store, row, SHAPE.sink_slots + position % tail.slots, 0, row_stride, SHAPE)
        target_ptr = exact_at(store, row, used, 0, row_stride, SHAPE)
        for first in range(0, SHAPE.heads * SHAPE.channels, 512):
            index = first + tl.arange(0, 512)
            exists = index < SHAPE.heads * SHAPE.channels
            tl.store(target_ptr + index, tl.load(source_ptr + index, exists), exists)
        tl.store(store.sink_positions + row * SHAPE.sink_slots + used, position)
        used += 1
        position = next_real(tail.real, position + 1, tail.sinks_stop)
    tl.debug_barrier()
    tl.store(store.counts + row * COUNTS + SINKS, used)


@triton.jit
def _has_pages(
    table_ptr: tl.tensor,
    first_page: tl.tensor,
    stop_page: tl.tensor,
    table_width: tl.tensor,
    is_ring: tl.tensor,
    page_count: tl.tensor,
) -> tl.tensor:
    missing = 0
    for first in range(first_page, stop_page, PAGE):
        page = first + tl.arange(0, PAGE)
        ids = tl.load(table_ptr + page % tl.maximum(table_width, 1), page < table_width + is_ring * first_page, -1)
        missing += tl.sum(((page < stop_page) & ((ids < 0) | (ids >= page_count))).to(tl.int32))
    return missing == 0


@triton.jit(
    do_not_specialize=[
        *("tokens", "group", "has_real", "real_stride", "real_start", "real_stop", "shares"),
        *("page_count", "page_stride", "tail_slots", "table_width", "window", "granule", "stretched", "fit_tokens"),
        "is_ring",
    ],
    do_not_specialize_on_alignment=["real_ptr"],
)
def pack(
    store: tl.tuple,
    spans_ptr: tl.tensor,
    query_ptr: tl.tensor,
    query_strides: tl.tuple,
    real_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    scale: tl.tensor,
    tokens: tl.tensor,
    group: tl.tensor,
    has_real: tl.tensor,
    real_stride: tl.tensor,
    real_start: tl.tensor,
    real_stop: tl.tensor,
    shares: tl.tensor,
    page_count: tl.tensor,
    page_stride: tl.tensor,
    tail_slots: tl.tensor,
    row_stride: tl.tensor,
    table_width: tl.tensor,
    window: tl.tensor,
    granule: tl.tensor,
    stretched: tl.tensor,
    fit_tokens: tl.tensor,
    is_ring: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """A group of 0 means that there is no query. scratch is [programs, 2, dim_block, PAGE]."""
    program = tl.program_id(0)
    share, side, head = program % shares, program // shares % 2, program // (2 * shares) % SHAPE.heads
    row, entry, first_token, token_count = span_at(spans_ptr, program // (2 * shares * SHAPE.heads), tokens)
    counts_ptr, table_ptr = store.counts + row * COUNTS, store.page_table + row * table_width
    length, packed, fitted = tl.load(counts_ptr + LENGTH), tl.load(counts_ptr + PACKED), tl.load(counts_ptr + FITTED)
    due = tl.maximum(packed, _packable(length, window, granule))
    if ((fitted != 0) & (due == packed)) | (tl.load(counts_ptr + OVERFLOWED) != 0):
        return
    first_page = packed // PAGE
    stop_page = tl.where(due > packed, tl.cdiv(due, PAGE), first_page)
    if not _has_pages(table_ptr, first_page, stop_page, table_width, is_ring, page_count):
        tl.debug_barrier()
        tl.store(counts_ptr + OVERFLOWED, 1)
        return

    real = Real(real_ptr + entry * real_stride, has_real, real_start, real_stop)
    sinks_stop = _sinks_stop(real, packed, due, SHAPE.sink_slots - tl.load(counts_ptr + SINKS))
    first_channel = side * SHAPE.key_dim
    tokens_ptr = exact_at(store, row, SHAPE.sink_slots, head, row_stride, SHAPE) + first_channel
    dim = tl.where(side == KEYS, SHAPE.key_dim, SHAPE.value_dim)
    entry_ptr = first_entry(store, head, side, SHAPE)
    bases = tl.where(field(entry_ptr, "base") == 0, 0, field(entry_ptr, "segments"))
    tail = Tail(tokens_ptr, tail_slots, dim, bases, packed, due, length, sinks_stop, real)
    head_index = row * SHAPE.heads + head
    order_ptr = store.order + head_index * SHAPE.channels + first_channel
    stretch_ptr = store.stretch + head_index * SHAPE.channels + first_channel
    scratch_ptr += program.to(tl.int64) * (2 * SHAPE.dim_block * PAGE)

    fitting = (fitted == 0) & (next_real(real, sinks_stop, due) < due)
    channel = tl.arange(0, SHAPE.dim_block)
    query_energy = tl.where(channel < dim, 1.0, 0.0)
    if (fitted == 0) & (side == KEYS) & (fitting | (share == 0)):
        squares_ptrs = store.query_squares + head_index * SHAPE.key_dim + channel
        squares, count = tl.load(squares_ptrs, channel < SHAPE.key_dim, 0.0), tl.load(store.query_counts + head_index)
        if group > 0:
            newest_ptr = query_ptr + entry * query_strides.batch + (head * group).to(tl.int64) * query_strides.head
            newest_ptr += (first_token + token_count - 1).to(tl.int64) * query_strides.token
            recent = tl.minimum(tl.minimum(token_count, length), _RECENT_QUERIES)
            new_squares, new_count = _query_squares(newest_ptr, query_strides, group, recent, length, real, SHAPE)
            squares += new_squares * (scale * scale)
            count += new_count
        query_energy = squares / tl.maximum(count, 1.0)
        if not fitting:
            tl.debug_barrier()
            tl.store(squares_ptrs, squares, channel < SHAPE.key_dim)
            tl.store(store.query_counts + head_index, count)
    if fitting:
        variance = fit(tail, query_energy, entry_ptr, order_ptr, stretch_ptr, scratch_ptr, stretched, fit_tokens, SHAPE)
        tl.store(store.logit_variance + head_index, variance, side == KEYS)

    for page in range(first_page + share, stop_page, shares):
        _pack_page(
            tail=tail,
            page=page,
            page_ptr=store.pages + tl.load(table_ptr + page % table_width).to(tl.int64) * page_stride,
            entry_ptr=entry_ptr,
            constants_ptr=store.constants,
            order_ptr=order_ptr,
            stretch_ptr=stretch_ptr,
            scratch_ptr=scratch_ptr,
            hides_sinks=side == KEYS,
            SHAPE=SHAPE,
        )
    if due > packed:  # noqa: SIM102 (Triton evaluates both sides of `and`)
        if is_last_program(counts_ptr, 2 * shares * SHAPE.heads):
            _keep_sinks(store, row, row_stride, tail, SHAPE)
            tl.store(counts_ptr + FITTED, 1, fitting)
            tl.store(counts_ptr + PACKED, due)
