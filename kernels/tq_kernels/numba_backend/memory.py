"""Raw pointers for Numba, and records of named fields that cross from Python as bytes.

Arrays would cost microseconds a call, which a short context notices, and several times the compile time.
Nothing here is bounds-checked.
"""

import functools
import struct
from array import array
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, TypeVar, get_args

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from .private import cgutils

Bytes = Annotated[Any, types.CPointer(types.uint8)]
Words = Annotated[Any, types.CPointer(types.uint16)]
Ints = Annotated[Any, types.CPointer(types.int32)]
Longs = Annotated[Any, types.CPointer(types.int64)]
Floats = Annotated[Any, types.CPointer(types.float32)]

_Record = TypeVar("_Record")


def _is_record(annotation: Any) -> bool:
    return hasattr(annotation, "_fields")


def numba_type(annotation: Any, integer: Any = types.int64) -> Any:
    if _is_record(annotation):
        fields = [numba_type(field, integer) for field in annotation.__annotations__.values()]
        return types.BaseTuple.from_types(fields, annotation)
    return {int: integer, float: types.float32}.get(annotation) or get_args(annotation)[1]


def _codes(record: Any) -> list[str]:
    """A nested record is given as its bytes."""
    return [
        f"0q{_layout(field).size}s" if _is_record(field) else "f" if field is float else "q"
        for field in record.__annotations__.values()
    ]


@functools.cache
def _layout(record: Any) -> struct.Struct:
    """C's layout, which is LLVM's too."""
    return struct.Struct("".join(_codes(record)) + "0q")


def to_bytes(record: NamedTuple) -> Any:
    return _layout(type(record)).pack(*record)


def to_slots(record: NamedTuple) -> "array[int]":
    """A record's bytes as 64-bit integers, which is the quickest form to copy and to put addresses in."""
    return array("q", to_bytes(record))


def slots_of(record: Any, *names: str) -> list[int]:
    """Where `to_slots` has these pointers. A nested record's pointer is its first field."""
    codes = _codes(record)
    return [struct.calcsize("".join(codes[: record._fields.index(name)]) + "0q") // 8 for name in names]


def operation(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make a Numba intrinsic of `emit(builder, *operands)`. None stands for any pointer, or for the first's type."""

    def define(emit: Callable[..., Any]) -> Any:
        def resolve(*given: Any) -> Any:
            def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
                emitted = emit(builder, *values)
                return context.get_dummy_value() if result is types.void else emitted

            arguments = [passed if wanted is None else wanted for wanted, passed in zip(parameters, given, strict=True)]
            return (given[0] if result is None else result)(*arguments), generate

        # Numba reads the arity from the Python signature, and would pack *args into a tuple.
        typers = {
            1: lambda context, a: resolve(a),
            2: lambda context, a, b: resolve(a, b),
            3: lambda context, a, b, c: resolve(a, b, c),
        }
        return intrinsic(typers[len(parameters)])

    return define


def reader(record: type[_Record], integer: Any = types.int64) -> Callable[[Any, int], _Record]:
    """An intrinsic `read(pointer, index)` for an array of these records."""
    kind = numba_type(record, integer)

    @intrinsic
    def read(typing_context: Any, pointer: Any, index: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            records = builder.bitcast(values[0], context.get_value_type(kind).as_pointer())
            return builder.load(builder.gep(records, [values[1]]))

        return kind(pointer, types.intp), generate

    return read


def _caster(annotation: Any, element: Any) -> Any:
    return operation(numba_type(annotation), None)(lambda builder, raw: builder.bitcast(raw, element.as_pointer()))


as_bytes = _caster(Bytes, ir.IntType(8))
as_words = _caster(Words, ir.IntType(16))
as_ints = _caster(Ints, ir.IntType(32))
as_longs = _caster(Longs, ir.IntType(64))
as_floats = _caster(Floats, ir.FloatType())
as_doubles = _caster(Annotated[Any, types.CPointer(types.float64)], ir.DoubleType())


@operation(None, None, types.intp)
def offset(builder: Any, pointer: Any, elements: Any) -> Any:
    return builder.gep(pointer, [elements])


@operation(types.boolean, None)
def exists(builder: Any, pointer: Any) -> Any:
    return cgutils.is_not_null(builder, pointer)


@operation(numba_type(Floats), types.intp)
def stack_floats(builder: Any, count: Any) -> Any:
    """Uninitialized, and gone when the calling function returns. Never call it in a loop."""
    floats = builder.alloca(ir.FloatType(), count)
    floats.align = 64
    return floats


@operation(types.void, None, None, types.intp)
def copy_bytes(builder: Any, target: Any, source: Any, count: Any) -> None:
    cgutils.raw_memcpy(builder, target, source, count, 1)


@operation(types.int64, None)
def take_ticket(builder: Any, counter: Any) -> Any:
    """Atomically add one to the counter, and return what it was."""
    return builder.atomic_rmw("add", counter, ir.IntType(64)(1), "acq_rel")


@operation(types.float32, types.uint32)
def float_from_bits(builder: Any, bits: Any) -> Any:
    return builder.bitcast(bits, ir.FloatType())


@operation(types.uint32, types.float32)
def bits_of_float(builder: Any, value: Any) -> Any:
    return builder.bitcast(value, ir.IntType(32))
