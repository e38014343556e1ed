"""Choosing and compiling the inner loops. Kernels reach them through their addresses."""

import ctypes
import functools
import itertools
import statistics
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numba
from llvmlite import ir
from numba import types

from ..format import KEYS, Codec, Scaling, Segment, Trellis
from ..once import Once, once
from ..plan import Plan
from . import float_loops, instruction_sets, integer_loops, tile_loops
from .instruction_sets import InstructionSet
from .loops import Loop, Operands
from .memory import numba_type, operation, to_bytes
from .numbers import UNROUNDED, Rounding, can_take, rounding_of
from .private import cgutils
from .runtime import compile_cached
from .simd import LINE_BYTES

_LOOPS: dict[str, Callable[[Loop], None]] = {
    "float_scores": float_loops.add_scores,
    "float_weighted": float_loops.add_weighted,
    "unpack": float_loops.unpack,
    "integer_scores": integer_loops.add_scores,
    "integer_weighted": integer_loops.add_weighted,
    "tile_scores": tile_loops.tile_scores,
    "tile_sums": tile_loops.tile_sums,
    "only_products": integer_loops.only_products,
}
_NAMES = {loop: name for name, loop in _LOOPS.items()}
_OPERANDS = numba_type(Operands)
_tables = Once()


class Product(NamedTuple):
    """Attention's inner loop for one segment."""

    address: int
    rounding: Rounding


def emit_loop(builder: Any, pointer: Any, variant: str) -> None:
    """The body of a loop whose Operands lie at the pointer."""
    name, instructions, width, curve, trellis, queries = variant.split("-")
    operands = Operands(*cgutils.unpack_tuple(builder, builder.load(pointer)))
    segment = Segment(channels=0, width=int(width), curve=int(curve), trellis=Trellis(int(trellis)))
    builder.function.attributes.alignstack = LINE_BYTES  # or each vector that spills would straddle two lines
    _LOOPS[name](Loop(builder, operands, segment, int(queries), instruction_sets.BY_NAME.get(instructions)))


@numba.extending.intrinsic(prefer_literal=True)
def _loop(typing_context: Any, operands: Any, variant: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        emit_loop(builder, values[0], variant.literal_value)
        return context.get_dummy_value()

    return types.void(operands, variant), generate


@once
def _compiled(variant: str) -> Any:
    def product(operands: Any) -> None:
        _loop(operands, variant)

    compiler = functools.partial(numba.cfunc, types.void(types.CPointer(_OPERANDS)))
    return compile_cached(compiler, product, f"_{variant}")


def variant_of(loop: Callable[[Loop], None], segment: Segment, queries: int, instructions: str = "any") -> str:
    """All that a loop is generated for, as text: Numba takes that as a constant, and it names the file on disk."""
    return f"{_NAMES[loop]}-{instructions}-{segment.width}-{segment.curve}-{segment.trellis:d}-{queries}"


def address_of(variant: str) -> int:
    return int(_compiled(variant).address)


def instructions_for(segment: Segment, side: int, *, in_bytes: bool) -> InstructionSet | None:
    """The fastest that can take the segment, with bytes allowed or not. None where it is taken in floats."""
    allowed = (candidate for candidate in instruction_sets.available() if in_bytes or candidate.per_word == 1)
    return next((candidate for candidate in allowed if can_take(candidate, segment, side)), None)


def unrounded(variant: str) -> Any:
    """The Product of a loop that takes what it is given as it is."""
    return to_bytes(Product(address=address_of(variant), rounding=to_bytes(UNROUNDED)))


def fastest(segment: Segment, side: int, queries: int, *, in_bytes: bool) -> Any:
    """A Product, as its bytes."""
    instructions = instructions_for(segment, side, in_bytes=in_bytes)
    if instructions is None:
        loop = float_loops.add_scores if side == KEYS else float_loops.add_weighted
        return unrounded(variant_of(loop, segment, queries))
    loop = integer_loops.add_scores if side == KEYS else integer_loops.add_weighted
    address = address_of(variant_of(loop, segment, queries, instructions.name))
    return to_bytes(Product(address=address, rounding=to_bytes(rounding_of(segment, instructions))))


def _table_address(key: Hashable, plan: Plan, product_for: Callable[[Segment, int], Any]) -> int:
    def build() -> Any:
        records = b""
        for strip, index in itertools.product(range(len(plan.strips)), range(plan.most_segments)):
            segments = plan.codec(strip).segments
            records += product_for(segments[min(index, len(segments) - 1)], strip % 2)
        return ctypes.create_string_buffer(records)

    return ctypes.addressof(_tables.built((plan, key), build))


def table_address(plan: Plan, queries: int, *, in_bytes: bool) -> int:
    """The address of a Product for each of the plan's entries."""
    return _table_address((queries, in_bytes), plan, functools.partial(fastest, queries=queries, in_bytes=in_bytes))


def unpackers_address(plan: Plan) -> int:
    """The address of a Product for each of the plan's entries, which writes its coords."""
    return _table_address("unpack", plan, lambda segment, side: unrounded(variant_of(float_loops.unpack, segment, 1)))


def _bears_bytes(codec: Codec) -> bool:
    """Whether its own error is far above that of rounding its coords to bytes."""
    widths = [segment.level_width for segment in codec.segments]
    mean = statistics.fmean(widths, [segment.channels for segment in codec.segments])
    return all(segment.curve for segment in codec.segments) and (max(widths) <= 5 or mean <= 4.5)


def tile_instructions(plan: Plan) -> InstructionSet | None:
    """What multiplies a long row's pages with a tile of queries. None where rounding them again would show."""
    segments = [segment for codec in plan.codecs for segment in codec.segments]
    if any(segment.curve and segment.scaling is Scaling.RESIDUAL for segment in segments):
        return None
    in_bytes = all(map(_bears_bytes, plan.codecs))  # but not with AVX2, whose products of whole bytes would saturate
    usable = (
        found for found in instruction_sets.available() if found.per_word == 1 or (in_bytes and found.words == 32)
    )
    return next(usable, None)


@operation(types.void, types.int64, _OPERANDS)
def run_product(builder: Any, address: Any, operands: Any) -> None:
    stored = cgutils.alloca_once_value(builder, operands)
    builder.call(builder.inttoptr(address, ir.FunctionType(ir.VoidType(), [stored.type]).as_pointer()), [stored])
