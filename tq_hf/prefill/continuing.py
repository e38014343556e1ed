"""Whether a model gives the same results when it reads a prompt in parts.

Some recurrent layers start afresh unless they get one token, and some models look ahead within a prompt or an image.
"""

import inspect
import weakref
from collections.abc import Collection
from typing import Any

import torch
from transformers import DynamicCache

from ..host.layers import RecurrentLayer
from ..host.private import has_stock_prefill
from ..host.versions import CACHE_KEYWORD

TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")  # a processor adds them, all zero, to text without images
_PART = 4  # tokens
# These differ in parts, and the tests below would miss it: by loops over the cache, a window with no mask, and padding.
_DIFFERENT_IN_PARTS = ("dory", "moshi", "git")
_known: weakref.WeakKeyDictionary[Any, dict[Any, bool]] = weakref.WeakKeyDictionary()


def can_continue(model: Any, token_types: Collection[str], *, token_type: int = 0) -> bool:
    """Whether parts with no token types give what the whole does with these inputs, all of `token_type`."""
    if model.config.model_type in _DIFFERENT_IN_PARTS:
        return False
    if not has_stock_prefill(model) or _counts_from_the_end(model):
        return False
    if not token_types and _is_plainly_causal(model):
        return True
    text_config = model.config.get_text_config(decoder=True)
    trial = (frozenset(token_types), token_type, model.dtype, model.device, repr(vars(text_config)))
    known = _known.setdefault(model, {})
    if trial not in known:
        known[trial] = _agrees_in_parts(model, dict.fromkeys(token_types, token_type))
    return known[trial]


def _counts_from_the_end(model: Any) -> bool:
    """An activated LoRA adapter applies to the last tokens of every forward."""
    adapters = getattr(model, "peft_config", {}).values()
    return any(getattr(adapter, "alora_invocation_tokens", None) for adapter in adapters)


def _is_plainly_causal(model: Any) -> bool:
    """Whether it is one of transformers' own text models, and has only attention layers that say they are causal."""
    if model.config.get_text_config(decoder=True) is not model.config or not getattr(model.config, "is_causal", True):
        return False
    if any(isinstance(layer, RecurrentLayer) for layer in DynamicCache(config=model.config).layers):
        return False
    causal_flags = {module.is_causal for module in model.modules() if hasattr(module, "is_causal")}
    return causal_flags == {True} and type(model).__module__.startswith("transformers.")


def _agrees_in_parts(model: Any, types: dict[str, int]) -> bool:
    positions = torch.arange(2 * _PART, device=model.device).unsqueeze(0)
    takes_positions = "position_ids" in inspect.signature(model.forward).parameters

    def logits(part: torch.Tensor, cache: DynamicCache, types: dict[str, int]) -> torch.Tensor:
        inputs = {name: torch.full_like(part, token_type) for name, token_type in types.items()}
        if takes_positions:
            inputs["position_ids"] = part
        return model(input_ids=part + 1, use_cache=True, **inputs, **{CACHE_KEYWORD: cache}).logits[0].float()

    try:
        with torch.no_grad():
            expected, cache = (
                logits(positions, DynamicCache(config=model.config), types),
                DynamicCache(config=model.config),
            )
            in_parts = torch.cat([logits(part, cache, {}) for part in positions.split(_PART, 1)])
            errors = (in_parts - expected).norm(dim=1)
    except Exception:  # it needs more than tokens, or cannot take several after its first
        return False
    # Either fault changes most of a part's tokens. Rounding may change one, by sending it to another expert.
    error = errors.view(-1, _PART).quantile(0.5, dim=1).max()
    return bool(error <= max(1e-4, 4 * _precision(model)) * expected.norm(dim=1).max())


def _precision(model: Any) -> float:
    """The relative precision of a model's products, which may be coarser than its dtype's."""
    is_coarse = torch.is_autocast_enabled(model.device.type) or getattr(model, "hf_quantizer", None) is not None
    is_coarse |= model.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return torch.finfo(torch.bfloat16 if is_coarse else model.dtype).eps
