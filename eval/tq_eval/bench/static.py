"""What can be known of the GPU kernels without a GPU: their sm_90 machine code, and the host's time to launch them."""

import json
import statistics
import time
from pathlib import Path
from typing import Any

import torch

from tq_hf import TurboQuantCache
from tq_hf.internals import PAGE, Attention, operations

from ..errors import UserError
from ..report.table import aligned
from .meters import seconds
from .shapes import BITS, filled, llama_8b, random_tokens, step

_WARP = 32
_ROUNDS = 15
_HOST_TOKENS = (1024, 32768)


def _host_microseconds(bits: float, tokens: int, compiler: Any) -> int:
    """Of an uncompiled layer step, up to the CUDA driver. Each round covers a page, so it also packs one."""
    config = llama_8b(1)
    cache: Any = filled(f"turboquant:{bits}", config, *random_tokens(config, (1, tokens), dtype=torch.bfloat16))
    cache.layers[0].backend = compiler
    new = random_tokens(config, (1, 1), dtype=torch.bfloat16)

    def one_step() -> None:
        step(cache, *new)
        compiler.started.clear()

    return round(1e6 * statistics.median(seconds(one_step, PAGE) for _ in range(_ROUNDS)))


@torch.no_grad()
def count(bits: float, capability: int = 90, host_tokens: tuple[int, ...] = ()) -> dict[str, Any]:
    try:
        import triton

        from tq_kernels.triton_backend.offline import CompilingBackend, disassemble

        compiler = CompilingBackend(capability)
    except (ImportError, ValueError) as error:
        raise UserError(f"--static needs Triton's compiler, which runs on Linux: {error}") from None
    config = llama_8b(1)
    query, keys, values = random_tokens(config, (1, 4 * PAGE), dtype=torch.bfloat16)
    cache: Any = TurboQuantCache(config, bits=bits, backend="torch")
    step(cache, query, keys, values)
    start = time.perf_counter()
    operations.attend(compiler, cache.layers[0].store, query, Attention(scale=1.0))
    compile_seconds, code = time.perf_counter() - start, disassemble(compiler.compiled[compiler.started[0].code])
    # One pass of the loop is one warp over one page of keys and values, for up to eight query heads.
    return {
        "bits": bits,
        "instructions_a_value": round(code.longest_loop.total() * _WARP / (2 * PAGE * config.head_dim), 3),
        "tensor_core_instructions": code.longest_loop["HMMA"],
        "registers": code.registers,
        "spilled_bytes": code.spilled_bytes,
        "compile_seconds": round(compile_seconds, 1),
        **{f"host_microseconds_at_{tokens}": _host_microseconds(bits, tokens, compiler) for tokens in host_tokens},
        "triton": triton.__version__,
        "loop": dict(code.longest_loop.most_common()),
    }


def run_static(out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    print(
        "Proxies, in Llama-3.1-8B's shapes: the decode kernel's inner loop in sm_90 code, and a step's host time.",
        flush=True,
    )
    rows = [count(bits, host_tokens=_HOST_TOKENS) for bits in BITS]
    names = [name for name in rows[0] if name != "loop"]
    print(aligned([[name.replace("_", " ") for name in names], *([str(row[name]) for name in names] for row in rows)]))
    (out / "bench-static.json").write_text(json.dumps({"proxy": "sm_90", "kernels": rows}, indent=1), encoding="utf-8")
