"""All that differs between processors. The loops are otherwise written once, in vectors that LLVM lowers to any."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .private import cpu_features
from .simd import INT8, INT16, INT32, Emitter, constant, vector


def _x86_products(emit: Emitter, sums: Any, left: Any, right: Any) -> Any:
    """LLVM makes one VNNI instruction of these two where the processor has it."""
    name = "avx2.pmadd.wd" if left.type.count == 16 else "avx512.pmaddw.d.512"
    return emit.builder.add(sums, emit.intrinsic(f"x86.{name}", sums.type, left, right))


def _widening_products(emit: Emitter, sums: Any, left: Any, right: Any) -> Any:
    """NEON has no product of pairs, so each lane keeps its own sum until the end."""
    return emit.builder.add(sums, emit.builder.mul(*(emit.builder.sext(own, sums.type) for own in (left, right))))


def _avx512_look_up(emit: Emitter, table: list[int], codes: Any) -> Any:
    """It reads five bits of each word, and the table repeats, so the other codes in those need no masking."""
    return emit.intrinsic("x86.avx512.permvar.hi.512", codes.type, codes.type(table * (32 // len(table))), codes)


def _byte_look_up(name: str, table_bytes: int, emit: Emitter, table: list[int], codes: Any) -> Any:
    """The high byte of each masked code is 0, and so is the number that it looks up."""
    masked = emit.builder.bitcast(emit.builder.and_(codes, constant(INT16, len(table) - 1)), vector(INT8, 32))
    repeated = vector(INT8, table_bytes)(table * (table_bytes // len(table)))
    if table_bytes == 32:
        found = emit.intrinsic(name, repeated.type, repeated, masked)
    else:
        low, high = (emit.intrinsic(name, repeated.type, repeated, half) for half in emit.halves(masked))
        found = emit.shuffle(low, range(32), high)
    return emit.builder.bitcast(found, codes.type)


class InstructionSet(NamedTuple):
    name: str
    features: tuple[str, ...]  # as LLVM spells them
    words: int  # 16-bit lanes that the integer loops take at once
    sum_lanes: int  # of the 32-bit sums of their products: half as many where neighbours are added at once
    accumulators: int  # such sums that leave enough registers
    token_sets: tuple[Sequence[int], ...]  # the tokens that one instruction interleaves from two streams
    add_products: Callable[[Emitter, Any, Any, Any], Any]
    look_up: Callable[[Emitter, list[int], Any], Any]
    table_size: int
    table_has_bytes: bool  # or else words

    def no_sums(self) -> Any:
        return vector(INT32, self.sum_lanes)(None)

    def pair_sums(self, emit: Emitter, sums: Any) -> Any:
        """One lane for each two neighbouring words."""
        if self.sum_lanes < self.words:
            return sums
        return emit.builder.add(*(emit.shuffle(sums, range(first, self.words, 2)) for first in range(2)))


AVX512 = InstructionSet(
    name="avx512",
    features=("+avx512bw",),
    words=32,
    sum_lanes=16,
    accumulators=16,
    token_sets=(range(16),),
    add_products=_x86_products,
    look_up=_avx512_look_up,
    table_size=32,
    table_has_bytes=False,
)
AVX2 = InstructionSet(
    name="avx2",
    features=("+avx2",),
    words=16,
    sum_lanes=8,
    accumulators=8,
    token_sets=((0, 1, 2, 3, 8, 9, 10, 11), (4, 5, 6, 7, 12, 13, 14, 15)),
    add_products=_x86_products,
    look_up=functools.partial(_byte_look_up, "x86.avx2.pshuf.b", 32),
    table_size=16,
    table_has_bytes=True,
)
NEON = InstructionSet(
    name="neon",
    features=("+neon",),
    words=16,
    sum_lanes=16,
    accumulators=4,
    token_sets=(range(8), range(8, 16)),
    add_products=_widening_products,
    look_up=functools.partial(_byte_look_up, "aarch64.neon.tbl1.v16i8", 16),
    table_size=16,
    table_has_bytes=True,
)
BY_NAME = {own.name: own for own in (AVX512, AVX2, NEON)}  # the fastest first


def available() -> list[InstructionSet]:
    return [own for own in BY_NAME.values() if set(own.features) <= set(cpu_features())]


def best() -> InstructionSet | None:
    """None where attention runs in floats."""
    return next(iter(available()), None)


def tile_columns() -> int:
    """Of a float32 matrix product that keeps four rows of sums in registers."""
    return 64 if best() is AVX512 else 16
