"""A token of a narrow model with latent attention, under `enable` and without."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from transformers import AutoModelForCausalLM, Cache, DeepseekV3Config, DynamicCache

from tq_hf import TurboQuantCache, enable

from ..running.models import next_logits
from .meters import Result, interleaved, require_close, seconds
from .shapes import DYNAMIC, Workload, ours

_STEPS = 4
_TOLERANCE = 0.2  # of logits from random weights, which magnify any rounding


def token(work: Workload, device: torch.device, *, tokens: int, latent: int, heads: int) -> Iterator[Result]:
    narrow: dict[str, Any] = {"hidden_size": 256, "intermediate_size": 256, "q_lora_rank": 256, "vocab_size": 512}
    narrow |= {"num_hidden_layers": 2, "first_k_dense_replace": 2, "max_position_embeddings": 1 << 17}
    config = DeepseekV3Config(**narrow, kv_lora_rank=latent, num_attention_heads=heads, num_key_value_heads=heads)
    with device:
        network = AutoModelForCausalLM.from_config(config, dtype=work.dtype).eval()
    history = [
        torch.randn(1, 1, tokens, dim, dtype=work.dtype, device=device) for dim in (latent, config.qk_rope_head_dim)
    ]
    caches: dict[str, Cache] = {DYNAMIC: DynamicCache(config=config), ours(4): TurboQuantCache(network)}
    for cache in caches.values():
        for layer in range(config.num_hidden_layers):
            cache.update(*history, layer)
    steps = {
        name: functools.partial(next_logits, network, torch.ones((1, 1)).long(), cache)
        for name, cache in caches.items()
    }
    with enable(network):  # it leaves another cache's steps as they are
        require_close("latent attention", steps[ours(4)](), steps[DYNAMIC](), _TOLERANCE)
        timers = {name: functools.partial(seconds, step, _STEPS) for name, step in steps.items()}
        yield from interleaved(
            f"token at {tokens:,}, {heads} heads on a latent of {latent}", timers, work.model_rounds
        ).values()
