"""When a `generate` call's cache depends on its tokens and media alone. Any doubt is a miss, which is only slower."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from ..host.config import stable_rotary_length
from ..host.versions import CHUNKS_CONTINUE_A_CACHE
from ..prefill.continuing import TOKEN_TYPES, can_continue
from .media import Media

# Arguments of `generate`, beside a GenerationConfig's fields, that leave the model's keys and values alone.
_HARMLESS = {
    *("inputs", "input_ids", "attention_mask", "generation_config", "logits_processor", "stopping_criteria"),
    *("prefix_allowed_tokens_fn", "streamer", "tokenizer", "synced_gpus"),
}
# Fields under which `generate` feeds other tokens than the prompt's remainder, or returns something for each of them.
_HARMFUL = ("token_healing", "output_attentions", "output_hidden_states")
_CONFIG_FIELDS = set(vars(GenerationConfig()))


def tokens_in(arguments: dict[str, Any]) -> Tensor | None:
    tokens = arguments["inputs"] if arguments.get("inputs") is not None else arguments.get("input_ids")
    return tokens if isinstance(tokens, Tensor) and tokens.dim() == 2 and not tokens.is_floating_point() else None


def why_not_by_tokens(model: Any, arguments: dict[str, Any], media: Media | None) -> str | None:
    """Why the call cannot use a prefix. None for one prompt with no embeddings, positions or cache of its own."""
    given = {name for name, value in arguments.items() if value is not None}
    given -= {name for name in given & {*TOKEN_TYPES} if not torch.as_tensor(arguments[name]).any()}
    if media is not None:
        given -= {*media.inputs, *media.types}
    if others := given - _HARMLESS - _CONFIG_FIELDS:
        return f"the call has {', '.join(sorted(others))}"
    if model.training:
        return "the model is in training mode"
    if (tokens := tokens_in(arguments)) is None or len(tokens) != 1:
        return "the call does not have one row of tokens"
    if tokens.shape[1] >= stable_rotary_length(model.config):
        return "the model changes its rotary frequencies at this length"
    if not can_continue(model, [name for name in TOKEN_TYPES if arguments.get(name) is not None]):
        return "the model reads a prompt differently in parts"
    return None


def is_plain(config: Any, mode: Any, model_kwargs: dict[str, Any], prompt: np.ndarray) -> bool:
    """Whether the call, with its merged settings and its mask, decodes one unpadded sequence a token at a time."""
    if mode not in ("greedy_search", "sample") or (config.num_return_sequences or 1) > 1:
        return False
    if config.prefill_chunk_size is not None and not CHUNKS_CONTINUE_A_CACHE:
        return False
    mask = model_kwargs.get("attention_mask")
    is_unpadded = mask is None or (mask.shape == (1, len(prompt)) and bool(mask.all()))
    return is_unpadded and not any(getattr(config, field, None) for field in _HARMFUL)
