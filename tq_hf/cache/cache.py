"""The public cache."""

import os
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedConfig
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from tq_kernels.selection import require_backend

from ..checks import require_integer
from ..memory import held_bytes
from ..model_shape import model_shape, require_same_model
from ..recipes.options import MAX_TOKENS, Options
from . import loading, saving
from .layer import PackedLayer
from .layout import SkippedLayer, build_layers, checked_skips
from .settings import Settings
from .summary import Summary, cached_values, summarize


class TurboQuantCache(DynamicCache):
    """A DynamicCache that holds its history bit-packed, and attends straight from the packed pages.

    Args:
        config: the model's config.
        bits: ceiling on what a packed value costs, scales and means included, averaged over keys and values. 2 to 8.
        key_bits, value_bits: the same ceiling for one side; a side without one gets `bits`.
        recipe: "adaptive", or the paper's "paper" and "paper-prod".
        window, sinks: newest and first tokens kept exact. By default 64 and 4 for adaptive, none for the paper's.
        skip_layers: layers left at full precision; negative indices count from the end.
        backend: "auto", "triton", "numba" or "torch".
        seed: seed of the rotations.
        max_cache_len: a fixed size in tokens, as in StaticCache: allocated once, compilable, reusable after `reset`.
    """

    def __init__(
        self,
        config: PreTrainedConfig,
        *,
        bits: float = 4.0,
        key_bits: float | None = None,
        value_bits: float | None = None,
        recipe: str = "adaptive",
        window: int | None = None,
        sinks: int | None = None,
        skip_layers: Iterable[int] = (),
        backend: str = "auto",
        seed: int = 0,
        max_cache_len: int | None = None,
    ) -> None:
        options = Options.checked(
            bits=bits, key_bits=key_bits, value_bits=value_bits, recipe=recipe, window=window, sinks=sinks, seed=seed
        )
        require_backend(backend)
        if max_cache_len is not None:
            max_cache_len = require_integer("max_cache_len", max_cache_len, 1, MAX_TOKENS)
        _require_decoder(config)
        super().__init__(config=config)
        text_config = config.get_text_config(decoder=True)
        self._settings = Settings(options, backend, text_config._attn_implementation == "flex_attention")
        self._model_shape = model_shape(config)
        self._skipped = checked_skips(skip_layers, len(self.layers))
        self._max_cache_len = max_cache_len
        self._latest_layer = len(self.layers) - 1
        self.layers: list[Any] = build_layers(self.layers, config, self._settings, self._skipped, max_cache_len)
        if not self._packed_layers():
            warnings.warn(
                "TurboQuantCache will compress nothing: every layer of this model is skipped, recurrent, or has a "
                "sliding window shorter than a quarter of its context.",
                stacklevel=2,
            )
        elif (dim := self._model_shape["head_dim"]) and not hasattr(text_config, "kv_lora_rank"):
            options.recipe.codecs(options.ceilings, dim, dim)  # a ceiling that cannot be met fails here, and not later

    def _packed_layers(self) -> list[PackedLayer]:
        return [layer for layer in self.layers if isinstance(layer, PackedLayer)]

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if layer_idx >= len(self.layers):
            raise ValueError(
                f"This cache was made for a model of {len(self.layers)} layers, but was given layer {layer_idx}. "
                "Make a new cache from this model's config."
            )
        latest, self._latest_layer = self.layers[self._latest_layer], layer_idx
        if isinstance(latest, PackedLayer):
            latest.pack_unseen()  # so that at most one layer is ever dense
        return self.layers[layer_idx].update(key_states, value_states, *args, **kwargs)

    def reset(self) -> None:
        super().reset()
        for layer in self.layers:
            if type(layer) in (DynamicLayer, DynamicSlidingWindowLayer, SkippedLayer):  # 5.17 keeps their length
                layer.keys = layer.values = None
                layer.is_initialized = False

    @property
    def nbytes(self) -> int:
        """All storage held: spare capacity, exact tokens, rotations and uncompressed layers included."""
        for layer in self._packed_layers():
            layer.pack_abandoned()
        return held_bytes(self)

    @property
    def bits_per_value(self) -> float:
        """`nbytes` in bits, over the number of cached key and value elements; 0 while there are none."""
        values = sum(map(cached_values, self.layers))
        return 8 * self.nbytes / values if values else 0.0

    def describe(self) -> Summary:
        """A printable table, a line a layer: how attention last ran, the back end, code widths and bytes.

        Its `rows` attribute has the same as data.
        """
        return summarize(self.layers, self.nbytes, self.bits_per_value)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file. An existing file is replaced only once the new one is complete."""
        header = {
            "options": self._settings.options.arguments() | {"max_cache_len": self._max_cache_len},
            "skip_layers": self._skipped,
            "model": self._model_shape,
        }
        saving.save(path, self.layers, header)

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], config: PreTrainedConfig, device: str | torch.device = "cpu"
    ) -> "TurboQuantCache":
        """The cache that `save` wrote, for a model with this config."""
        with saving.FORMAT.reading(path, torch.device(device)) as file:
            require_same_model(file.header["model"], model_shape(config))
            cache = cls(config, **file.header["options"], skip_layers=file.header["skip_layers"])
            loading.restore(file, cache.layers)
        return cache


def _require_decoder(config: PreTrainedConfig) -> None:
    if not isinstance(config, PreTrainedConfig):
        raise TypeError(f"TurboQuantCache takes the model's config (model.config), not a {type(config).__name__}.")
    if getattr(config, "is_encoder_decoder", False):
        raise ValueError(
            f"TurboQuantCache serves decoder-only models, and {config.model_type} is an encoder-decoder. "
            "Use the model's default cache."
        )
