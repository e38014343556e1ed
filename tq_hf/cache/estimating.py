"""A cache as it would be at some length, on the meta device: every tensor has its size, and none has memory."""

import copy
from typing import Any

import torch
from transformers import AutoModel, DynamicCache, PreTrainedConfig
from transformers.cache_utils import CacheLayerMixin, LinearAttentionCacheLayerMixin

from . import editing, paging
from .compat import CACHE_KEYWORD
from .layer import PackedLayer


def _one_token(config: PreTrainedConfig, batch_size: int, dtype: torch.dtype) -> DynamicCache:
    """Only the model itself knows what it caches: latents, heads that differ by layer, recurrent states."""
    config = copy.deepcopy(config.get_text_config(decoder=True))
    config._attn_implementation, config._experts_implementation = "eager", "batched_mm"  # these look at no values
    cache = DynamicCache(config=config)
    try:
        with torch.device("meta"), torch.no_grad():
            model = AutoModel.from_config(config, dtype=dtype).eval()
            model(input_ids=torch.zeros((batch_size, 1), dtype=torch.long), use_cache=True, **{CACHE_KEYWORD: cache})
    except Exception as error:  # whatever this model's code does without values
        raise ValueError(
            f"Cannot estimate the cache of a {config.model_type} model, which does not run without weights "
            f"({type(error).__name__}: {error}). Fill a short cache, and scale its nbytes."
        ) from error
    return cache


def fill_on_meta_device(
    layers: list[Any], config: PreTrainedConfig, *, tokens: int, batch_size: int, dtype: torch.dtype | None
) -> None:
    samples = _one_token(config, batch_size, dtype or config.dtype or torch.float32).layers
    for layer, sample in zip(layers, samples, strict=True):
        if isinstance(layer, LinearAttentionCacheLayerMixin):
            layer.conv_states, layer.recurrent_states = sample.conv_states, sample.recurrent_states
        if not isinstance(layer, CacheLayerMixin) or not sample.is_initialized:
            continue
        if isinstance(layer, PackedLayer):
            layer.lazy_initialization(sample.keys, sample.values)
            assert layer.store is not None
            packed = layer.policy.packable(tokens)
            layer.adopt(editing.with_tail(layer.store, max(1, tokens - packed), range(0)), length=tokens, packed=0)
            layer.store = paging.reserved(layer.store, layer.ledger, range(packed))
        else:
            for count in (tokens - 1, 1):  # a sliding layer lets go of a long prompt only at the next step
                layer.update(sample.keys.expand(-1, -1, count, -1), sample.values.expand(-1, -1, count, -1))
