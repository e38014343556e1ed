"""A store and tensors as the CPU kernels see them, and reading their elements."""

from typing import Any, NamedTuple

import torch
from numba import float32, int64, types, uint16, uint32
from torch import Tensor

from ..calls import Span, Spans
from ..format import PAGE
from ..plan import Entry
from ..store import Count, Store
from .memory import (
    Bytes,
    Floats,
    Ints,
    Words,
    as_doubles,
    as_floats,
    as_words,
    bits_of_float,
    exists,
    float_from_bits,
    offset,
    reader,
    to_bytes,
)
from .runtime import helper, inlined

FLOAT32, BFLOAT16, FLOAT16, FLOAT64, BOOL, ABSENT = range(6)
_KINDS = {
    torch.float32: FLOAT32,
    torch.bfloat16: BFLOAT16,
    torch.float16: FLOAT16,
    torch.float64: FLOAT64,
    torch.bool: BOOL,
}
COUNTS = len(Count)
LENGTH, PACKED, SINKS = int(Count.LENGTH), int(Count.PACKED), int(Count.SINKS)
FITTED, OVERFLOWED = int(Count.FITTED), int(Count.OVERFLOWED)


class StoreView(NamedTuple):
    """The fields of a Store, its Rows and its Policy, under their own names."""

    pages: Words
    constants: Floats
    entries: Ints
    counts: Ints
    page_table: Ints
    sink_positions: Ints
    exact: Bytes
    order: Words
    stretch: Floats
    query_squares: Floats
    query_counts: Floats
    logit_variance: Floats
    exact_kind: int
    exact_itemsize: int
    page_count: int
    page_stride: int
    row_stride: int
    most_segments: int
    heads: int
    key_dim: int
    value_dim: int
    sink_slots: int
    tail_slots: int
    table_width: int
    window: int
    granule: int
    stretched: int
    fit_tokens: int
    max_length: int
    is_ring: int


class TensorView(NamedTuple):
    """A tensor [batch, heads, tokens, size], with the last axis contiguous. Strides are in bytes."""

    data: Bytes
    kind: int
    batch_stride: int
    head_stride: int
    token_stride: int
    heads: int
    size: int


class BatchView(NamedTuple):
    table: Ints  # of the Spans; null when entry i is row i
    spans: int
    tokens: int  # along the token axis


def store_view(store: Store) -> Any:
    if "numba" not in store.launch_arguments:
        view = StoreView(
            pages=store.pool.pages.data_ptr(),
            constants=store.pool.codebook.constants.data_ptr(),
            entries=store.pool.codebook.entries.data_ptr(),
            **{name: tensor.data_ptr() for name, tensor in store.rows._asdict().items()},
            exact_kind=_KINDS[store.dtype],
            exact_itemsize=store.dtype.itemsize,
            page_count=len(store.pool.pages),
            page_stride=store.page_stride,
            row_stride=store.row_stride,
            most_segments=store.plan.most_segments,
            heads=store.heads,
            key_dim=store.key_dim,
            value_dim=store.value_dim,
            sink_slots=store.sink_slots,
            tail_slots=store.tail_slots,
            table_width=store.table_width,
            **store.policy._asdict(),
        )
        store.launch_arguments["numba"] = to_bytes(view)
    return store.launch_arguments["numba"]


_NO_TENSOR = to_bytes(TensorView(data=0, kind=ABSENT, batch_stride=0, head_stride=0, token_stride=0, heads=0, size=0))


def tensor_view(tensor: Tensor | None) -> Any:
    if tensor is None:
        return _NO_TENSOR
    dtype = tensor.dtype
    batch_stride, head_stride, token_stride, _ = tensor.stride()
    _, heads, _, size = tensor.shape
    view = TensorView(
        data=tensor.data_ptr(),
        kind=_KINDS[dtype],
        batch_stride=batch_stride * dtype.itemsize,
        head_stride=head_stride * dtype.itemsize,
        token_stride=token_stride * dtype.itemsize,
        heads=heads,
        size=size,
    )
    return to_bytes(view)


def batch_view(store: Store, spans: Spans | None, tokens: int) -> Any:
    """Each call fills in the table's address."""
    return to_bytes(BatchView(table=0, spans=len(spans.rows) if spans else store.row_count, tokens=tokens))


read_entry = reader(Entry, integer=types.int32)


@inlined
def span_at(batch: BatchView, index: int) -> Span:
    if not exists(batch.table):
        return Span(row=index, entry=index, first=int64(0), tokens=batch.tokens)
    fields = _read_span(batch.table, index)
    return Span(
        row=int64(fields.row), entry=int64(fields.entry), first=int64(fields.first), tokens=int64(fields.tokens)
    )


_read_span = reader(Span, integer=types.int32)


@inlined
def token_at(tensor: TensorView, entry: int, head: int, token: int) -> Bytes:
    return offset(tensor.data, entry * tensor.batch_stride + head * tensor.head_stride + token * tensor.token_stride)


@inlined
def page_id(store: StoreView, row: int, position: int) -> int:
    return store.page_table[row * store.table_width + position // PAGE % store.table_width]


@inlined
def exact_at(store: StoreView, row: int, slot: int, head: int, channel: int) -> Bytes:
    element = row * store.row_stride + (slot * store.heads + head) * (store.key_dim + store.value_dim) + channel
    return offset(store.exact, element * store.exact_itemsize)


@inlined
def from_bfloat16(bits: int) -> float:
    return float_from_bits(uint32(bits) << uint32(16))


@inlined
def to_bfloat16(value: float) -> int:
    bits = bits_of_float(value)
    rounded = uint16((bits + uint32(0x7FFF) + ((bits >> uint32(16)) & uint32(1))) >> uint32(16))
    return rounded if value == value else uint16(0x7FC0)


@inlined
def _from_float16(bits: int) -> float:
    size = uint32(uint32(bits) & uint32(0x7FFF)) << uint32(13)
    # Spelled out, since LLVM's own conversion needs a runtime symbol that Numba lacks on CPUs without F16C.
    value = float_from_bits(size + uint32(112 << 23))
    if size < uint32(1 << 23):
        value = float32(uint32(size >> uint32(13))) * float32(2.0**-24)
    if size >= uint32(31 << 23):
        value = float_from_bits(size | uint32(255 << 23))
    return -value if bits & 0x8000 else value


@helper
def _convert(data: Bytes, kind: int, count: int, floats: Floats) -> None:
    if kind == BFLOAT16:
        for index in range(count):
            floats[index] = from_bfloat16(as_words(data)[index])
    elif kind == FLOAT16:
        for index in range(count):
            floats[index] = _from_float16(as_words(data)[index])
    else:
        for index in range(count):
            floats[index] = as_doubles(data)[index]


@inlined
def floats_at(data: Bytes, kind: int, count: int, spare: Floats) -> Floats:
    """`count` elements as float32: where they are, or converted into `spare`."""
    if kind == FLOAT32:
        return as_floats(data)
    _convert(data, kind, count, spare)
    return spare


@inlined
def fill(target: Floats, count: int, value: float) -> None:
    for index in range(count):
        target[index] = value


@inlined
def add_scaled(target: Floats, weight: float, source: Floats, count: int) -> None:
    for index in range(count):
        target[index] += weight * source[index]
