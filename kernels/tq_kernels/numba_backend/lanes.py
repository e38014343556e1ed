"""A vector type for Numba, so that a kernel can say in plain Python what stays in registers.

Its lanes are float32, int32 or boolean. Operators work lane by lane, and a scalar stands for that value in every lane.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from ..format import LANES
from .memory import operation
from .simd import FLOAT, INT32, Emitter, vector

Lanes = Any
_ELEMENTS = {types.float32: FLOAT, types.int32: INT32, types.boolean: ir.IntType(1)}


class LanesType(types.Type):
    def __init__(self, element: Any, count: int = LANES) -> None:
        self.element, self.count = element, count
        super().__init__(f"{count} x {element}")


@register_model(LanesType)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: LanesType) -> None:
        super().__init__(manager, kind, vector(_ELEMENTS[kind.element], kind.count))


_FLOATS, _INTS = LanesType(types.float32), LanesType(types.int32)


def _as_lanes(context: Any, builder: Any, value: Any, given: Any, wanted: LanesType) -> Any:
    if isinstance(given, LanesType):
        return value
    return Emitter(builder).splat(context.cast(builder, value, given, wanted.element), wanted.count)


def _first_lanes(*kinds: Any) -> Any:
    return next((kind for kind in kinds if isinstance(kind, LanesType)), None)


def _define(functions: tuple[Any, ...], *, floats: str = "", ints: str = "", comparison: str = "") -> None:
    """Define operators on lanes, by the names of the builder's methods, or by the sign of a comparison."""

    def result(left: Any, right: Any) -> Any:
        kind = _first_lanes(left, right)
        return LanesType(types.boolean, kind.count) if kind and comparison else kind

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = _first_lanes(*signature.args)
        left, right = (
            _as_lanes(context, builder, *operand, kind) for operand in zip(values, signature.args, strict=True)
        )
        if comparison:
            compare = builder.fcmp_ordered if kind.element == types.float32 else builder.icmp_signed
            return compare(comparison, left, right)
        return getattr(builder, floats if kind.element == types.float32 else ints)(left, right)

    for function in functions:
        type_callable(function)(lambda context: result)
        for operands in ((LanesType, LanesType), (LanesType, types.Number), (types.Number, LanesType)):
            lower_builtin(function, *operands)(generate)


_define((operator.add, operator.iadd), floats="fadd", ints="add")
_define((operator.sub,), floats="fsub", ints="sub")
_define((operator.mul,), floats="fmul", ints="mul")
_define((operator.truediv,), floats="fdiv")
_define((operator.and_,), ints="and_")
_define((operator.or_, operator.ior), ints="or_")
_define((operator.xor,), ints="xor")
_define((operator.lshift,), ints="shl")
_define((operator.rshift,), ints="lshr")
_define((operator.lt,), comparison="<")
_define((operator.le,), comparison="<=")
_define((operator.gt,), comparison=">")
_define((operator.ge,), comparison=">=")
_define((operator.eq,), comparison="==")


@intrinsic
def where(typing_context: Any, mask: Any, chosen: Any, other: Any) -> Any:
    """Choose lane by lane. At least one of the two choices has lanes."""
    kind = _first_lanes(chosen, other)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        choices = zip(values[1:], signature.args[1:], strict=True)
        return builder.select(values[0], *(_as_lanes(context, builder, *choice, kind) for choice in choices))

    return kind(mask, chosen, other), generate


def loader(count: int) -> Any:
    """An intrinsic `load(pointer, index)` of so many elements. Bytes and words widen to int32."""

    @intrinsic
    def load(typing_context: Any, pointer: Any, index: Any) -> Any:
        kind = LanesType(types.float32 if pointer.dtype == types.float32 else types.int32, count)

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            stored = Emitter(builder).load(values[0], values[1], vector(context.get_value_type(pointer.dtype), count))
            return stored if pointer.dtype == kind.element else builder.zext(stored, vector(INT32, count))

        return kind(pointer, types.intp), generate

    return load


load = loader(LANES)


@intrinsic
def store(typing_context: Any, pointer: Any, index: Any, lanes: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        stored = values[2]
        if pointer.dtype != lanes.element:
            stored = builder.trunc(stored, vector(context.get_value_type(pointer.dtype), lanes.count))
        Emitter(builder).store(values[0], values[1], stored)
        return context.get_dummy_value()

    return types.void(pointer, types.intp, lanes), generate


def _of_floats(name: str) -> Callable[[Lanes], Lanes]:
    return operation(None, None)(lambda builder, lanes: Emitter(builder).call(name, lanes))  # type: ignore[no-any-return]


magnitude, root, floor = _of_floats("fabs"), _of_floats("sqrt"), _of_floats("floor")
floats = operation(_FLOATS, types.float32)(lambda builder, value: Emitter(builder).splat(value))
ints = operation(_INTS, types.int32)(lambda builder, value: Emitter(builder).splat(value))
to_floats = operation(_FLOATS, _INTS)(lambda builder, lanes: builder.sitofp(lanes, vector(FLOAT)))
to_ints = operation(_INTS, _FLOATS)(lambda builder, lanes: builder.fptosi(lanes, vector(INT32)))
as_float_bits = operation(_FLOATS, _INTS)(lambda builder, lanes: builder.bitcast(lanes, vector(FLOAT)))
exp2 = operation(None, None)(lambda builder, power: Emitter(builder).exp2(power))
# Where either is NaN, these give the second.
larger = operation(None, None, None)(lambda builder, left, right: Emitter(builder).larger(left, right))
smaller = operation(_FLOATS, _FLOATS, _FLOATS)(
    lambda builder, left, right: builder.select(builder.fcmp_ordered("<", left, right), left, right)
)


@operation(LanesType(types.float32, 4), types.UniTuple(_FLOATS, 4))
def four_totals(builder: Any, four: Any) -> Any:
    """The sum of each one's lanes."""
    emit = Emitter(builder)
    evens = [first + lane for first in range(0, LANES, 4) for lane in (0, 2, LANES, LANES + 2)]

    def paired(left: Any, right: Any) -> Any:
        """In each four lanes, the sums of left's two pairs and of right's."""
        return builder.fadd(emit.shuffle(left, evens, right), emit.shuffle(left, [lane + 1 for lane in evens], right))

    a, b, c, d = (builder.extract_value(four, index) for index in range(4))
    sums = paired(paired(a, b), paired(c, d))
    return builder.fadd(*emit.halves(builder.fadd(*emit.halves(sums))))


@operation(_INTS, types.int32)
def counting_from(builder: Any, first: Any) -> Any:
    return builder.add(Emitter(builder).splat(first), vector(INT32)(list(range(LANES))))


@operation(types.void, None, types.intp, None)
def transpose(builder: Any, source: Any, stride: Any, target: Any) -> None:
    """LANES rows of LANES floats, `stride` apart, into a contiguous tile."""
    emit, half = Emitter(builder), LANES // 2
    rows = [emit.load(source, builder.mul(stride, stride.type(row)), vector(FLOAT)) for row in range(LANES)]
    orders = [[first + lane // 2 + lane % 2 * LANES for lane in range(LANES)] for first in (0, half)]
    for _ in range(LANES.bit_length() - 1):
        rows = [emit.shuffle(rows[row], order, rows[row + half]) for row in range(half) for order in orders]
    for number, row in enumerate(rows):
        emit.store(target, number * LANES, row)
