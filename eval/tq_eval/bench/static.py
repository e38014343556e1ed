"""What can be known of the GPU kernels without a GPU: their sm_90 machine code, and the host's time to launch them."""

import json
import time
from pathlib import Path
from typing import Any

import torch

from tq_hf import TurboQuantCache
from tq_hf.internals import PAGE, Attention, operations, select_backend

from ..inputs.errors import UserError
from ..report.table import aligned
from .shapes import BITS, llama_8b, random_tokens, step

_WARP = 32


@torch.no_grad()
def count_instructions(gpu: Any, bits: float) -> dict[str, Any]:
    from tq_kernels.triton_backend.mock_gpu.machine_code import disassemble

    config = llama_8b(1)
    query, keys, values = random_tokens(config, (1, 4 * PAGE), dtype=torch.bfloat16)
    cache: Any = TurboQuantCache(config, bits=bits, backend="torch")
    step(cache, query, keys, values)
    start = time.perf_counter()
    operations.attend(select_backend("triton", keys.device), cache.layers[0].store, query, Attention(scale=1.0))
    compile_seconds = time.perf_counter() - start
    code = disassemble(next(launch.kernel for launch in reversed(gpu.launches) if launch.kernel.name == "attend"))
    # One pass of the loop is one warp over one page of keys and values, for up to eight query heads.
    return {
        "bits": bits,
        "instructions_a_value": round(code.longest_loop.total() * _WARP / (2 * PAGE * config.head_dim), 3),
        "tensor_core_instructions": code.longest_loop["HMMA"],
        "registers": code.registers,
        "spilled_bytes": code.spilled_bytes,
        "compile_seconds": round(compile_seconds, 1),
        "loop": dict(code.longest_loop.most_common()),
    }


def _table(rows: list[dict[str, Any]]) -> str:
    names = [name for name in rows[0] if name != "loop"]
    return aligned([[name.replace("_", " ") for name in names], *([str(row[name]) for name in names] for row in rows)])


def run_static(out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    try:
        import triton

        from tq_kernels.triton_backend.mock_gpu.driver import MockGpu

        from .host_time import host_times

        gpu = MockGpu(90)
    except (ImportError, ValueError, FileNotFoundError) as error:
        raise UserError(f"--static needs Triton's compiler, which runs on Linux, and a C compiler: {error}") from None
    print(f"Proxies in Llama-3.1-8B's shapes, from Triton {triton.__version__}.", flush=True)
    with gpu:
        kernels, steps = [count_instructions(gpu, bits) for bits in BITS], list(host_times(gpu))
    print(f"\nThe attention kernel's inner loop in sm_90 code:\n{_table(kernels)}")
    print(f"\nOne layer's uncompiled step at 4 bits:\n{_table(steps)}")
    report = {"proxy": "sm_90", "triton": triton.__version__, "kernels": kernels, "steps": steps}
    (out / "bench-static.json").write_text(json.dumps(report, indent=1), encoding="utf-8")
