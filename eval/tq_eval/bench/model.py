"""A whole model with random weights: prefill, `generate`, and peak memory."""

import collections
import contextlib
import functools
import gc
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from transformers import AutoModelForCausalLM, Cache, CompileConfig, DynamicCache, StaticCache

from tq_hf import TurboQuantCache
from tq_hf.internals import PAGE, AdaptiveRecipe, held_bytes, without_cudnn

from ..running.methods import make_cache
from ..running.models import next_logits
from ..running.timing import Generation, timed_generate
from .meters import Result, interleaved, peak_bytes, seconds
from .shapes import DYNAMIC, STATIC, Size, Workload, contenders, fill, filled, label, ours, random_tokens


def build(work: Workload, device: torch.device) -> Any:
    with device:
        return AutoModelForCausalLM.from_config(work.model, dtype=work.dtype).eval()


def _filled(network: Any, method: str, size: Size) -> Cache:
    tokens = random_tokens(network.config, size, dtype=network.dtype, device=network.device)
    return filled(method, network.config, *tokens)


def _generate(network: Any, batch: int, steps: int, cache: Cache, **options: Any) -> Generation:
    prompt = torch.ones((batch, int(cache.get_seq_length()) + 1), dtype=torch.long)
    return timed_generate(network, prompt, cache, max_new_tokens=steps + 1, **options)


def prefill(work: Workload, network: Any) -> Iterator[Result]:
    prompt = torch.randint(network.config.vocab_size, (1, work.prefill_tokens))

    def time_prefill(method: str, length: int = work.prefill_tokens) -> float:
        return seconds(lambda: next_logits(network, prompt[:, :length], make_cache(method, network.config)))

    timers = {name: functools.partial(time_prefill, method) for name, method in contenders().items()}
    case = f"{work.model_name} prefill, {label((1, work.prefill_tokens))}"
    yield from interleaved(case, timers, work.model_rounds, lambda name: time_prefill(contenders()[name], 256)).values()


def decode(work: Workload, network: Any, size: Size) -> Iterator[Result]:
    def time_step(method: str, steps: int = work.steps) -> float:
        with without_cudnn():
            return _generate(network, size[0], steps, _filled(network, method, size)).decode_seconds / steps

    timers = {name: functools.partial(time_step, method) for name, method in contenders().items()}
    case = f"{work.model_name} generate step, {label(size)}"
    for result in interleaved(case, timers, work.model_rounds, lambda name: time_step(contenders()[name], 2)).values():
        result.note = result.note or f"{size[0] / result.median:.1f} tokens a second"
        yield result


def tokens_in_turn(work: Workload, network: Any, size: Size) -> Iterator[Result]:
    builders = {name: functools.partial(make_cache, method, network.config) for name, method in contenders().items()}
    return _tokens_in_turn(work, network, size, builders, case=f"{work.model_name} token, {label(size)}")


def beside_both_stock_caches(work: Workload, device: torch.device) -> Iterator[Result]:
    """Nothing is compiled."""
    network, size = build(work, device), work.decode_sizes[0]
    builders = {
        DYNAMIC: lambda: DynamicCache(config=work.model),
        STATIC: lambda: StaticCache(work.model, max_cache_len=size[1] + work.steps + 1),
        ours(4): lambda: TurboQuantCache(work.model),
    }
    with without_cudnn():
        for result in _tokens_in_turn(work, network, size, builders, case=f"{work.model_name} step, {label(size)}"):
            result.note = f"{size[0] / result.median:.2f} tokens a second"
            yield result


def _tokens_in_turn(
    work: Workload, network: Any, size: Size, builders: Mapping[str, Callable[[], Cache]], *, case: str
) -> Iterator[Result]:
    """The caches take turns at every token, since a shared CPU's speed drifts by more than they differ."""
    token, rounds = torch.ones((size[0], 1), dtype=torch.long), collections.defaultdict(list)
    history = random_tokens(network.config, size, dtype=network.dtype, device=network.device)
    for _ in range(work.model_rounds):
        caches = {name: fill(builder(), *history) for name, builder in builders.items()}
        totals = dict.fromkeys(caches, 0.0)
        for step in range(-1, work.steps):  # the first warms up
            for name, cache in caches.items():
                totals[name] += (step >= 0) * seconds(functools.partial(next_logits, network, token, cache))
        for name, total in totals.items():
            rounds[name].append(total / work.steps)
        del caches, cache  # before the next are filled
    for name, samples in rounds.items():
        yield Result.of_seconds(case, name, samples)


def compiled(work: Workload, network: Any) -> Iterator[Result]:
    """Caches of fixed size in one graph, each at the largest batch that fits."""
    tokens, config = work.decode_sizes[0][1], network.config
    case, room = f"{work.model_name} compiled, a token at {tokens:,}", tokens + work.steps * (work.model_rounds + 1)
    mode = "reduce-overhead" if work.compiler == "inductor" else None
    compile_config: Any = CompileConfig(fullgraph=True, backend=work.compiler, mode=mode)  # type: ignore[arg-type]
    compile_config._compile_all_devices = True
    builders: dict[str, Callable[[], Cache]] = {
        STATIC: lambda: StaticCache(config, max_cache_len=room),
        ours(4): lambda: TurboQuantCache(config, bits=4, max_cache_len=room),
    }

    def at_batch(name: str, batch: int) -> Result:
        # One row's tokens, expanded: the whole batch's would take memory that neither cache needs.
        row = random_tokens(config, (1, tokens), dtype=network.dtype, device=network.device)
        cache = fill(builders[name](), *(tensor.expand(batch, -1, -1, -1) for tensor in row))

        def time_token() -> float:
            generation = _generate(network, batch, work.steps - 1, cache, compile_config=compile_config)
            return 1 / generation.tokens_a_second

        result = interleaved(case, {name: time_token}, work.model_rounds, warm_up=lambda _: time_token())[name]
        result.note = result.note or f"{1 / result.median:.1f} tokens a second at batch {batch}"
        return result

    dense_row_bytes = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * room * 2
    row_bytes = {STATIC: dense_row_bytes, ours(4): TurboQuantCache.estimate(config, room, dtype=work.dtype, bits=4)}
    for name in builders:
        result = Result.out_of_memory(case, name)
        for batch in work.compiled_batches:
            if batch * row_bytes[name] > _room_for_a_cache(network):
                continue  # each try compiles, which takes minutes
            torch.compiler.reset()
            gc.collect()
            with contextlib.suppress(torch.OutOfMemoryError):
                result = at_batch(name, batch)
            if not result.failed:
                break
        yield result


def _room_for_a_cache(network: Any) -> float:
    """A tenth of a GPU is left for the step itself."""
    if network.device.type != "cuda":
        return math.inf
    return 0.9 * torch.cuda.get_device_properties(network.device).total_memory - network.get_memory_footprint()


def memory(work: Workload, network: Any, size: Size) -> Iterator[Result]:
    """The memory in use at the costliest step: the one that packs a page and grows the storage."""
    size = (size[0], size[1] // PAGE * PAGE + AdaptiveRecipe().window - 2)
    config = network.config
    layer_bytes = 2 * size[0] * config.num_key_value_heads * size[1] * config.head_dim * work.dtype.itemsize
    held = []

    def run(cache: Cache) -> None:
        _generate(network, size[0], 2, cache)
        held.append(held_bytes(cache))

    case = f"{work.model_name} peak above weights, {label(size)}"
    for name, method in contenders().items():
        try:
            peak = peak_bytes(functools.partial(_filled, network, method, size), run)
        except torch.OutOfMemoryError:
            yield Result.out_of_memory(case, name)
            continue
        note = f"the cache, and {(peak - held[-1]) / layer_bytes:.2f} of a dense layer"
        yield Result.of_bytes(case, name, peak, note)
