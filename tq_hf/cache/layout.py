"""Which of a model's layers are compressed, and what stands in the others' places."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from transformers import DynamicCache, PreTrainedConfig, StaticCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer, StaticLayer

from tq_kernels.format import PAGE

from ..checks import require_integer
from .fixed import FixedLayer
from .growing import GrowingLayer
from .settings import Settings


def whole_history_layers(layers: list[Any], text_config: PreTrainedConfig) -> dict[int, int | None]:
    """Of a DynamicCache's layers, those that keep every token, with their sliding sizes.

    A window of a quarter of the context or more has little to release, and a crop can then go back to any length.
    """
    context = getattr(text_config, "max_position_embeddings", None)
    has_long_windows = context is not None and _all_windows(layers, at_least=context / 4)
    kinds = (DynamicLayer, DynamicSlidingWindowLayer) if has_long_windows else (DynamicLayer,)
    return {index: getattr(layer, "sliding_window", None) for index, layer in enumerate(layers) if type(layer) in kinds}


def releasing_layers(layers: list[Any], text_config: PreTrainedConfig, window: int) -> dict[int, int]:
    """The other sliding layers, unless they are too short to gain: the tail and a last page cost nearly as much."""
    whole = whole_history_layers(layers, text_config)
    if not _all_windows(layers, at_least=window + 3 * PAGE):
        return {}
    sliding = {index: layer for index, layer in enumerate(layers) if getattr(layer, "is_sliding", False)}
    return {index: layer.sliding_window for index, layer in sliding.items() if index not in whole}


def _all_windows(layers: list[Any], at_least: float) -> bool:
    """One mask serves all sliding layers, so they are all treated alike."""
    sliding = [layer for layer in layers if getattr(layer, "is_sliding", False)]
    return all(type(layer) is DynamicSlidingWindowLayer and layer.sliding_window >= at_least for layer in sliding)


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
    config: PreTrainedConfig, settings: Settings, skipped: list[int], max_cache_len: int | None, *, exact_windows: bool
) -> list[Any]:
    """`exact_windows` leaves the releasing layers as transformers' own, as older files have them."""
    dynamic, text_config = DynamicCache(config=config).layers, config.get_text_config(decoder=True)
    releasing = releasing_layers(dynamic, text_config, settings.options.recipe.window)
    if exact_windows or releasing.keys() <= set(skipped):
        releasing = {}
    layers = dynamic if max_cache_len is None else StaticCache(config, max_cache_len).layers
    for index, size in (whole_history_layers(dynamic, text_config) | releasing).items():
        releases = index in releasing
        if index not in skipped and max_cache_len is None:
            layers[index] = GrowingLayer(settings, index, size, releases=releases)
        elif index not in skipped and max_cache_len is not None:
            layers[index] = FixedLayer(settings, index, size, max_cache_len, releases=releases)
        elif max_cache_len is not None:  # its mask must be that of the packed layers
            layers[index] = StaticLayer(max_cache_len)
            layers[index].is_sliding, layers[index].sliding_size = size is not None, size
        elif not releases:
            layers[index] = SkippedLayer(size)
    return list(layers)
