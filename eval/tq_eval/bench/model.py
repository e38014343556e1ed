"""A whole model with random weights: prefill, `generate`, and peak memory."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from transformers import AutoModelForCausalLM, Cache

from tq_hf.internals import PAGE, AdaptiveRecipe, held_bytes

from ..methods import make_cache
from ..models import next_logits
from ..timing import Generation, timed_generate
from .meters import Result, interleaved, peak_bytes, seconds
from .shapes import Size, Workload, contenders, filled, label, random_tokens


def build(work: Workload, device: torch.device) -> Any:
    with device:
        return AutoModelForCausalLM.from_config(work.model, dtype=work.dtype).eval()


def _filled(network: Any, method: str, size: Size) -> Cache:
    tokens = random_tokens(network.config, size, dtype=network.dtype, device=network.device)
    return filled(method, network.config, *tokens)


def _generate(network: Any, batch: int, steps: int, cache: Cache) -> Generation:
    prompt = torch.ones((batch, cache.get_seq_length() + 1), dtype=torch.long)
    return timed_generate(network, prompt, cache, max_new_tokens=steps + 1)


def prefill(work: Workload, network: Any) -> Iterator[Result]:
    prompt = torch.randint(network.config.vocab_size, (1, work.prefill_tokens))

    def time_prefill(method: str, length: int = work.prefill_tokens) -> float:
        return seconds(lambda: next_logits(network, prompt[:, :length], make_cache(method, network.config)))

    for method in contenders().values():
        time_prefill(method, 256)
    timers = {name: functools.partial(time_prefill, method) for name, method in contenders().items()}
    yield from interleaved(
        f"{work.model_name} prefill, {label((1, work.prefill_tokens))}", timers, work.model_rounds
    ).values()


def decode(work: Workload, network: Any, size: Size) -> Iterator[Result]:
    def time_step(method: str, steps: int = work.steps) -> float:
        return _generate(network, size[0], steps, _filled(network, method, size)).decode_seconds / steps

    for method in contenders().values():
        time_step(method, 2)
    timers = {name: functools.partial(time_step, method) for name, method in contenders().items()}
    for result in interleaved(f"{work.model_name} generate step, {label(size)}", timers, work.model_rounds).values():
        result.note = f"{size[0] / result.median:.1f} tokens a second"
        yield result


def memory(work: Workload, network: Any, size: Size) -> Iterator[Result]:
    """At the costliest step: the one that packs a page and grows the storage."""
    size = (size[0], size[1] // PAGE * PAGE + AdaptiveRecipe().window - 2)
    config = network.config
    layer_bytes = 2 * size[0] * config.num_key_value_heads * size[1] * config.head_dim * work.dtype.itemsize
    held = []

    def run(cache: Cache) -> None:
        _generate(network, size[0], 2, cache)
        held.append(held_bytes(cache))

    for name, method in contenders().items():
        peak = peak_bytes(functools.partial(_filled, network, method, size), run)
        note = f"the cache, and {(peak - held[-1]) / layer_bytes:.2f} of a dense layer"
        yield Result(f"{work.model_name} peak above weights, {label(size)}", name, "bytes", peak, peak, peak, note=note)
