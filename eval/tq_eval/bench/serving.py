"""transformers' continuous batching, with its own cache and with ours."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import transformers
from transformers import AutoModelForCausalLM, GenerationConfig

from tq_hf import enable
from tq_hf.internals import held_bytes

from .meters import Result, interleaved
from .shapes import STOCK, Workload, narrow_llama_8b, ours

_BLOCK = 256  # tokens, the engine's default
_BATCH_TOKENS = 1024


@contextlib.contextmanager
def engine(network: Any, bits: float | None, tokens: int, shares: bool = False, **options: Any) -> Iterator[Any]:
    """A batching engine with the memory that the stock engine needs for so many tokens."""
    batching = transformers.ContinuousBatchingConfig(
        num_blocks=-(-tokens // _BLOCK), max_batch_tokens=_BATCH_TOKENS, allow_block_sharing=shares, safety_margin=0.0
    )
    with enable(network, bits=bits, **options) if bits else contextlib.nullcontext():
        manager = network.init_continuous_batching(GenerationConfig(do_sample=False, eos_token_id=-1), batching)
        manager.warmup()
    try:
        yield manager
    finally:
        manager.destroy()


class Capacity(NamedTuple):
    requests: int
    nbytes: int


def requests_held(network: Any, bits: float | None, *, tokens: int, room_for: int) -> Capacity:
    """Asks the engine's own allocator for requests until it refuses."""
    from transformers.generation.continuous_batching import RequestState

    with engine(network, bits, room_for * tokens) as manager:
        cache, requests = manager.batch_processor.cache, 0
        while cache.can_store_request_tokens(RequestState(request_id=str(requests), initial_tokens=[]), tokens):
            requests += 1
        return Capacity(requests, held_bytes(cache))


def capacity(work: Workload, device: torch.device) -> Iterator[Result]:
    config = narrow_llama_8b(1)
    with device:
        network = AutoModelForCausalLM.from_config(config, dtype=torch.float16).eval()
    tokens = 4096
    case = f"serving: a Llama-3.1-8B layer's pool, a request of {tokens:,}"
    for name, bits in ((STOCK, None), (ours(4), 4)):
        held = requests_held(network, bits, tokens=tokens, room_for=32)
        note = f"{held.requests} requests in {held.nbytes / 1e6:.0f} MB"
        yield Result.of_bytes(case, name, held.nbytes / held.requests, note)


def throughput(work: Workload, network: Any) -> Iterator[Result]:
    """Tokens a second, from the first request's arrival to the last token, and while all requests decode."""
    requests, tokens = work.serving_size
    prompts = torch.randint(network.config.vocab_size, (requests, tokens)).tolist()
    decoding: dict[str, list[float]] = {STOCK: [], ours(4): []}

    def serve(name: str) -> float:
        with engine(network, None if name == STOCK else 4, requests * (tokens + work.steps + _BLOCK)) as manager:
            manager.start()
            manager.add_requests(prompts, max_new_tokens=work.steps, record_timestamps=True)
            results = [manager.get_result(timeout=3600) for _ in prompts]
        times = [result.timestamps for result in results]
        all_started, end = max(moments[0] for moments in times), max(moments[-1] for moments in times)
        decoding[name].append((end - all_started) / sum(time > all_started for moments in times for time in moments))
        return (end - min(result.created_time for result in results)) / (requests * work.steps)

    case = f"serving {work.model_name}, {requests} × {tokens:,}"
    whole = interleaved(
        f"{case}, a token with its prefill", {name: functools.partial(serve, name) for name in decoding}, 1
    )
    finished = {name: steps.pop for name, steps in decoding.items() if steps}
    alone = interleaved(f"{case}, a decoded token", finished, 1)
    for result in (*whole.values(), *alone.values()):
        result.note = result.note or f"{1 / result.median:.1f} tokens a second"
        yield result
