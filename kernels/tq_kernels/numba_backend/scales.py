"""A strip's scales as the bits of bfloat16s, however they are stored."""

from ..format import HIDDEN_BYTE, LANES, NAN_BYTE, PAGE, SCALE_SHIFT, SPECIAL_STEP, ZERO_BYTE
from ..plan import Entry
from .lanes import load, store, where
from .memory import Words, as_bytes, offset
from .runtime import helper, inlined

_SIGN, _INFINITY = 0x8000, 0x7F80


@inlined
def read_scales(entry: Entry, page: Words, spare: Words) -> Words:
    """One segment's PAGE scales: where they are, or widened into `spare`."""
    if not entry.base:
        return offset(page, entry.scales)
    base = page[entry.base]
    for slot in range(0, PAGE, LANES):
        steps = load(as_bytes(offset(page, entry.scales)), slot)
        store(spare, slot, where(steps < ZERO_BYTE, base - steps << SCALE_SHIFT, (steps - ZERO_BYTE) * SPECIAL_STEP))
    return spare


@helper
def write_scales(entry: Entry, page: Words, scales: Words) -> None:
    """Store the scales that `read_scales` gave, once they have been changed."""
    if not entry.base:
        return
    top, half_step, stored = 0, 1 << SCALE_SHIFT - 1, as_bytes(offset(page, entry.scales))
    for slot in range(PAGE):
        top = max(top, scales[slot] + half_step >> SCALE_SHIFT if scales[slot] < _INFINITY else 0)
    page[entry.base] = top
    for slot in range(0, PAGE, LANES):
        bits = load(scales, slot)
        rounded = bits + half_step >> SCALE_SHIFT
        steps = where((rounded > 0) & (top - rounded < ZERO_BYTE), top - rounded, ZERO_BYTE)
        store(stored, slot, where(bits & _SIGN - 1 >= _INFINITY, NAN_BYTE, where(bits >= _SIGN, HIDDEN_BYTE, steps)))
