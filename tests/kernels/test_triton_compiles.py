"""What Triton's interpreter cannot show: that the kernels compile for real GPUs, and what their PTX computes."""

import json
import re

import numpy as np
import pytest
import torch

from helpers import needs_triton, run_python
from tq_hf.codebooks import CURVES
from tq_kernels.bitpack import pack_streams
from tq_kernels.format import curve_levels

pytestmark = needs_triton

# In a child process, as Triton either interprets or compiles.
DECODING = """
import json, sys, torch, helpers, tq_hf, tq_hf.layer
from tq_kernels.triton_backend.offline import CompilingBackend

capability, dim, recipe, masked = json.loads(sys.argv[1])
compiler = CompilingBackend(capability)
tq_hf.layer.select_backend = lambda *_: compiler
cache, steps = tq_hf.TurboQuantCache(helpers.llama_config(dim), recipe=recipe), []
for count in [1000, *[1] * 160, 4000, *[1] * 20]:
    keys, values = torch.randn(2, 1, count, 2, dim, dtype=torch.bfloat16).transpose(2, 3)
    mask = torch.ones(1, 1, 1, cache.get_seq_length() + count, dtype=torch.bool) if masked else None
    compiler.launches.clear()
    helpers.feed(cache, keys, values, torch.randn(1, 8, 1, dim, dtype=torch.bfloat16), mask)
    steps.append([(kernel.name, kernel.hash) for kernel in compiler.launches])
cache.layers[0].keys
kernels = {kernel.name for kernel in compiler.launches if kernel.asm["cubin"] and kernel.metadata.shared < 48 * 1024}
print(json.dumps([steps, sorted(kernels)]))
"""


@pytest.mark.parametrize(
    "case", [(90, 64, "adaptive", False), (80, 80, "adaptive", True), (90, 32, "paper-prod", True)], ids=str
)
def test_decoding_compiles_once_and_launches_three_kernels_a_step(case):
    steps, last_kernels = json.loads(run_python("-c", DECODING, json.dumps(case)))
    assert {"append", "attend_pages", "finish", "decode"} <= set(last_kernels)
    assert "encode" in {name for name, _ in steps[0]}
    launches = [tuple(launch) for step in steps[1:] for launch in step]
    for name in ("append", "attend_pages", "finish"):
        assert len({digest for own, digest in launches if own == name}) == 1, name
    if case[2] == "adaptive":  # the paper's recipes also encode on every step
        ordinary = [step for step in steps[1:161] if [name for name, _ in step] == ["append", "attend_pages", "finish"]]
        assert len(ordinary) == 159


def test_the_inner_loop_is_lean_in_sm_90_code():
    script = "import json; from tq_eval.bench.static import count; print(json.dumps(count(4)))"
    loop = json.loads(run_python("-c", script))
    assert 1 < loop["instructions_a_value"] <= 3
    assert loop["tensor_core_instructions"] > 0
    assert loop["spilled_bytes"] == 0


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
