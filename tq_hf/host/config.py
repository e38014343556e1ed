"""What a model's config says of its shape and its context."""

import json
import math
from typing import Any, TypeAlias

import torch.distributed
from transformers import PreTrainedConfig

ModelOrConfig: TypeAlias = torch.nn.Module | PreTrainedConfig


def config_of(model_or_config: ModelOrConfig) -> PreTrainedConfig:
    config = (
        getattr(model_or_config, "config", None) if isinstance(model_or_config, torch.nn.Module) else model_or_config
    )
    if not isinstance(config, PreTrainedConfig):
        raise TypeError(
            f"TurboQuantCache takes a model or its config (model.config), not a {type(model_or_config).__name__}."
        )
    return config


def require_decoder(config: PreTrainedConfig) -> None:
    if getattr(config, "is_encoder_decoder", False):
        raise ValueError(
            f"TurboQuantCache serves decoder-only models, and {config.model_type} is an encoder-decoder. "
            "Use the model's default cache."
        )


def model_shape(config: PreTrainedConfig) -> dict[str, Any]:
    config = config.get_text_config(decoder=True)

    def field(name: str) -> int | None:
        value = vars(config).get(config.attribute_map.get(name, name))
        return value if isinstance(value, int) else None

    heads, hidden = field("num_attention_heads"), field("hidden_size")
    return {
        "model_type": config.model_type,
        "num_hidden_layers": config.num_hidden_layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": field("num_key_value_heads") or heads,
        "head_dim": field("head_dim") or (hidden // heads if hidden and heads else None),
    }


def has_experts(config: PreTrainedConfig) -> bool:
    fields = vars(config.get_text_config(decoder=True))
    return any(fields.get(name) for name in ("num_experts", "num_local_experts", "n_routed_experts"))


def rotary_settings(config: PreTrainedConfig) -> Any:
    """Cached keys are already rotated, so they suit only these settings. As JSON would give them back."""
    config = config.get_text_config(decoder=True)
    settings = dict(vars(config).get("rope_parameters") or {})
    if settings.get("rope_type") in ("dynamic", "yarn", "longrope"):
        settings["max_position_embeddings"] = config.max_position_embeddings
    return json.loads(json.dumps(settings))


def context_length(config: PreTrainedConfig) -> int | None:
    """How many tokens the model is made for, or None if it does not say.

    Linear, dynamic and YaRN scaling stretch the trained length by a factor. LongRoPE and Llama 3's state the result.
    """
    config = config.get_text_config(decoder=True)
    stated = getattr(config, "max_position_embeddings", None)
    if not isinstance(stated, int):
        return None

    def stretched(settings: dict[str, Any]) -> int:
        if settings.get("rope_type") not in ("linear", "dynamic", "yarn"):
            return stated
        return max(
            stated, int((settings.get("original_max_position_embeddings") or stated) * (settings.get("factor") or 1))
        )

    return min(map(stretched, _rotary_by_layer_type(config)))


def longest_request(config: PreTrainedConfig) -> int:
    return context_length(config) or 1 << 20


def rotary_switches(config: PreTrainedConfig) -> dict[str, int]:
    """By kind of scaling, the length past which the rotary frequencies depend on how many tokens there are."""
    config, switches = config.get_text_config(decoder=True), {}
    for settings in _rotary_by_layer_type(config):
        if settings.get("rope_type") == "longrope":
            trained = settings.get("original_max_position_embeddings")
            switches["longrope"] = trained or config.original_max_position_embeddings
        elif settings.get("rope_type") == "dynamic":
            switches["dynamic"] = config.max_position_embeddings
    return switches


def stable_rotary_length(config: PreTrainedConfig) -> float:
    """The length up to which the rotary frequencies do not depend on how many tokens there are."""
    return min(rotary_switches(config).values(), default=math.inf)


def _rotary_by_layer_type(text_config: PreTrainedConfig) -> list[dict[str, Any]]:
    settings = vars(text_config).get("rope_parameters") or {}
    return [by_type for by_type in settings.values() if isinstance(by_type, dict)] or [settings]


def tensor_parallel_rank(ranks: int) -> int | None:
    """This process's place in a group of so many. Such groups are made of consecutive ranks."""
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    if not is_distributed or torch.distributed.get_world_size() % ranks:
        return None
    return torch.distributed.get_rank() % ranks


def require_same_model(stored: dict[str, Any], current: dict[str, Any]) -> None:
    for name, value in stored.items():
        if current[name] != value:
            raise ValueError(f"it was saved for a model with {name}={value}, but this config has {current[name]}.")
