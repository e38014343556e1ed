"""What the inline PTX computes, at every width. Triton's interpreter cannot run it."""

import re

import numpy as np
import pytest
import torch

from helpers import needs_triton
from tq_kernels.bitpack import pack_streams
from tq_kernels.format import CURVES, curve_levels

pytestmark = needs_triton


def run_ptx(assembly, registers):
    """The few instructions that `curve_assembly` uses, by the PTX manual's definitions, on uint32 arrays."""

    def halves(value):
        return value.view(np.float16).astype(np.float64)

    def paired(value):
        return value.astype(np.float16).view(np.uint32)

    def lop3(a, b, c, table):
        assert (table == 0xEA).all()  # (0xF0 & 0xCC) | 0xAA
        return a & b | c

    operations = {
        "shr.b32": np.right_shift,
        "shl.b32": np.left_shift,
        "lop3.b32": lop3,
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
    from tq_kernels.triton_backend.tiles import curve_assembly

    codes, curve = torch.randint(1 << width, (16, 2048)), CURVES[width].exponent
    words = pack_streams(codes, width).numpy().view(np.uint32)
    for code in range(16):
        registers = {"$1": words[code * width // 16], "$2": words[(code * width + width - 1) // 16]}
        levels = run_ptx(curve_assembly.fn(width, curve, code), registers)
        assert np.array_equal(levels, curve_levels(width, curve)[codes[code]].half().numpy())
