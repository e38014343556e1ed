"""Explicit vectors, written as LLVM instructions.

LLVM lowers a vector to whatever the CPU has: 16 floats are one AVX-512 register, two AVX2 or four NEON. Its
auto-vectorizer cannot keep several accumulators in registers across a loop, which is where the speed comes from.
"""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import types

from ..format import LANES, PAGE
from .memory import operation
from .private import cgutils

INT8, INT16, INT32, INT64, FLOAT = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
LINE_BYTES = 64  # of the processor's caches
_EXP2_SERIES = (1.3264742e-3, 9.671518e-3, 5.5507338e-2, 2.4022242e-1, 6.9314698e-1, 1.0)  # within 1e-7 on ±0.5
_IN_ORDER = ("nsz",)  # Numba lets LLVM reorder any operation that has no flags of its own


def vector(element: Any, lanes: int = LANES) -> Any:
    return ir.VectorType(element, lanes)


def constant(element: Any, value: float, lanes: int = LANES) -> Any:
    return vector(element, lanes)([value] * lanes)


class Emitter:
    """Each method emits instructions, and returns the value that they make."""

    def __init__(self, builder: Any) -> None:
        self.builder = builder

    def at(self, pointer: Any, index: Any) -> Any:
        return self.builder.gep(pointer, [INT64(index) if isinstance(index, int) else index])

    def load(self, pointer: Any, index: Any, kind: Any) -> Any:
        return self.builder.load(self.builder.bitcast(self.at(pointer, index), kind.as_pointer()), align=1)

    def store(self, pointer: Any, index: Any, value: Any) -> None:
        self.builder.store(value, self.builder.bitcast(self.at(pointer, index), value.type.as_pointer()), align=1)

    def prefetch(self, pointer: Any, index: Any) -> None:
        """Fetch a line for reading, into the second-level cache."""
        address = self.builder.bitcast(self.at(pointer, index), INT8.as_pointer())
        self.intrinsic("prefetch.p0", ir.VoidType(), address, INT32(0), INT32(2), INT32(1))

    def load_bfloat16(self, pointer: Any, index: Any) -> Any:
        widened = self.builder.zext(self.load(pointer, index, vector(INT16)), vector(INT32))
        return self.builder.bitcast(self.builder.shl(widened, constant(INT32, 16)), vector(FLOAT))

    def shuffle(self, lanes: Any, order: Sequence[int], more: Any = None) -> Any:
        """Pick lanes. `order` indexes `lanes`, and then `more`."""
        return self.builder.shuffle_vector(lanes, more or lanes, vector(INT32, len(order))(list(order)))

    def splat(self, scalar: Any, lanes: int = LANES) -> Any:
        first = self.builder.insert_element(vector(scalar.type)(ir.Undefined), scalar, INT32(0))
        return self.shuffle(first, [0] * lanes)

    def intrinsic(self, name: str, result: Any, *operands: Any) -> Any:
        signature = ir.FunctionType(result, [operand.type for operand in operands])
        function = cgutils.get_or_insert_function(self.builder.module, signature, f"llvm.{name}")
        return self.builder.call(function, operands)

    def call(self, name: str, *operands: Any) -> Any:
        """One of LLVM's own functions, whose operands and result have one type."""
        kind = operands[0].type
        return self.intrinsic(f"{name}.v{kind.count}{kind.element.intrinsic_name}", kind, *operands)

    def multiply_add(self, left: Any, right: Any, addend: Any) -> Any:
        return self.call("fmuladd", left, right, addend)

    def larger(self, left: Any, right: Any) -> Any:
        """The larger in each lane, and `right` where either is NaN."""
        return self.builder.select(self.builder.fcmp_ordered(">", left, right), left, right)

    def halves(self, lanes: Any) -> tuple[Any, Any]:
        count = lanes.type.count
        return self.shuffle(lanes, range(count // 2)), self.shuffle(lanes, range(count // 2, count))

    def reduce(self, combine: Any, lanes: Any) -> Any:
        while lanes.type.count > 1:
            lanes = combine(*self.halves(lanes))
        return self.builder.extract_element(lanes, INT32(0))

    def exp2(self, power: Any) -> Any:
        """2^power for power <= 0: exactly zero from -127 down, and NaN stays NaN."""
        builder, lanes = self.builder, power.type.count
        power = self.larger(constant(FLOAT, -127.0, lanes), power)
        # Adding 1.5 · 2^23 rounds to a whole number, and leaves the biased exponent in the low mantissa bits.
        bias = constant(FLOAT, 1.5 * 2**23 + 127, lanes)
        whole = builder.fadd(power, bias, flags=_IN_ORDER)
        fraction = builder.fsub(power, builder.fsub(whole, bias, flags=_IN_ORDER), flags=_IN_ORDER)
        series = constant(FLOAT, _EXP2_SERIES[0], lanes)
        for coefficient in _EXP2_SERIES[1:]:
            series = self.multiply_add(series, fraction, constant(FLOAT, coefficient, lanes))
        exponent = builder.shl(builder.bitcast(whole, vector(INT32, lanes)), constant(INT32, 23, lanes))
        return builder.fmul(series, builder.bitcast(exponent, power.type))


@operation(types.float32, None, types.float32)
def highest(builder: Any, scores: Any, lowest: Any) -> Any:
    """The largest of `lowest` and PAGE scores, NaN aside."""
    emit = Emitter(builder)
    peaks = emit.splat(lowest)
    for slot in range(0, PAGE, LANES):
        peaks = emit.larger(emit.load(scores, slot, vector(FLOAT)), peaks)
    return emit.reduce(emit.larger, peaks)


@operation(types.float32, None, types.float32)
def exponentiate(builder: Any, scores: Any, peak: Any) -> Any:
    """Replace PAGE scores by 2^(score - peak), and return their sum."""
    emit = Emitter(builder)
    total = constant(FLOAT, 0.0)
    for slot in range(0, PAGE, LANES):
        weights = emit.exp2(builder.fsub(emit.load(scores, slot, vector(FLOAT)), emit.splat(peak)))
        emit.store(scores, slot, weights)
        total = builder.fadd(total, weights)
    return emit.reduce(builder.fadd, total)


@operation(types.void, None, types.intp)
def prefetch(builder: Any, pointer: Any, index: Any) -> None:
    Emitter(builder).prefetch(pointer, index)
