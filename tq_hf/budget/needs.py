"""Every cache that one `generate` call will make, as far as its arguments show."""

import math
from typing import Any, NamedTuple

from transformers import PreTrainedConfig

from ..host.config import model_shape
from ..prefill.prompt import rows_and_tokens


class Demand(NamedTuple):
    """The most that one of the model's own caches will hold."""

    rows: int
    tokens: int
    drafts: int = 0  # tokens that can be taken back. With any, a sliding layer may hold every token
    layers: int | None = None  # if it has only the first so many
    image_tokens: int = 0  # in each layer of cross-attention


class Needs(NamedTuple):
    """The first cache is the call's own."""

    caches: list[Demand]
    foreign_bytes: int = 0  # of caches that transformers makes for itself, and that stay uncompressed
    output_bytes: int = 0  # of the scores that the call returns


def is_guided(generation: Any) -> bool:
    return generation.guidance_scale not in (None, 1)


def needs_of(model: Any, generation: Any, arguments: dict[str, Any], main: Demand, *, new_tokens: int) -> Needs:
    """generation: the call's merged GenerationConfig. main: its rows, and its prompt's and answer's tokens."""
    text_config, assistant = model.config.get_text_config(decoder=True), arguments.get("assistant_model")
    predictors = getattr(text_config, "num_mtp_layers", 0) if getattr(generation, "use_mtp", False) else 0
    main = main._replace(tokens=main.tokens + predictors, image_tokens=_image_tokens(model.config, arguments))
    caches, foreign_values = [main], predictors * main.tokens * _values_a_token(text_config)
    if is_guided(generation):
        rows, tokens = rows_and_tokens({"input_ids": arguments.get("negative_prompt_ids")})
        caches.append(Demand(max(rows, main.rows), tokens + new_tokens))
    if generation.assistant_early_exit is not None or assistant is model:
        caches.append(main._replace(layers=generation.assistant_early_exit))
    if (encoded := arguments.get("encoder_hidden_states")) is not None:
        foreign_values += main.rows * encoded.shape[1] * text_config.num_hidden_layers * _values_a_token(text_config)
    foreign_bytes = foreign_values * model.dtype.itemsize
    if assistant is not None and assistant is not model:
        drafter = assistant.config.get_text_config(decoder=True)
        foreign_bytes += main.tokens * drafter.num_hidden_layers * _values_a_token(drafter) * assistant.dtype.itemsize
    outputs = bool(generation.output_scores) + bool(generation.output_logits)
    return Needs(caches, foreign_bytes, outputs * main.rows * new_tokens * text_config.vocab_size * 4)


def _values_a_token(config: PreTrainedConfig) -> int:
    """A token's values in one layer of a cache whose model cannot be run alone to show its shapes."""
    shape = model_shape(config)
    if latent := vars(config).get("kv_lora_rank"):
        return latent + config.qk_rope_head_dim
    return 2 * (shape["num_key_value_heads"] or 0) * (shape["head_dim"] or 0)


def _image_tokens(config: PreTrainedConfig, arguments: dict[str, Any]) -> int:
    """Llama 3.2 Vision caches every patch of every tile, and its prompt has no token for them."""
    pixels, states = arguments.get("pixel_values"), arguments.get("cross_attention_states")
    if not getattr(config.get_text_config(decoder=True), "cross_attention_layers", None):
        return 0
    if pixels is None:
        return 0 if states is None else states.shape[:-1].numel()
    patches = (config.vision_config.image_size // config.vision_config.patch_size) ** 2 + 1
    return math.prod(pixels.shape[1:3]) * patches
