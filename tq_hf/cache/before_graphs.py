"""Allocating a fixed cache before `generate` compiles its prefill. A graph must find its buffers in place.

`generate` does this for a StaticCache of its own, and tells any other cache neither the batch size nor the device. So
the cache looks up the call stack for them, when it is asked for the sizes of a mask.
"""

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache, GenerationMixin

from .compat import CACHE_KEYWORD

_PREFILL = inspect.unwrap(GenerationMixin._prefill).__code__


class Prefill(NamedTuple):
    model: Any
    rows: int

    def sample_tokens(self) -> dict[int, tuple[Tensor, Tensor]]:
        """By layer, keys and values of no tokens. Only a forward shows their heads, dtype and device."""
        cache = DynamicCache(config=self.model.config)
        tokens = torch.zeros((self.rows, 1), dtype=torch.long, device=self.model.device)
        self.model.base_model(input_ids=tokens, use_cache=True, **{CACHE_KEYWORD: cache})
        return {
            index: (layer.keys[:, :, :0], layer.values[:, :, :0])
            for index, layer in enumerate(cache.layers)
            if getattr(layer, "keys", None) is not None
        }


def prefill_to_be_compiled() -> Prefill | None:
    """The `generate` call that is about to prefill on this thread, if it may do so in a graph."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not _PREFILL:
        frame = frame.f_back
    if frame is None:
        return None
    model, generation_config, prompts = (frame.f_locals[name] for name in ("self", "generation_config", "input_ids"))
    is_compiled_by_user = "forward" in vars(model) or model._compiled_call_impl is not None
    if generation_config.prefill_chunk_size is None and not is_compiled_by_user:
        return None
    return Prefill(model, rows=len(prompts))
