"""What the inline PTX computes, at every width. Triton's interpreter cannot run it."""

import re

import numpy as np
import pytest
import torch

from helpers import needs_triton
from tq_kernels.bitpack import pack_planes, pack_streams
from tq_kernels.format import CURVES, TRELLIS_CURVES, Segment, curve_levels
from tq_kernels.torch_backend.trellis import level_numbers

pytestmark = needs_triton
FORMULAS = (lambda a, b, c: a & b | c, lambda a, b, c: a & c | b & ~c, lambda a, b, c: a ^ b ^ c)


def run_ptx(assembly, registers):
    """The few instructions that `assembly.py` uses, by the PTX manual's definitions, on uint32 arrays."""

    def halves(value):
        return value.view(np.float16).astype(np.float64)

    def paired(value):
        return value.astype(np.float16).view(np.uint32)

    def lop3(a, b, c, table):
        (formula,) = (candidate for candidate in FORMULAS if candidate(0xF0, 0xCC, 0xAA) & 0xFF == table[0])
        return formula(a, b, c)

    def prmt(a, b, selectors):
        both = np.concatenate([operand.view(np.uint8).reshape(-1, 4) for operand in (a, b)], 1)
        return both[:, [int(selectors[0]) >> 4 * place & 7 for place in range(4)]].copy().view(np.uint32)[:, 0]

    operations = {
        "shr.b32": np.right_shift,
        "shl.b32": np.left_shift,
        "lop3.b32": lop3,
        "prmt.b32": prmt,
        "mov.b32": lambda a: a,
        "sub.f16x2": lambda a, b: paired(halves(a) - halves(b)),
        "abs.f16x2": lambda a: paired(abs(halves(a))),
        "fma.rn.f16x2": lambda a, b, c: paired(halves(a) * halves(b) + halves(c)),
    }
    for name, operands in re.findall(r"(\S+) ([^;]+);", assembly.partition(";")[2]):
        target, *sources = operands.split(", ")
        values = [registers[one] if one in registers else np.full_like(registers["$1"], int(one, 0)) for one in sources]
        registers[target] = operations[name](*values)
    return halves(registers["$0"])


@pytest.mark.parametrize("width", range(1, 9))
def test_the_inline_ptx_computes_the_levels(width):
    from tq_kernels.triton_backend.assembly import plain_assembly

    codes, curve = torch.randint(1 << width, (16, 2048)), CURVES[width].exponent
    words = pack_streams(codes, width).numpy().view(np.uint32)
    for code in range(16):
        registers = {"$1": words[code * width // 16], "$2": words[(code * width + width - 1) // 16]}
        levels = run_ptx(plain_assembly(width, curve, code), registers)
        assert np.array_equal(levels, curve_levels(width, curve)[codes[code]].half().numpy())


@pytest.mark.parametrize("width", TRELLIS_CURVES)
def test_the_inline_ptx_follows_the_trellis(width):
    from tq_kernels.triton_backend.assembly import trellis_assembly

    codes, curve = torch.randint(1 << width, (8, 16, 64)), TRELLIS_CURVES[width].exponent  # group, lane, channel

    def by_code(tensor):
        return tensor.unflatten(2, (2, 32)).permute(2, 0, 3, 1).reshape(16, -1)

    expected = by_code(curve_levels(width + 1, curve)[level_numbers(codes, Segment(64, width))]).half().numpy()
    *others, path = pack_planes(by_code(codes), width)
    words = [path, *(torch.nn.functional.pad(path, (16 * back, -16 * back)) for back in (1, 2)), *others]
    for code in range(16):
        registers = {f"${number}": word.numpy().view(np.uint32) for number, word in enumerate(words, start=1)}
        assert np.array_equal(run_ptx(trellis_assembly(width, curve, code), registers), expected[code])
