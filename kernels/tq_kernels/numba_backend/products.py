"""Choosing and compiling the inner loops. Kernels reach them through their addresses."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
from llvmlite import ir
from numba import types

from ..format import KEYS, Segment
from ..once import once
from . import float_loops, integer_loops
from .loops import Loop, Operands
from .memory import numba_type, operation
from .private import cgutils, cpu_features
from .runtime import compile_cached

_LOOPS: dict[str, Callable[[Loop], None]] = {
    "float_scores": float_loops.add_scores,
    "float_weighted": float_loops.add_weighted,
    "unpack": float_loops.unpack,
    "integer_scores": integer_loops.add_scores,
    "integer_weighted": integer_loops.add_weighted,
}
_NAMES = {loop: name for name, loop in _LOOPS.items()}
_OPERANDS = numba_type(Operands)


class Product(NamedTuple):
    """Attention's inner loop for one segment."""

    address: int
    top_number: int  # 0 for a loop in floats


@numba.extending.intrinsic(prefer_literal=True)
def _emit_loop(typing_context: Any, operands: Any, name: Any, width: Any, curve: Any, queries: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        fields = Operands(*cgutils.unpack_tuple(builder, builder.load(values[0])))
        loop = Loop(builder, fields, width.literal_value, curve.literal_value, queries.literal_value)
        _LOOPS[name.literal_value](loop)
        return context.get_dummy_value()

    return types.void(operands, name, width, curve, queries), generate


@once
def _compiled(name: str, width: int, curve: int, queries: int) -> Any:
    def product(operands: Any) -> None:
        _emit_loop(operands, name, width, curve, queries)

    compiler = functools.partial(numba.cfunc, types.void(types.CPointer(_OPERANDS)))
    return compile_cached(compiler, product, f"_{name}_{width}_{curve}_{queries}")


def address_of(loop: Callable[[Loop], None], segment: Segment, queries: int = 1) -> int:
    return int(_compiled(_NAMES[loop], segment.width, segment.curve, queries).address)


def has_avx2() -> bool:
    return "+avx2" in cpu_features()


def product_for(segment: Segment, side: int, queries: int) -> Product:
    top_number = integer_loops.top_number(segment) if has_avx2() else 0
    loops = integer_loops if top_number else float_loops
    loop = loops.add_scores if side == KEYS else loops.add_weighted
    return Product(address=address_of(loop, segment, queries), top_number=top_number)


@operation(types.void, types.int64, _OPERANDS)
def run_product(builder: Any, address: Any, operands: Any) -> None:
    stored = cgutils.alloca_once_value(builder, operands)
    builder.call(builder.inttoptr(address, ir.FunctionType(ir.VoidType(), [stored.type]).as_pointer()), [stored])
