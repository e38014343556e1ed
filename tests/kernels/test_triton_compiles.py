"""What Triton's interpreter cannot show: that the kernels compile for real GPUs, and what their PTX computes."""

import json
import re

import numpy as np
import pytest
import torch

from helpers import needs_triton, run_python
from tq_kernels.bitpack import pack_streams
from tq_kernels.format import CURVES, curve_levels

pytestmark = needs_triton

# In a child process, as Triton either interprets or compiles.
CHAT = """
import json, sys, torch, helpers, tq_hf, tq_hf.cache.layer
from tq_kernels.triton_backend.offline import CompilingBackend

capability, dim, recipe, max_cache_len = json.loads(sys.argv[1])
compiler, steps = CompilingBackend(capability), []
tq_hf.cache.layer.select_backend = lambda *_: compiler
for batch, masked in [(1, False), (3, True)]:
    cache = tq_hf.TurboQuantCache(helpers.llama_config(dim), recipe=recipe, max_cache_len=max_cache_len)
    for count in [1000, *[1] * 160, 9, *[1] * 20]:
        keys, values = torch.randn(2, batch, count, 2, dim, dtype=torch.bfloat16).transpose(2, 3)
        query = torch.randn(batch, count, 8, dim, dtype=torch.bfloat16).transpose(1, 2)
        mask = torch.ones(batch, 1, count, cache.get_mask_sizes(count, 0)[0], dtype=torch.bool)
        compiler.started.clear()
        helpers.feed(cache, keys, values, query, mask if masked or count == 9 else None)
        kernels = [compiler.compiled[started.code] for started in compiler.started]
        steps.append([(kernel.name, kernel.hash, kernel.metadata.shared) for kernel in kernels])
print(json.dumps(steps))
"""


@pytest.mark.parametrize(
    "case",
    [
        (90, 64, "adaptive", 2000),
        (80, 80, "adaptive", None),
        pytest.param((90, 32, "paper-prod", None), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_chat_and_a_padded_batch_compile_each_kernel_once_and_a_step_takes_four_launches(case):
    steps = json.loads(run_python("-c", CHAT, json.dumps(case)))
    launches = {tuple(launch) for step in steps for launch in step}
    assert sorted(name for name, _, _ in launches) == ["append", "attend", "finish", "pack"]
    assert max(shared for _, _, shared in launches) < 48 * 1024
    for step in steps[1:161]:
        assert [name for name, _, _ in step] in (["append", "attend", "finish"], ["append", "attend", "finish", "pack"])


REPEATS = """
import torch, helpers, stores
from tq_kernels import operations
from tq_kernels.calls import Attention
from tq_kernels.triton_backend.launching import _lowered
from tq_kernels.triton_backend.offline import CompilingBackend

compiler = CompilingBackend(90)
store = stores.make_store("torch", rows=2, dim=64, head_bits=(4, 4), dtype=torch.bfloat16)
buffer, flags = torch.zeros(9999, dtype=torch.bfloat16), torch.ones(9999, dtype=torch.bool)
made, repeated, launch_compiled = {}, [], compiler.launch_compiled
torch.Tensor.new_empty = lambda like, size: made.setdefault((like.dtype, size), torch.empty(size, dtype=like.dtype))
compiler.launch_compiled = lambda *arguments: (repeated.append(1), launch_compiled(*arguments))


def launches(start, mask):
    keys, query = buffer[start:][:256].view(2, 2, 1, 64), buffer[start:][:1024].view(2, 8, 1, 64)
    compiler.started.clear()
    operations.append(compiler, store, keys, buffer[:256].view_as(keys))
    operations.attend(compiler, store, query, Attention(0.1, mask, mask_start=0 if mask is None else start))
    return [started._replace(values=_lowered(started.values, [])) for started in compiler.started]


def mask(heads, columns):
    return flags[columns:][: 2 * heads * columns].view(2, heads, 1, columns)


for first, second in [((0, None), (64, None)), ((8, mask(8, 299)), (24, mask(8, 301))), ((0, None), (1, None))]:
    launches(*first)
    repeated.clear()
    again = launches(*second)
    print(len(repeated))
    store.latest_append = store.latest_attend = (None, None)
    compiler.variants.clear()
    assert again == launches(*second)
"""


def test_a_repeated_launch_gives_the_driver_what_triton_would():
    """The last pair's tensors lose their alignment, so only `finish` may keep its compiled kernel."""
    assert run_python("-c", REPEATS).split() == ["3", "3", "1"]


def test_the_index_kernels_compile():
    script = """
import torch, tq_hf, tq_hf.vectors.pages
from tq_kernels.triton_backend.offline import CompilingBackend

compiler = CompilingBackend(80)
tq_hf.vectors.pages.select_backend = lambda *_: compiler
tq_hf.VectorIndex(40, variant="prod").add(torch.randn(200, 40))
print(*sorted({kernel.name for kernel in compiler.compiled.values() if kernel.asm["cubin"]}))
"""
    assert run_python("-c", script).split() == ["decode", "encode"]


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
