"""Which of a model's layers are compressed."""

import dataclasses
from collections.abc import Collection
from typing import Any

from transformers import DynamicCache, DynamicLayer, PreTrainedConfig

from tq_kernels.format import PAGE

from ..host.layers import SlidingLayer
from .layers import Kind, LayerSpec


def layer_specs(config: PreTrainedConfig, template: LayerSpec, skipped: Collection[int] = ()) -> list[LayerSpec]:
    """The template has what all the layers have in common."""
    layers, text_config = DynamicCache(config=config).layers, config.get_text_config(decoder=True)
    whole = whole_history_layers(layers, text_config)
    releasing = _releasing_layers(layers, whole, template.options.recipe.window)
    if releasing <= set(skipped):
        releasing = set()
    specs = []
    for index, layer in enumerate(layers):
        kind = Kind.SLIDING if type(layer) is SlidingLayer else Kind.OTHER
        if index not in skipped and (index in whole or index in releasing):
            kind = Kind.PACKED
        elif index in whole or (index in releasing and template.max_length is not None):
            kind = Kind.SKIPPED
        size = getattr(layer, "sliding_window", None)
        specs.append(
            dataclasses.replace(template, index=index, kind=kind, sliding_size=size, releases=index in releasing)
        )
    return specs


def whole_history_layers(layers: list[Any], text_config: PreTrainedConfig) -> dict[int, int | None]:
    """Of a DynamicCache's layers, those that keep every token, with their sliding sizes.

    A window of a quarter of the context or more has little to release, and a crop can then go back to any length.
    """
    context = getattr(text_config, "max_position_embeddings", None)
    has_long_windows = context is not None and _all_windows(layers, at_least=context / 4)
    kinds = (DynamicLayer, SlidingLayer) if has_long_windows else (DynamicLayer,)
    return {index: getattr(layer, "sliding_window", None) for index, layer in enumerate(layers) if type(layer) in kinds}


def _releasing_layers(layers: list[Any], whole: Collection[int], window: int) -> set[int]:
    """The other sliding layers, unless they are too short to gain: the tail and a last page cost nearly as much."""
    if not _all_windows(layers, at_least=window + 3 * PAGE):
        return set()
    return {index for index, layer in enumerate(layers) if getattr(layer, "is_sliding", False) and index not in whole}


def _all_windows(layers: list[Any], at_least: float) -> bool:
    """One mask serves all sliding layers, so they are all treated alike."""
    sliding = [layer for layer in layers if getattr(layer, "is_sliding", False)]
    return all(type(layer) is SlidingLayer and layer.sliding_window >= at_least for layer in sliding)
