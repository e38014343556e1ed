"""All that differs between processors. The loops are otherwise written once, in vectors that LLVM lowers to any."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .private import cpu_features
from .simd import INT8, INT16, INT32, Emitter, constant, vector

Factors = Sequence[tuple[Any, Any]]  # pairs of vectors to multiply. Of bytes, the first is unsigned.


def _word_products(emit: Emitter, sums: Any, factors: Factors) -> Any:
    name = "avx2.pmadd.wd" if sums.type.count == 8 else "avx512.pmaddw.d.512"
    products = (emit.intrinsic(f"x86.{name}", sums.type, *pair) for pair in factors)
    return functools.reduce(emit.builder.add, products, sums)


def _avx2_byte_products(emit: Emitter, sums: Any, factors: Factors) -> Any:
    """Add products of bytes. `numbers.py` rounds so that each word's products add up within 16 bits."""
    as_bytes = ([emit.builder.bitcast(factor, vector(INT8, 32)) for factor in pair] for pair in factors)
    products = (emit.intrinsic("x86.avx2.pmadd.ub.sw", vector(INT16), *pair) for pair in as_bytes)
    return _word_products(emit, sums, [(functools.reduce(emit.builder.add, products), constant(INT16, 1))])


def _vnni_products(name: str, emit: Emitter, sums: Any, factors: Factors) -> Any:
    for pair in factors:
        operands = (emit.builder.bitcast(factor, sums.type) for factor in pair)
        sums = emit.intrinsic(f"x86.avx512.{name}.512", sums.type, sums, *operands)
    return sums


def _widening_products(emit: Emitter, sums: Any, factors: Factors) -> Any:
    """NEON has no product of pairs, so each lane keeps its own sum until the end."""
    products = (emit.builder.mul(*(emit.builder.sext(factor, sums.type) for factor in pair)) for pair in factors)
    return functools.reduce(emit.builder.add, products, sums)


def _avx512_look_up(name: str, emit: Emitter, table: list[int], codes: Any) -> Any:
    """Look codes up in a table. Only each lane's low bits count, and the table repeats, so nothing needs masking."""
    repeated = codes.type(table * (codes.type.count // len(table)))
    return emit.intrinsic(f"x86.avx512.permvar.{name}.512", codes.type, repeated, codes)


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


def _avx2_bytes_look_up(emit: Emitter, table: list[int], codes: Any) -> Any:
    """An index counts modulo 16, and a negative one finds 0. So the upper 16 numbers are looked up as changes."""
    builder, kind = emit.builder, vector(INT8, 32)
    indices = builder.and_(codes, constant(INT8, len(table) - 1, 32))
    lower, upper = table[:16], table[16:]
    found = emit.intrinsic("x86.avx2.pshuf.b", kind, kind(lower * (32 // len(lower))), indices)
    if upper:
        changes = kind([low ^ high for low, high in zip(lower, upper, strict=True)] * 2)
        past_lower = builder.sub(indices, constant(INT8, 16, 32))
        found = builder.xor(found, emit.intrinsic("x86.avx2.pshuf.b", kind, changes, past_lower))
    return found


def _avx512_bytes_of(emit: Emitter, words: Any, shifts: Sequence[int]) -> Any:
    """Each word's two bytes become the eight bits that start at these two places in it."""
    kind = vector(INT8, 64)
    places = kind([16 * (word % 4) + shift for word in range(32) for shift in shifts])
    return emit.intrinsic("x86.avx512.pmultishift.qb.512", kind, places, emit.builder.bitcast(words, kind))


class InstructionSet(NamedTuple):
    name: str
    features: tuple[str, ...]  # as LLVM spells them
    words: int  # 16-bit lanes that the integer loops take at once
    sum_lanes: int  # of the 32-bit sums of their products: half as many where neighbours are added at once
    accumulators: int  # such sums that a pass over the keys keeps
    token_sets: tuple[Sequence[int], ...]  # the tokens that one instruction interleaves from two streams
    add_products: Callable[[Emitter, Any, Factors], Any]
    look_up: Callable[[Emitter, list[int], Any], Any]
    table_size: int
    table_has_bytes: bool  # or else words
    per_word: int = 1  # numbers: 2 where they are bytes
    bytes_of: Callable[[Emitter, Any, Sequence[int]], Any] | None = None  # if one instruction can pick them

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
    add_products=_word_products,
    look_up=functools.partial(_avx512_look_up, "hi"),
    table_size=32,
    table_has_bytes=False,
)
# No sum saturates. LLVM would split the instruction that does not into a product and an addition, which is slower.
AVX512_VNNI = AVX512._replace(
    name="avx512_vnni",
    features=("+avx512bw", "+avx512vnni"),
    add_products=functools.partial(_vnni_products, "vpdpwssds"),
)
AVX512_BYTES = AVX512._replace(
    name="avx512_bytes",
    features=("+avx512bw", "+avx512vnni", "+avx512vbmi"),
    add_products=functools.partial(_vnni_products, "vpdpbusd"),
    look_up=functools.partial(_avx512_look_up, "qi"),
    table_has_bytes=True,
    per_word=2,
    bytes_of=_avx512_bytes_of,
)
AVX2 = InstructionSet(
    name="avx2",
    features=("+avx2",),
    words=16,
    sum_lanes=8,
    accumulators=8,
    token_sets=((0, 1, 2, 3, 8, 9, 10, 11), (4, 5, 6, 7, 12, 13, 14, 15)),
    add_products=_word_products,
    look_up=functools.partial(_byte_look_up, "x86.avx2.pshuf.b", 32),
    table_size=16,
    table_has_bytes=True,
)
AVX2_BYTES = AVX2._replace(
    name="avx2_bytes",
    accumulators=16,  # some spill, which costs less than unpacking a trellis again
    add_products=_avx2_byte_products,
    look_up=_avx2_bytes_look_up,
    table_size=32,
    per_word=2,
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
BY_NAME = {
    instructions.name: instructions for instructions in (AVX512_BYTES, AVX512_VNNI, AVX512, AVX2_BYTES, AVX2, NEON)
}  # the fastest first
_FEATURES = set(cpu_features())  # read here, where torch.compile does not trace it
_AVAILABLE = [instructions for instructions in BY_NAME.values() if _FEATURES.issuperset(instructions.features)]


def available() -> list[InstructionSet]:
    return _AVAILABLE


def tile_columns() -> int:
    """The columns of a float32 matrix product that keeps four rows of sums in registers."""
    return 64 if AVX512 in available() else 16
