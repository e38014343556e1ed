"""A strip's scales as the bits of bfloat16s, however they are stored."""

import triton
import triton.language as tl

from .. import format
from .views import field

_SHIFT, _SPECIAL_STEP = tl.constexpr(format.SCALE_SHIFT), tl.constexpr(format.SPECIAL_STEP)
_ZERO_BYTE, _NAN_BYTE = tl.constexpr(format.ZERO_BYTE), tl.constexpr(format.NAN_BYTE)
_HIDDEN_BYTE, _HIDDEN = tl.constexpr(format.HIDDEN_BYTE), tl.constexpr(format.HIDDEN)
_HALF_STEP = tl.constexpr(1 << format.SCALE_SHIFT - 1)
_INFINITY = tl.constexpr(0x7F80)


@triton.jit
def bfloat16_bits(values: tl.tensor) -> tl.tensor:
    """Rounded here because Triton's interpreter truncates."""
    bits = values.to(tl.int32, bitcast=True)
    return tl.where(values == values, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0).to(tl.int16)


@triton.jit
def from_bfloat16_bits(bits: tl.tensor) -> tl.tensor:
    return (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)


@triton.jit
def as_bytes(words_ptr: tl.tensor) -> tl.tensor:
    return words_ptr.to(tl.pointer_type(tl.uint8), bitcast=True)


@triton.jit
def widened(scale_bytes: tl.tensor, base: tl.tensor) -> tl.tensor:
    steps = scale_bytes.to(tl.int32)
    return tl.where(steps < _ZERO_BYTE, (base - steps) << _SHIFT, (steps - _ZERO_BYTE) * _SPECIAL_STEP)


@triton.jit
def read_scales(entry_ptr: tl.tensor, page_ptr: tl.tensor, slot: tl.tensor) -> tl.tensor:
    scales_ptr, base = page_ptr + field(entry_ptr, "scales"), field(entry_ptr, "base")
    if base == 0:
        bits = tl.load(scales_ptr + slot)
    else:
        bits = widened(tl.load(as_bytes(scales_ptr) + slot), tl.load(page_ptr + base)).to(tl.int16)
    return bits


@triton.jit
def write_scales(
    entry_ptr: tl.tensor, page_ptr: tl.tensor, slot: tl.tensor, bits: tl.tensor, first_slot: tl.tensor
) -> None:
    """Store a page's scales, for all its slots. Those before the first keep their values."""
    scales_ptr, base = page_ptr + field(entry_ptr, "scales"), field(entry_ptr, "base")
    if base == 0:
        tl.store(scales_ptr + slot, bits, slot >= first_slot)
    else:
        merged = tl.where(slot >= first_slot, bits, read_scales(entry_ptr, page_ptr, slot)).to(tl.int32)
        is_finite, rounded = merged & 0x7FFF < _INFINITY, (merged + _HALF_STEP) >> _SHIFT
        top = tl.max(tl.where(is_finite & (merged > 0), rounded, 0))
        steps = tl.where(rounded > 0, tl.minimum(top - rounded, _ZERO_BYTE), _ZERO_BYTE)
        tl.debug_barrier()
        tl.store(as_bytes(scales_ptr) + slot, tl.where(is_finite, tl.where(merged < 0, _HIDDEN_BYTE, steps), _NAN_BYTE))
        tl.store(page_ptr + base, top)


@triton.jit
def hide(entry_ptr: tl.tensor, page_ptr: tl.tensor, slot: tl.tensor, is_hidden: tl.tensor) -> None:
    scales_ptr = page_ptr + field(entry_ptr, "scales")
    if field(entry_ptr, "base") == 0:
        tl.store(scales_ptr + slot, bfloat16_bits(tl.full(slot.shape, _HIDDEN, tl.float32)), is_hidden)
    else:
        tl.store(as_bytes(scales_ptr) + slot, _HIDDEN_BYTE, is_hidden)
