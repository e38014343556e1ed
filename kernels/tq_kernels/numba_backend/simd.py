"""A vector of LANES floats for Numba, and raw views of torch's memory.

LLVM lowers the vector to whatever the CPU has (one AVX-512 register, two AVX2, four NEON). Its auto-vectorizer
cannot keep several accumulators in registers across a loop, which is where the kernels' speed comes from.
Arguments named `array, index` mean the LANES elements from that flat index on; nothing is bounds-checked.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from ..format import LANES

_INT16, _INT32, _FLOAT = ir.IntType(16), ir.IntType(32), ir.FloatType()
_WORDS, _INTS, _FLOATS = (ir.VectorType(element, LANES) for element in (_INT16, _INT32, _FLOAT))
_PAIRS = ir.VectorType(_INT32, LANES // 2)
_EVENS_FIRST = [*range(0, LANES, 2), *range(1, LANES, 2)]
_EXP2_SERIES = (1.535336e-4, 1.339887e-3, 9.618437e-3, 5.550332e-2, 2.402265e-1, 6.931472e-1, 1.0)


class _VectorType(types.Type):
    pass


vector = _VectorType("tq_vector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _FLOATS)


def _operation(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make a Numba intrinsic of `emit(builder, *operands)`. A parameter of None is an array, passed as its pointer."""

    def define(emit: Callable[..., Any]) -> Any:
        def resolve(*given: Any) -> Any:
            def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
                operands = [
                    context.make_array(kind)(context, builder, value).data if isinstance(kind, types.Array) else value
                    for kind, value in zip(signature.args, values, strict=True)
                ]
                emitted = emit(builder, *operands)
                return context.get_dummy_value() if result is types.void else emitted

            return result(*(wanted or kind for wanted, kind in zip(parameters, given, strict=True))), generate

        # Numba reads the arity from the Python signature, and would pack *args into a tuple.
        typers = (
            lambda context, a: resolve(a),
            lambda context, a, b: resolve(a, b),
            lambda context, a, b, c: resolve(a, b, c),
            lambda context, a, b, c, d: resolve(a, b, c, d),
            lambda context, a, b, c, d, e: resolve(a, b, c, d, e),
        )
        return intrinsic(typers[len(parameters) - 1])

    return define


def _splat(builder: Any, scalar: Any) -> Any:
    first = builder.insert_element(ir.VectorType(scalar.type, LANES)(ir.Undefined), scalar, _INT32(0))
    return builder.shuffle_vector(first, first, _INTS([0] * LANES))


def _floats(value: float) -> Any:
    return _FLOATS([value] * LANES)


def _call(builder: Any, name: str, *operands: Any) -> Any:
    kind = ir.FunctionType(_FLOATS, [_FLOATS] * len(operands))
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{LANES}f32"), operands)


def _load(builder: Any, pointer: Any, index: Any, kind: Any) -> Any:
    return builder.load(builder.bitcast(builder.gep(pointer, [index]), kind.as_pointer()), align=2)


@_operation(vector, types.float32)
def splat(builder: Any, scalar: Any) -> Any:
    return _splat(builder, scalar)


@_operation(vector, None, types.intp)
def load(builder: Any, array: Any, index: Any) -> Any:
    return _load(builder, array, index, _FLOATS)


@_operation(vector, None, types.intp)
def load_bfloat16(builder: Any, array: Any, index: Any) -> Any:
    widened = builder.zext(_load(builder, array, index, _WORDS), _INTS)
    return builder.bitcast(builder.shl(widened, _INTS([16] * LANES)), _FLOATS)


@_operation(types.void, None, types.intp, vector)
def store(builder: Any, array: Any, index: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(builder.gep(array, [index]), _FLOATS.as_pointer()), align=4)


@_operation(vector, vector, vector)
def add(builder: Any, left: Any, right: Any) -> Any:
    return builder.fadd(left, right)


@_operation(vector, vector, vector)
def multiply(builder: Any, left: Any, right: Any) -> Any:
    return builder.fmul(left, right)


@_operation(vector, vector, vector, vector)
def multiply_add(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    return _call(builder, "fmuladd", left, right, addend)


@_operation(vector, vector, vector)
def maximum(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


@_operation(vector, vector, vector)
def hide_where_negative(builder: Any, scores: Any, flags: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", flags, _floats(0.0)), _floats(float("-inf")), scores)


@_operation(vector, vector)
def exp2(builder: Any, power: Any) -> Any:
    """2^power for power <= 0: exactly zero from -127 down, and NaN stays NaN."""
    power = builder.select(builder.fcmp_ordered("<", power, _floats(-127.0)), _floats(-127.0), power)
    whole = _call(builder, "rint", power)
    fraction = builder.fsub(power, whole)
    series = _floats(_EXP2_SERIES[0])
    for coefficient in _EXP2_SERIES[1:]:
        series = _call(builder, "fmuladd", series, fraction, _floats(coefficient))
    # Adding 1.5 · 2^23 leaves the biased exponent in the low mantissa bits.
    exponent = builder.bitcast(builder.fadd(whole, _floats(1.5 * 2**23 + 127)), _INTS)
    return builder.fmul(series, builder.bitcast(builder.shl(exponent, _INTS([23] * LANES)), _FLOATS))


def _fields(builder: Any, words: Any, mask: Any) -> Any:
    """words & mask as floats, the even lanes first: in that order, widening needs no shuffle."""
    pairs = builder.bitcast(words, _PAIRS)
    both = builder.shuffle_vector(pairs, builder.lshr(pairs, _PAIRS([16] * (LANES // 2))), _INTS(list(range(LANES))))
    return builder.sitofp(builder.and_(both, _splat(builder, mask)), _FLOATS)


@_operation(vector, None, types.intp, types.uint32)
def masked_words(builder: Any, words: Any, index: Any, mask: Any) -> Any:
    return _fields(builder, _load(builder, words, index, _WORDS), mask)


@_operation(vector, None, types.intp, types.intp, types.uint16, types.uint32)
def straddling_codes(builder: Any, words: Any, low: Any, high: Any, shift: Any, mask: Any) -> Any:
    """Codes that start `shift` bits into the words at `low`, and run on into those at `high`."""
    first = builder.lshr(_load(builder, words, low, _WORDS), _splat(builder, shift))
    rest = builder.shl(_load(builder, words, high, _WORDS), _splat(builder, builder.sub(_INT16(16), shift)))
    return _fields(builder, builder.or_(first, rest), mask)


@_operation(vector, vector)
def evens_first(builder: Any, lanes: Any) -> Any:
    return builder.shuffle_vector(lanes, lanes, _INTS(_EVENS_FIRST))


@_operation(vector, vector)
def in_order(builder: Any, lanes: Any) -> Any:
    """Undoes `evens_first`."""
    return builder.shuffle_vector(lanes, lanes, _INTS([_EVENS_FIRST.index(lane) for lane in range(LANES)]))


@_operation(vector, vector)
def bend(builder: Any, steps: Any) -> Any:
    """u · (1 + |u|)."""
    return _call(builder, "fmuladd", steps, _call(builder, "fabs", steps), steps)


@_operation(vector, None, vector)
def look_up(builder: Any, table: Any, codes: Any) -> Any:
    indices = builder.fptosi(codes, _INTS)
    found = _FLOATS(ir.Undefined)
    for lane in map(_INT32, range(LANES)):
        level = builder.load(builder.gep(table, [builder.extract_element(indices, lane)]))
        found = builder.insert_element(found, level, lane)
    return found


@_operation(types.float32, types.uint32)
def float_from_bits(builder: Any, bits: Any) -> Any:
    return builder.bitcast(bits, _FLOAT)


@_operation(types.uint32, types.float32)
def bits_of_float(builder: Any, value: Any) -> Any:
    return builder.bitcast(value, _INT32)


@_operation(types.voidptr, types.intp)
def pointer(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, cgutils.voidptr_t)
