"""The public cache."""

import os
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedConfig
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from tq_kernels.backend import require_backend

from . import cache_file
from .checks import require_integer
from .layer import PackedLayer, Shared
from .memory import held_bytes
from .options import Options
from .plan import plan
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
    ) -> None:
        options = Options.checked(bits, key_bits, value_bits, recipe, window, sinks, seed)
        require_backend(backend)
        if not isinstance(config, PreTrainedConfig):
            raise TypeError(f"TurboQuantCache takes the model's config (model.config), not a {type(config).__name__}.")
        if getattr(config, "is_encoder_decoder", False):
            raise ValueError(
                f"TurboQuantCache serves decoder-only models, and {config.model_type} is an encoder-decoder. "
                "Use the model's default cache."
            )
        super().__init__(config=config)
        text_config = config.get_text_config(decoder=True)
        self._shared = Shared(options, backend, text_config._attn_implementation == "flex_attention")
        self._model_shape = _model_shape(text_config)
        if not isinstance(skip_layers, Iterable):
            raise ValueError(f"skip_layers must be a sequence of layer indices, such as ({skip_layers!r},).")
        count = len(self.layers)
        self._skipped = sorted(
            {require_integer("An index in skip_layers", i, -count, count - 1) % count for i in skip_layers}
        )
        for index, is_sliding in compressible_layers(self.layers, text_config).items():
            self.layers[index] = DynamicLayer() if index in self._skipped else PackedLayer(self._shared, index)
            self.layers[index].is_sliding = is_sliding
        if not any(isinstance(layer, PackedLayer) for layer in self.layers):
            warnings.warn(
                "TurboQuantCache will compress nothing: every layer of this model is skipped, recurrent, or has a "
                "sliding window shorter than a quarter of its context.",
                stacklevel=2,
            )
        elif (dim := self._model_shape["head_dim"]) and not hasattr(text_config, "kv_lora_rank"):
            plan(options, dim, dim)  # so that a ceiling that cannot be met fails here, not in the first forward

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if layer_idx >= len(self.layers):
            raise ValueError(
                f"This cache was made for a model of {len(self.layers)} layers, but was given layer {layer_idx}. "
                "Make a new cache from this model's config."
            )
        layer = self.layers[layer_idx]
        if not isinstance(layer, PackedLayer):
            _settle(self._shared)
        return layer.update(key_states, value_states, *args, **kwargs)

    def reset(self) -> None:
        super().reset()
        for layer in self.layers:
            if type(layer) in (DynamicLayer, DynamicSlidingWindowLayer):  # 5.17 zeroes them but keeps their length
                layer.keys = layer.values = None
                layer.is_initialized = False

    @property
    def nbytes(self) -> int:
        """All storage held: spare capacity, exact tokens, rotations and uncompressed layers included."""
        self._shared.settle()
        return held_bytes(self)

    @property
    def bits_per_value(self) -> float:
        """`nbytes` in bits, over the number of cached key and value elements; 0 while there are none."""
        values = sum(map(cached_values, self.layers))
        return 8 * self.nbytes / values if values else 0.0

    def describe(self) -> Summary:
        """A printable table, a row a layer: how attention last ran, the back end, code widths and bytes."""
        return summarize(self.layers, self.nbytes, self.bits_per_value)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file. An existing file is replaced only once the new one is complete."""
        self._shared.settle()
        cache_file.save(path, self.layers, self._shared.options, self._skipped, self._model_shape)

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], config: PreTrainedConfig, device: str | torch.device = "cpu"
    ) -> "TurboQuantCache":
        """The cache that `save` wrote, for a model with this config."""
        with cache_file.reading(path, torch.device(device)) as stored:
            cache = cls(config, **stored.arguments(_model_shape(config.get_text_config(decoder=True))))
            stored.restore(cache.layers)
        return cache


_settle = torch.compiler.disable(Shared.settle)


def compressible_layers(layers: list[Any], text_config: PreTrainedConfig) -> dict[int, bool]:
    """The layers whose whole history is worth holding compressed, and whether each is a sliding one."""
    context = getattr(text_config, "max_position_embeddings", None)
    # One mask serves all sliding layers, so either all of them keep their whole history or none does.
    long_windows = context is not None and all(
        type(layer) is DynamicSlidingWindowLayer and 4 * layer.sliding_window >= context
        for layer in layers
        if getattr(layer, "is_sliding", False)
    )
    kinds = (DynamicLayer, DynamicSlidingWindowLayer) if long_windows else (DynamicLayer,)
    return {index: layer.is_sliding for index, layer in enumerate(layers) if type(layer) in kinds}


def _model_shape(config: PreTrainedConfig) -> dict[str, Any]:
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
