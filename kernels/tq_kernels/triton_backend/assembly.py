"""PTX that makes two fp16 levels ($0) from two streams' words, which lie side by side in each register.

A level's number is placed in the mantissa of a constant whose exponent makes one step 2^-curve. Subtracting the middle
number leaves u exactly, and one multiply-add bends it. What several of a word's codes have in common, ptxas does once.
"""

import triton

_AND_OR, _SELECT, _XOR = "0xea", "0xe4", "0x96"  # tables of lop3


@triton.constexpr_function
def _both(half: int) -> str:
    return hex(half * 0x10001)


@triton.constexpr_function
def _moved(source: str, right: int) -> str:
    return f"shr.b32 t, {source}, {right};" if right >= 0 else f"shl.b32 t, {source}, {-right};"


@triton.constexpr_function
def _levels(width: int, curve: int, source: str, shift: int, low_bits: int, rest: str, rest_shift: int) -> str:
    """The number's low bits are in `source` from `shift` on, and any others in `rest`.

    It goes to bit 1 or above, so that the middle, a half step, has a bit. Within that, it stays put or shares a shift.
    """
    place = next((at for at in (shift, shift - 7) if 1 <= at <= 10 - width), 1)
    exponent = (25 - curve - place) << 10

    def insert(register: str, start: int, bits: int, at: int, into: str) -> str:
        return f"{_moved(register, start - at)} lop3.b32 u, t, {_both(((1 << bits) - 1) << at)}, {into}, {_AND_OR};"

    steps = [insert(source, shift, low_bits, place, _both(exponent))]
    if low_bits < width:
        steps.append(insert(rest, rest_shift, width - low_bits, place + low_bits, "u"))
    steps.append(f"mov.b32 t, {_both(exponent | ((1 << width) - 1) << place - 1)}; sub.f16x2 u, u, t;")
    return " ".join(steps) + " abs.f16x2 t, u; fma.rn.f16x2 $0, u, t, u;"


@triton.constexpr_function
def plain_assembly(width: int, curve: int, code: int) -> str:
    """$1 has the code's word, and $2 the word into which it runs on."""
    shift = code * width % 16
    return f"{{ .reg .b32 t, u; {_levels(width, curve, '$1', shift, min(width, 16 - shift), '$2', 0)} }}"


@triton.constexpr_function
def _interleave(target: str, low: str, high: str, bits: int, odd: int) -> str:
    """The even or the odd runs of so many bits of `low`, each with the same run of `high` above it."""
    mask = _both({1: 0x5555, 2: 0x3333}[bits])
    moved, low, high = (_moved(low, bits), "t", high) if odd else (_moved(high, -bits), low, "t")
    return f"{moved} lop3.b32 {target}, {low}, {high}, {mask}, {_SELECT};"


@triton.constexpr_function
def trellis_assembly(width: int, curve: int, code: int) -> str:
    """$1 to $3 have the path bits of these streams and of the two before them, and $4 to $6 the other planes.

    It is `trellis_subset` for all of a word's bits at once. Four planes are then transposed into a word of nibbles.
    """
    odd, odd_pair = code % 2, code // 2 % 2
    steps = [
        f"prmt.b32 t, $1, $2, 0x2705; prmt.b32 u, $2, $3, 0x2705; lop3.b32 z, $1, t, u, {_XOR};",  # 1 and 3 steps back
        _interleave("z", "$2", "z", 1, odd),
    ]
    if width == 1:
        steps.append(_levels(2, curve, "z", code - odd, 2, "", 0))
    else:
        steps.append(_interleave("u", "$4", "$5", 1, odd) if width > 2 else f"shr.b32 u, $4, {odd};")
        steps.append(_interleave("z", "z", "u", 2, odd_pair))
        steps.append(_levels(width + 1, curve, "z", code // 4 * 4, min(4, width + 1), "$6", code))
    return f"{{ .reg .b32 t, u, z; {' '.join(steps)} }}"
