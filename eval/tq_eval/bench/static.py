"""The GPU attention kernel's inner loop, counted in its sm_90 machine code. A proxy for speed, not a timing."""

import json
import time
from pathlib import Path
from typing import Any

import torch

from tq_hf import TurboQuantCache
from tq_hf.internals import PAGE, Attention, operations

from ..errors import UserError
from ..report.table import aligned
from .shapes import BITS, llama_8b, random_tokens, step

_WARP = 32


def count(bits: float, capability: int = 90) -> dict[str, Any]:
    try:
        import triton

        from tq_kernels.triton_backend.offline import CompilingBackend, disassemble

        compiler = CompilingBackend(capability)
    except (ImportError, ValueError) as error:
        raise UserError(f"--static needs Triton's compiler, which runs on Linux: {error}") from None
    config = llama_8b(1)
    query, keys, values = random_tokens(config, (1, 4 * PAGE), dtype=torch.bfloat16)
    cache = TurboQuantCache(config, bits=bits, backend="torch")
    step(cache, query, keys, values)
    start = time.perf_counter()
    operations.attend(compiler, cache.layers[0].store, query, Attention(scale=1.0))
    compile_seconds, code = time.perf_counter() - start, disassemble(compiler.launches[0])
    # One pass of the loop is one warp over one page of keys and values, for up to eight query heads.
    return {
        "bits": bits,
        "instructions_a_value": round(code.longest_loop.total() * _WARP / (2 * PAGE * config.head_dim), 3),
        "tensor_core_instructions": code.longest_loop["HMMA"],
        "registers": code.registers,
        "spilled_bytes": code.spilled_bytes,
        "compile_seconds": round(compile_seconds, 1),
        "triton": triton.__version__,
        "loop": dict(code.longest_loop.most_common()),
    }


def run_static(out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    print("A proxy, not a timing: the decode kernel's inner loop in sm_90 code, in Llama-3.1-8B's shapes.", flush=True)
    rows = [count(bits) for bits in BITS]
    names = [name for name in rows[0] if name != "loop"]
    print(aligned([[name.replace("_", " ") for name in names], *([str(row[name]) for name in names] for row in rows)]))
    (out / "bench-static.json").write_text(json.dumps({"proxy": "sm_90", "kernels": rows}, indent=1), encoding="utf-8")
