"""When the tokens of a `generate` call are all that its cache depends on. Any doubt is a miss, which is only slower."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache, GenerationConfig
from transformers.cache_utils import LinearAttentionCacheLayerMixin

from ..compat import CACHE_KEYWORD
from ..spec.model import stable_rotary_length

# Arguments of `generate`, beside a GenerationConfig's fields, that leave the model's keys and values alone.
_HARMLESS = {
    *("inputs", "input_ids", "attention_mask", "generation_config", "logits_processor", "stopping_criteria"),
    *("prefix_allowed_tokens_fn", "streamer", "tokenizer", "synced_gpus"),
}
# Fields under which `generate` feeds other tokens than the prompt's remainder, or returns something for each of them.
_HARMFUL = ("prefill_chunk_size", "token_healing", "output_attentions", "output_hidden_states")
_CONFIG_FIELDS = set(vars(GenerationConfig()))


def prompt_of(model: Any, arguments: dict[str, Any]) -> np.ndarray | None:
    """The one prompt of a call with no embeddings, images, positions or cache of its own."""
    given = {name for name, value in arguments.items() if value is not None}
    tokens = arguments["inputs"] if "inputs" in given else arguments.get("input_ids")
    if given - _HARMLESS - _CONFIG_FIELDS or model.training or not isinstance(tokens, Tensor):
        return None
    if tokens.dim() != 2 or len(tokens) != 1 or tokens.is_floating_point():
        return None
    return tokens[0].cpu().numpy() if tokens.shape[1] < stable_rotary_length(model.config) else None


def is_plain(config: Any, mode: Any, model_kwargs: dict[str, Any], prompt: np.ndarray) -> bool:
    """Once `generate` has merged its settings and made its mask: one sequence, decoded a token at a time, unpadded."""
    if mode not in ("greedy_search", "sample") or (config.num_return_sequences or 1) > 1:
        return False
    mask = model_kwargs.get("attention_mask")
    is_unpadded = mask is None or (mask.shape == (1, len(prompt)) and bool(mask.all()))
    return is_unpadded and not any(getattr(config, field, None) for field in _HARMFUL)


def can_continue(model: Any) -> bool:
    """Whether several new tokens carry on from a cache. Some recurrent layers start afresh unless they get just one."""
    if any(hasattr(module, "rope_deltas") for module in model.modules()):  # positions that outlive a call with images
        return False
    whole, parts = DynamicCache(config=model.config), DynamicCache(config=model.config)
    if not any(isinstance(layer, LinearAttentionCacheLayerMixin) for layer in whole.layers):
        return True
    tokens = torch.arange(1, 9, device=model.device).unsqueeze(0)
    with torch.no_grad():
        expected = model(tokens, use_cache=True, **{CACHE_KEYWORD: whole}).logits[0, 4:].float()
        for part in tokens.split(4, 1):
            continued = model(part, use_cache=True, **{CACHE_KEYWORD: parts}).logits[0].float()
    return bool((continued - expected).norm() <= max(1e-4, 4 * torch.finfo(model.dtype).eps) * expected.norm())
