"""The host's share of an uncompiled layer step on a GPU: all up to the CUDA driver, Triton's launcher included."""

import itertools
import json
import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from mock_gpu.driver import MockGpu
from mock_gpu.waits import counting_waits
from tq_eval.bench.meters import seconds
from tq_eval.bench.serving import engine
from tq_eval.bench.shapes import fill, llama_8b, narrow_llama_8b, random_tokens, step
from tq_hf import TurboQuantCache
from tq_hf.internals import PAGE, SUPPORTS_BATCHING, select_backend

_ROUNDS = 9  # of a page each, so that every round packs one
_STEPS = (_ROUNDS + 2) * PAGE
_REQUESTS, _SERVED_LAYERS = 16, 8
Step = Callable[[], Any]


def _cache_step(tokens: int, is_fixed: bool) -> Step:
    """The mock GPU computes nothing, so the torch back end fills the cache."""
    config = llama_8b(1)
    cache: Any = TurboQuantCache(config, backend="torch", max_cache_len=tokens + _STEPS if is_fixed else None)
    fill(cache, *random_tokens(config, (1, tokens), dtype=torch.bfloat16))
    cache.layers[0].backend = select_backend("triton", torch.device("cpu"))
    query, keys, values = random_tokens(config, (1, 1), dtype=torch.bfloat16)
    return lambda: step(cache, query, keys, values)


@contextmanager
def _served_forward(tokens: int) -> Iterator[Step]:
    """Made-up requests, whose pages fall due at different steps."""
    from transformers.generation.continuous_batching import RequestState

    config = narrow_llama_8b(_SERVED_LAYERS)
    network = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    _, keys, values = random_tokens(config, (1, _REQUESTS), dtype=torch.bfloat16)
    query = keys.repeat_interleave(config.num_attention_heads // config.num_key_value_heads, 1)
    lengths = {str(number): tokens + 7 * number for number in range(_REQUESTS)}
    with engine(network, bits=4, tokens=_REQUESTS * (tokens + _STEPS)) as manager:
        cache, steps = manager.batch_processor.cache, itertools.count()
        for name, length in lengths.items():
            cache.can_store_request_tokens(RequestState(request_id=name, initial_tokens=[]), length + _STEPS)

        def forward() -> None:
            steps_taken = next(steps)
            for name, length in lengths.items():
                cache.extend_read_and_write_indices(name, length + steps_taken, 1)
            for layer in range(_SERVED_LAYERS):
                step(cache, query, keys, values, layer)

        yield forward


def _measure(gpu: MockGpu, case: str, run: Step, layers: int = 1) -> dict[str, Any]:
    seconds(run, PAGE)  # compiles
    gpu.launches.clear()
    with counting_waits() as waits:
        seconds(run, PAGE)
    launches = len(gpu.launches) / (PAGE * layers)
    gpu.record(False)
    microseconds = 1e6 * statistics.median(seconds(run, PAGE) for _ in range(_ROUNDS)) / layers
    gpu.record(True)
    return {
        "case": case,
        "host_microseconds": round(microseconds),
        "launches": round(launches, 2),
        "waits": waits.total(),
    }


@torch.no_grad()
def host_times(gpu: MockGpu) -> Iterator[dict[str, Any]]:
    for tokens, is_fixed in itertools.product((1024, 32768), (False, True)):
        case = f"{'fixed' if is_fixed else 'growing'}, {tokens:,} tokens"
        yield _measure(gpu, case, _cache_step(tokens, is_fixed))
    if SUPPORTS_BATCHING:
        with _served_forward(1024) as forward:
            yield _measure(gpu, f"served, {_REQUESTS} requests", forward, _SERVED_LAYERS)


if __name__ == "__main__":
    with MockGpu(90) as mock:
        for row in host_times(mock):
            print(json.dumps(row), flush=True)
