"""What can be known of the GPU's attention kernel without a GPU: its machine code."""

import json
import time
from pathlib import Path
from typing import Any

import torch

from tq_hf import TurboQuantCache
from tq_hf.internals import PAGE

from ..inputs.errors import UserError
from ..report.table import aligned
from .shapes import BITS, llama_8b, random_tokens, step

_WARP = 32


@torch.no_grad()
def count_instructions(bits: float, capability: int = 90) -> dict[str, Any]:
    from tq_kernels.triton_backend.machine_code import H100, T4, attention_on

    config, (gpu, dtype) = llama_8b(1), {90: (H100, torch.bfloat16), 75: (T4, torch.float16)}[capability]
    query, keys, values = random_tokens(config, (1, 4 * PAGE), dtype=dtype)
    cache: Any = TurboQuantCache(config, bits=bits, backend="torch")
    step(cache, query, keys, values)
    start = time.perf_counter()
    code = attention_on(gpu, cache.layers[0].store, query)
    compile_seconds = time.perf_counter() - start
    # One pass of the loop is one warp over one page of keys and values, for up to eight query heads.
    return {
        "code": f"sm_{capability}",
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
    except ImportError as error:
        raise UserError(f"--static needs Triton's compiler, which runs on Linux: {error}") from None
    if triton.knobs.runtime.interpret:
        raise UserError("Triton cannot compile while it interprets. Unset TRITON_INTERPRET.")
    print(f"Proxies in Llama-3.1-8B's shapes, from Triton {triton.__version__}.", flush=True)
    kernels = [count_instructions(bits) for bits in BITS] + [count_instructions(4, capability=75)]
    print(f"\nThe attention kernel's inner loop:\n{_table(kernels)}")
    report = {"triton": triton.__version__, "kernels": kernels}
    (out / "bench-static.json").write_text(json.dumps(report, indent=1), encoding="utf-8")
