"""How long a run will take, from a few short timings."""

import os

import torch

from ...bench.meters import seconds
from ...running.methods import make_cache
from ...running.models import Model, next_logits
from ...running.prefill import MOST_SHARED_TOKENS

_TIMED_TOKENS = 1024
_ANSWER_TOKENS = 30  # a typical answer's


def estimated_seconds(model: Model, methods: list[str], prompt_lengths: list[int]) -> float:
    """Rough, and low for long prompts: a step is taken to cost what it does after a short one."""
    network, config = model.network, model.config.get_text_config(decoder=True)
    prompt = torch.zeros((1, min(_TIMED_TOKENS, max(prompt_lengths), model.context - 4)), dtype=torch.long)

    def timed(method: str) -> tuple[float, float]:
        cache = make_cache(method, model.config)
        prefill = seconds(lambda: next_logits(network, prompt, cache))
        return prefill, min(seconds(lambda: next_logits(network, prompt[:, :1], cache)) for _ in range(3))

    prefills, steps = zip(*map(timed, methods), strict=True)
    # At this length, causal attention takes as many multiply-adds as the weights do.
    even_length = network.num_parameters(exclude_embeddings=True) / (config.num_hidden_layers * config.hidden_size)

    def cost(length: int) -> float:
        return length * (1 + length / even_length)

    total = 0.0
    for length in prompt_lengths:
        repeats = 1 if length <= MOST_SHARED_TOKENS else len(methods)
        total += repeats * min(prefills) * cost(length) / cost(prompt.shape[1]) + _ANSWER_TOKENS * sum(steps)
    return total / int(os.environ.get("WORLD_SIZE", 1))
