"""Encoding, decoding and inner products of plain strips, outside any store."""

from typing import NamedTuple

from ..format import PAGE
from .encode import Coords, encode_segment
from .loops import Operands
from .memory import Bytes, Floats, Ints, Longs, Words, offset, reader, stack_floats
from .numbers import round_query
from .products import Product, run_product
from .runtime import Kernel, next_task
from .views import read_entry


class EncodeCall(NamedTuple):
    pages: Words
    page_words: int
    constants: Floats
    entries: Ints
    segment: int
    coords: Floats  # [channels, tokens]
    stride: int
    start: int
    tokens: int


class ProductCall(NamedTuple):
    """One inner loop over the same segment of many strips. Strides are from strip to strip."""

    product: Product
    strips: int
    codes: Words
    codes_stride: int
    scales: Words
    scales_stride: int
    levels: Floats
    streams: int
    queries: int
    given: Floats
    result: Floats
    result_stride: int


_read_encode_call, _read_product_call = reader(EncodeCall), reader(ProductCall)


@Kernel
def encode(arguments: Bytes, progress: Longs, thread: int) -> None:
    call = _read_encode_call(arguments, 0)
    entry, stop = read_entry(call.entries, call.segment), call.start + call.tokens
    while True:
        page = call.start // PAGE + next_task(progress)
        if page * PAGE >= stop:
            return
        coords = Coords(
            data=offset(call.coords, page * PAGE - call.start),
            stride=call.stride,
            first=max(0, call.start - page * PAGE),
            stop=min(PAGE, stop - page * PAGE),
        )
        encode_segment(entry, call.constants, coords, offset(call.pages, page * call.page_words))


_STRIPS_A_TASK = 8


@Kernel
def products(arguments: Bytes, progress: Longs, thread: int) -> None:
    call = _read_product_call(arguments, 0)
    rounding, channels = call.product.rounding, 2 * call.streams
    rounded = stack_floats(call.queries * channels)
    if rounding.per_word:
        for query in range(call.queries):
            round_query(offset(call.given, query * channels), channels, rounding, offset(rounded, query * channels))
    while True:
        first = next_task(progress) * _STRIPS_A_TASK
        if first >= call.strips:
            return
        for strip in range(first, min(call.strips, first + _STRIPS_A_TASK)):
            operands = Operands(
                codes=offset(call.codes, strip * call.codes_stride),
                next_codes=offset(call.codes, (strip + 1) * call.codes_stride),
                scales=offset(call.scales, strip * call.scales_stride),
                levels=call.levels,
                streams=call.streams,
                given=rounded if rounding.per_word else call.given,
                result=offset(call.result, strip * call.result_stride),
            )
            run_product(call.product.address, operands)
