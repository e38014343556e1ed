"""Choosing and compiling the inner loops. Kernels reach them through their addresses."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
from llvmlite import ir
from numba import types

from ..format import KEYS, Segment
from ..once import once
from . import float_loops, instruction_sets, integer_loops
from .loops import Loop, Operands
from .memory import numba_type, operation
from .private import cgutils
from .runtime import compile_cached

_LOOPS: dict[str, Callable[[Loop], None]] = {
    "float_scores": float_loops.add_scores,
    "float_weighted": float_loops.add_weighted,
    "unpack": float_loops.unpack,
    "integer_scores": integer_loops.add_scores,
    "integer_weighted": integer_loops.add_weighted,
    "only_products": integer_loops.only_products,
}
_NAMES = {loop: name for name, loop in _LOOPS.items()}
_OPERANDS = numba_type(Operands)


class Product(NamedTuple):
    """Attention's inner loop for one segment."""

    address: int
    top_number: int  # 0 for a loop in floats


def emit_loop(builder: Any, pointer: Any, variant: str) -> None:
    """The body of a loop whose Operands lie at the pointer."""
    name, instructions, width, curve, trellis, queries = variant.split("-")
    operands = Operands(*cgutils.unpack_tuple(builder, builder.load(pointer)))
    segment = Segment(channels=0, width=int(width), curve=int(curve), trellis=bool(int(trellis)))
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


def product_for(segment: Segment, side: int, queries: int) -> Product:
    instructions, top_number = instruction_sets.best(), integer_loops.top_number(segment, side)
    if instructions is None or not top_number:
        loop = float_loops.add_scores if side == KEYS else float_loops.add_weighted
        return Product(address=address_of(variant_of(loop, segment, queries)), top_number=0)
    loop = integer_loops.add_scores if side == KEYS else integer_loops.add_weighted
    return Product(address=address_of(variant_of(loop, segment, queries, instructions.name)), top_number=top_number)


@operation(types.void, types.int64, _OPERANDS)
def run_product(builder: Any, address: Any, operands: Any) -> None:
    stored = cgutils.alloca_once_value(builder, operands)
    builder.call(builder.inttoptr(address, ir.FunctionType(ir.VoidType(), [stored.type]).as_pointer()), [stored])
