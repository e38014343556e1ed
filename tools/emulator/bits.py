"""Between a register's bits, held as uint64 for each thread, and numbers of a PTX type."""

import functools
import re

import numpy as np

_FLOATS = {
    "f64": (np.uint64, np.float64),
    "f32": (np.uint32, np.float32),
    "tf32": (np.uint32, np.float32),
    "f16": (np.uint16, np.float16),
    "f32x2": (np.uint64, np.float32),
    "f16x2": (np.uint32, np.float16),
}


@functools.cache
def width(kind):
    if kind == "pred":
        return 1
    return int(re.search(r"\d+", kind)[0]) * (2 if kind.endswith("x2") else 1)


def low_bits(bits, count):
    return bits & np.uint64((1 << count) - 1)


def is_float(kind):
    return "f" in kind


def to_numbers(bits, kind):
    """A packed pair gives two numbers a thread."""
    if kind in _FLOATS:
        unsigned, floating = _FLOATS[kind]
        return bits.astype(unsigned).view(floating)
    if kind == "bf16":
        return (bits.astype(np.uint32) << 16).view(np.float32)
    if kind in ("s16x2", "u16x2"):
        return bits.astype(np.uint32).view(np.int16 if kind[0] == "s" else np.uint16)
    if kind[0] == "s":
        return bits.astype(f"i{width(kind) // 8}").astype(np.int64)
    return low_bits(bits, width(kind))


def to_bits(numbers, kind):
    if kind in _FLOATS:
        unsigned, floating = _FLOATS[kind]
        return numbers.astype(floating).view(unsigned).astype(np.uint64)
    if kind == "bf16":
        single = to_bits(numbers, "f32")
        return np.where(np.isnan(numbers), 0x7FFF, (single + 0x7FFF + (single >> 16 & 1)) >> 16).astype(np.uint64)
    if kind in ("s16x2", "u16x2"):
        return numbers.astype(np.uint16).view(np.uint32).astype(np.uint64)
    return low_bits(numbers.astype(np.uint64), width(kind))
