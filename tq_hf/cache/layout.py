"""Which of a model's layers are compressed, and what stands in the others' places."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig, StaticCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer, StaticLayer

from ..checks import require_integer
from .fixed import FixedLayer
from .growing import GrowingLayer
from .settings import Settings


def compressible_layers(layers: list[Any], text_config: PreTrainedConfig) -> dict[int, int | None]:
    """Of a DynamicCache's layers, those whose whole history is worth holding compressed, with their sliding windows."""
    context = getattr(text_config, "max_position_embeddings", None)
    # One mask serves all sliding layers, so either all of them keep their whole history or none does.
    long_windows = context is not None and all(
        type(layer) is DynamicSlidingWindowLayer and 4 * layer.sliding_window >= context
        for layer in layers
        if getattr(layer, "is_sliding", False)
    )
    kinds = (DynamicLayer, DynamicSlidingWindowLayer) if long_windows else (DynamicLayer,)
    return {index: getattr(layer, "sliding_window", None) for index, layer in enumerate(layers) if type(layer) in kinds}


class SkippedLayer(DynamicLayer):
    """Exact, and otherwise like a growing packed layer: it keeps every token, and shows those within its window."""

    def __init__(self, sliding_size: int | None) -> None:
        super().__init__()
        self.sliding_size = sliding_size
        self.is_sliding = sliding_size is not None

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        length = self.get_seq_length()
        start = 0 if self.sliding_size is None else max(0, length - self.sliding_size + 1)
        return length + query_length - start, start

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        _, start = self.get_mask_sizes(key_states.shape[-2])
        keys, values = super().update(key_states, value_states)
        return keys[..., start:, :], values[..., start:, :]


def checked_skips(skip_layers: Iterable[int], count: int) -> list[int]:
    if not isinstance(skip_layers, Iterable):
        raise ValueError(f"skip_layers must be a sequence of layer indices, such as ({skip_layers!r},).")
    return sorted(
        {require_integer("An index in skip_layers", index, -count, count - 1) % count for index in skip_layers}
    )


def build_layers(
    dynamic_layers: list[Any],
    config: PreTrainedConfig,
    settings: Settings,
    skipped: list[int],
    max_cache_len: int | None,
) -> list[Any]:
    layers = list(dynamic_layers) if max_cache_len is None else StaticCache(config, max_cache_len).layers
    for index, sliding_size in compressible_layers(dynamic_layers, config.get_text_config(decoder=True)).items():
        if max_cache_len is None:
            layers[index] = (
                SkippedLayer(sliding_size) if index in skipped else GrowingLayer(settings, index, sliding_size)
            )
        elif index in skipped:
            layers[index] = StaticLayer(max_cache_len)
            layers[index].is_sliding = sliding_size is not None
        else:
            layers[index] = FixedLayer(settings, index, sliding_size, max_cache_len)
    return layers
