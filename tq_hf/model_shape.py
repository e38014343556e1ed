"""The sizes by which a file knows its model."""

from typing import Any

from transformers import PreTrainedConfig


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


def require_same_model(stored: dict[str, Any], current: dict[str, Any]) -> None:
    for name, value in stored.items():
        if current[name] != value:
            raise ValueError(f"it was saved for a model with {name}={value}, but this config has {current[name]}.")
