"""The sizes of what a layer caches. Only the model knows them: latents, heads that differ, recurrent states."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import transformers
from transformers import AutoModel, AutoModelForCausalLM, DynamicCache, PreTrainedConfig

from tq_kernels.plan import Plan

from ..host.layers import ExactLayer
from ..host.private import set_attention
from ..host.running import read_zeros


class LayerShape(NamedTuple):
    """The sizes of one row. They are all zero for a layer that holds nothing."""

    heads: int = 0
    key_dim: int = 0
    value_dim: int = 0
    itemsize: int = 0
    state_bytes: int = 0  # of a recurrent layer
    plan: Plan | None = None  # of a layer that has one already

    @property
    def token_bytes(self) -> int:
        return self.heads * (self.key_dim + self.value_dim) * self.itemsize


def shape_of_exact(layer: Any) -> LayerShape:
    exact = ExactLayer(layer)
    state_bytes = sum(state[:1].nbytes for state in exact.states())
    if not exact.has_tokens:
        return LayerShape(state_bytes=state_bytes)
    keys, values = layer.keys, layer.values
    return LayerShape(keys.shape[1], keys.shape[3], values.shape[-1], keys.dtype.itemsize, state_bytes)


@contextlib.contextmanager
def without_weights(config: PreTrainedConfig, dtype: torch.dtype, *, experts: str = "batched_mm") -> Iterator[Any]:
    """The text model on the meta device, with attention and experts that look at no values."""
    config = copy.deepcopy(config.get_text_config(decoder=True))
    set_attention(config, "eager", experts=experts)
    try:
        with torch.device("meta"):
            yield AutoModel.from_config(config, dtype=dtype)
    except Exception as error:  # whatever this model's code does without values
        raise ValueError(
            f"Cannot estimate the cache of a {config.model_type} model, which does not run without weights "
            f"({type(error).__name__}: {error}). Fill a short cache, and scale its nbytes."
        ) from error


def shapes_of_model(config: PreTrainedConfig, dtype: torch.dtype | None = None) -> list[LayerShape]:
    with without_weights(config, dtype or config.dtype or torch.float32) as model:
        read_zeros(model, cache := DynamicCache(config=model.config))
    return list(map(shape_of_exact, cache.layers))


def meta_model(config: PreTrainedConfig) -> Any:
    """The whole model that the config names, with no weights. A GGUF file's config, or remote code's, names none."""
    named = getattr(transformers, config.architectures[0], None) if config.architectures else None
    with torch.device("meta"):
        return (named or AutoModelForCausalLM.from_config)(copy.deepcopy(config))
