"""The public cache."""

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedConfig
from transformers.cache_utils import StaticLayer, StaticSlidingWindowLayer

from tq_kernels.registered import require_room
from tq_kernels.selection import require_backend
from tq_kernels.tensors import send_by_value

from ..checks import require_integer
from ..identity.record import WeightsRecord
from ..memory import held_bytes
from ..model_shape import (
    ModelOrConfig,
    config_of,
    context_length,
    model_shape,
    require_same_model,
    rotary_settings,
    tensor_parallel_rank,
)
from ..profiles.profile import Profile, allocation_of, fields_of, profile_in, require_its_model
from ..recipes.adaptive import AdaptiveRecipe
from ..recipes.options import MAX_TOKENS, Options
from . import estimating, loading, saving, uncompressed
from .before_graphs import Prefill, prefill_to_be_compiled
from .compat import cropped_length
from .fixed import FixedLayer, can_wait
from .layer import PackedLayer, chosen_rows
from .layout import build_layers, checked_skips
from .savings import savings
from .settings import Settings
from .summary import Summary, cached_values, summarize


class TurboQuantCache(DynamicCache):
    """A DynamicCache that holds its history bit-packed, and attends straight from the packed pages.

    Args:
        config: the model's config, or the model. Given the model, a saved file knows its weights exactly.
        bits: ceiling on what a packed value costs, scales and means included, averaged over keys and values. 2 to 8.
        key_bits, value_bits: the same ceiling for one side; a side without one gets `bits`.
        recipe: "adaptive", or the paper's "paper" and "paper-prod".
        window, sinks: newest and first tokens kept exact. By default 64 and 4 for adaptive, none for the paper's.
        skip_layers: layers left at full precision; negative indices count from the end.
        backend: "auto", "triton", "numba" or "torch".
        seed: seed of the rotations.
        max_cache_len: a fixed size in tokens, as in StaticCache: allocated once, compilable, reusable after `reset`.
        profile: a Profile or its file. Heads then get different widths, and `bits` is the ceiling on their average.
    """

    _config: PreTrainedConfig | None = None
    _has_exact_windows = False

    def __init__(
        self,
        config: ModelOrConfig,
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
        profile: Profile | str | os.PathLike[str] | None = None,
    ) -> None:
        options = Options.checked(
            bits=bits, key_bits=key_bits, value_bits=value_bits, recipe=recipe, window=window, sinks=sinks, seed=seed
        )
        require_backend(backend)
        if max_cache_len is not None:
            max_cache_len = require_integer("max_cache_len", max_cache_len, 1, MAX_TOKENS)
        model_or_config, config = config, config_of(config)
        require_decoder(config)
        super().__init__(config=config)
        text_config = config.get_text_config(decoder=True)
        self.metadata: dict[str, str] = {}
        self._model_shape = model_shape(config)
        self._rotary_settings = rotary_settings(config)
        self._image_layers = tuple(getattr(text_config, "cross_attention_layers", None) or ())
        self._skipped = checked_skips(skip_layers, len(self.layers))
        self._weights = WeightsRecord.of(model_or_config)
        self._profile = None if profile is None else _checked_profile(profile, config, self._weights, options)
        self._settings = Settings(options, backend, text_config._attn_implementation == "flex_attention")
        self._config = config
        self._max_cache_len = max_cache_len
        self._latest_layer = len(self.layers) - 1
        self._build_layers(config, exact_windows=False)
        if not self._packed_layers():
            warnings.warn(
                "TurboQuantCache will compress nothing: every layer of this model is skipped, recurrent, or has a "
                "sliding window too short to gain.",
                stacklevel=2,
            )
        elif (dim := self._model_shape["head_dim"]) and not hasattr(text_config, "kv_lora_rank"):
            options.recipe.codecs(options.ceilings, dim, dim)  # a ceiling that cannot be met fails here, and not later

    def _build_layers(self, config: PreTrainedConfig, *, exact_windows: bool) -> None:
        self._has_exact_windows = exact_windows
        self.layers: list[Any] = build_layers(
            config, self._settings, self._skipped, self._max_cache_len, exact_windows=exact_windows
        )
        if self._profile is not None:
            options, layers = self._settings.options, self._packed_layers()
            groups = tuple(
                tuple(own.index for own in layers if (own.history is None) == keeps) for keeps in (True, False)
            )
            allocation = allocation_of(self._profile, options.ceilings.bits, groups)
            self._settings.options = dataclasses.replace(options, allocation=allocation)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_config": None}  # its class may not exist in another process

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
        layer = self.layers[layer_idx]
        if not isinstance(layer, PackedLayer):
            uncompressed.prepare_for(layer, layer_idx, key_states)
            if layer_idx == 0 and self._max_cache_len is not None and can_wait(key_states):
                self._require_room(key_states.shape[2])
        return layer.update(key_states, value_states, *args, **kwargs)

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        """`generate` asks before every step, also one that is a replayed graph and runs none of our Python."""
        if self._max_cache_len is not None and not torch.compiler.is_compiling():
            self._before_fixed_step(query_length)
        return super().get_mask_sizes(query_length, layer_idx)

    def _before_fixed_step(self, tokens: int) -> None:
        layers = [layer for layer in self.layers if isinstance(layer, FixedLayer)]
        if layers and (prefill := prefill_to_be_compiled()) is not None and not layers[0].is_ready_for(prefill):
            self._allocate(prefill)
        if not layers:
            self._require_room(tokens)
        elif can_wait(layers[0].store.rows.counts if layers[0].store else None):
            if self._is_all_rings() and layers[0].is_out_of_room(tokens):
                self._lengthen_rings(layers[0].lengths()[0] + tokens)
            length_bound = layers[0].expect(tokens)
            for layer in layers if layers[0].policy.packable(length_bound) else ():
                layer.ask_for_fit()

    def _allocate(self, prefill: Prefill) -> None:
        for index, (keys, values) in prefill.sample_tokens().items():
            layer = self.layers[index]
            if isinstance(layer, FixedLayer):
                layer._prepare_for(keys, values)
            elif isinstance(layer, StaticLayer):
                uncompressed.prepare_for(layer, index, keys)
                if not layer.is_initialized:
                    layer.lazy_initialization(keys, values)

    def _is_all_rings(self) -> bool:
        """Like a StaticCache whose layers all slide, such a cache can go past max_cache_len."""
        are_rings = [isinstance(layer, FixedLayer) and layer.history is not None for layer in self.layers]
        return any(are_rings) and all(are_rings)

    def _lengthen_rings(self, length: int) -> None:
        for layer in self.layers:
            layer.lengthen(max(length, 2 * layer.max_cache_len))  # seldom, since a graph is compiled for each size

    def _require_room(self, tokens: int) -> None:
        """Before any layer has taken the tokens."""
        fixed = next((layer for layer in self.layers if isinstance(layer, FixedLayer)), None)
        if fixed is not None:
            fixed.require_room(tokens)
        elif self._max_cache_len is not None and not all(self.is_sliding):
            require_room(int(self.get_seq_length()), tokens, self._max_cache_len)

    def reset(self) -> None:
        self.metadata = {}
        for layer in self.layers:
            if isinstance(layer, PackedLayer):
                layer.reset()
            else:
                uncompressed.reset(layer)

    def crop(self, tokens_to_remove: int) -> None:
        for layer in self._packed_layers():
            layer.require_croppable(tokens_to_remove)
        # Others that may refuse go first, and they all refuse alike, so a refusal leaves every layer as it was.
        for layer in sorted(self.layers, key=uncompressed.may_refuse_a_crop, reverse=True):
            if type(layer) not in (StaticLayer, StaticSlidingWindowLayer):
                layer.crop(tokens_to_remove)
            elif int(tokens_to_remove):
                uncompressed.crop_static(layer, cropped_length(int(layer.get_seq_length()), tokens_to_remove))

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(self._row_count(), device="cpu").repeat_interleave(repeats))

    def batch_select_indices(self, indices: Any) -> None:
        if not (rows := self._row_count()):
            return
        chosen = chosen_rows(indices, rows)  # a bad index fails before any layer changes
        for layer in self.layers:
            if isinstance(layer, PackedLayer):
                layer.select_rows(chosen)
            else:
                uncompressed.select_rows(layer, torch.tensor(chosen, dtype=torch.long, device="cpu"))

    def _row_count(self) -> int:
        for layer in self.layers:
            if isinstance(layer, PackedLayer):
                if layer.store is not None:
                    return layer.store.row_count
            elif (rows := uncompressed.row_count(layer)) is not None:
                return rows
        return 0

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

        Its `rows` attribute has the same as data. The lines below it say what the cache will save at a few lengths.
        """
        allocation, savings = self._settings.options.allocation, self._savings()
        return summarize(
            self.layers, allocation, nbytes=self.nbytes, bits_per_value=self.bits_per_value, savings=savings
        )

    def _savings(self) -> list[str]:
        shapes, config = list(map(estimating.shape_of, self.layers)), self._config
        if not any(map(any, shapes)) and config is not None:
            with contextlib.suppress(ValueError):  # the rest of a description is still of use
                shapes = estimating.shapes_of_model(config)
        longest = self._max_cache_len or (None if config is None else context_length(config))
        return savings(self.layers, shapes, self._skipped, longest) if any(map(any, shapes)) else []

    @classmethod
    def estimate(
        cls,
        config: ModelOrConfig,
        tokens: int,
        *,
        batch_size: int = 1,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> int:
        """The `nbytes` of a cache with these options and so many tokens a row. It needs no weights.

        dtype is the model's: by default the config's, or else float32.
        """
        options["backend"] = "auto"
        config = config_of(config)
        cache = cls(config, **options)
        tokens = require_integer("tokens", tokens, 1, cache._max_cache_len or MAX_TOKENS)
        batch_size = require_integer("batch_size", batch_size, 1)
        shapes = estimating.shapes_of_model(config, dtype)
        return cache.nbytes + estimating.cache_bytes(cache.layers, shapes, tokens=tokens, rows=batch_size)

    def to(self, device: str | torch.device) -> "TurboQuantCache":
        """Move the cache, as to park a conversation in host memory, and return it."""
        if isinstance(device, torch.dtype):
            raise TypeError("TurboQuantCache.to takes a device. Its exact tokens keep the model's dtype.")
        device = torch.empty(0, device=device).device  # "cuda" gets its index
        for layer in self.layers:
            if isinstance(layer, PackedLayer):
                layer.move(device)
            else:
                uncompressed.move(layer, device)
        self._settings.keep_only(device)
        return self

    def save(self, path: str | os.PathLike[str], metadata: Mapping[str, str] | None = None) -> None:
        """Write one safetensors file. An existing file is replaced only once the new one is complete.

        metadata: strings of yours, which `load` gives back as `cache.metadata`. By default, this cache's own.
        """
        text_layers = [layer for index, layer in enumerate(self.layers) if index not in self._image_layers]
        saving.require_whole(text_layers, self._model_shape["model_type"])
        header = {
            "options": self._settings.options.arguments() | {"max_cache_len": self._max_cache_len},
            "skip_layers": self._skipped,
            "exact_windows": self._has_exact_windows,
            "model": self._model_shape,
            "rotary": self._rotary_settings,
            "weights": self._weights.to_json(),
            "shard": self._shard(),
            "metadata": _checked_metadata(self.metadata if metadata is None else metadata),
        }
        profile_header, profile_tensors = ({}, {}) if self._profile is None else fields_of(self._profile)
        saving.save(path, self.layers, header | profile_header, profile_tensors)

    def _shard(self) -> dict[str, int] | None:
        """Under tensor parallelism, a rank holds a share of each layer's heads."""
        heads = max((layer.store.heads for layer in self._packed_layers() if layer.store), default=0)
        ranks = (self._model_shape["num_key_value_heads"] or 0) // heads if heads else 0
        rank = tensor_parallel_rank(ranks) if ranks > 1 else None
        return None if rank is None else {"rank": rank, "ranks": ranks}

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        config: ModelOrConfig,
        device: str | torch.device = "cpu",
        *,
        backend: str = "auto",
        check_model: bool = True,
    ) -> "TurboQuantCache":
        """The cache that `save` wrote, for this model or the one with this config.

        check_model: refuse a file that other weights made. Another shape is always refused.
        """
        require_backend(backend)
        weights, config = WeightsRecord.of(config), config_of(config)
        with saving.FORMAT.reading(path, torch.device(device)) as file:
            header = file.header
            require_same_model(header["model"], model_shape(config))
            if "rotary" in header:
                require_same_model({"rope_parameters": header["rotary"]}, {"rope_parameters": rotary_settings(config)})
            stored_weights = WeightsRecord.from_json(header.get("weights", {}))
            if check_model:
                _require_same_weights(stored=stored_weights, current=weights)
            if (shard := header.get("shard")) and tensor_parallel_rank(shard["ranks"]) != shard["rank"]:
                raise ValueError(
                    "it holds the heads of tensor-parallel rank {rank} of {ranks}, which this process is not. "
                    "Give each rank a file of its own.".format(**shard)
                )
            _require_sensible_size(header["options"].get("max_cache_len"), config)
            profile = profile_in(file, check_model=False) if "profile" in header else None
            cache = cls(
                config, **header["options"], skip_layers=header["skip_layers"], profile=profile, backend=backend
            )
            if header.get("exact_windows", True):
                cache._build_layers(config, exact_windows=True)
            if cache._is_all_rings() and (length := loading.length_in(file)) > cache.layers[0].max_cache_len:
                cache._lengthen_rings(length)
            loading.restore(file, cache.layers)
            if (options := cache._settings.options).allocation is not None:
                plans = {layer.index: layer.store.plan for layer in cache._packed_layers() if layer.store}
                cache._settings.options = dataclasses.replace(options, allocation=options.allocation.following(plans))
            cache.metadata = _checked_metadata(header.get("metadata", {}))
            cache._weights = weights.completed_by(stored_weights) if check_model else weights
        return cache


send_by_value(TurboQuantCache)


def _checked_metadata(metadata: Any) -> dict[str, str]:
    if not isinstance(metadata, Mapping) or not all(
        isinstance(part, str) for item in metadata.items() for part in item
    ):
        raise ValueError("metadata must map strings to strings. For anything else, use json.dumps.")
    return dict(metadata)


def _require_same_weights(*, stored: WeightsRecord, current: WeightsRecord) -> None:
    if stored.has_other_adapters_than(current):
        difference = "other adapters"
    elif stored.has_weights_of(current) is False:
        difference = "other weights"
    else:
        return
    raise ValueError(
        f"it was made by a model with {difference}, so its keys are not this model's. Fill a new cache with this "
        "model, or pass check_model=False to open it all the same."
    )


def _require_sensible_size(max_cache_len: int | None, config: PreTrainedConfig) -> None:
    """Loading allocates it at once, however small the file is."""
    if max_cache_len is not None:
        require_integer("Its max_cache_len", max_cache_len, 1, max(1 << 20, 8 * (context_length(config) or 0)))


def require_decoder(config: PreTrainedConfig) -> None:
    if getattr(config, "is_encoder_decoder", False):
        raise ValueError(
            f"TurboQuantCache serves decoder-only models, and {config.model_type} is an encoder-decoder. "
            "Use the model's default cache."
        )


def _checked_profile(profile: Any, config: PreTrainedConfig, weights: WeightsRecord, options: Options) -> Profile:
    if not isinstance(options.recipe, AdaptiveRecipe) or options.ceilings.key_bits or options.ceilings.value_bits:
        raise ValueError(
            "A profile divides `bits` among heads and sides, so it takes no recipe, key_bits or value_bits."
        )
    if not isinstance(profile, Profile | str | os.PathLike):
        raise TypeError(f"profile must be a Profile or the path of one, not a {type(profile).__name__}.")
    profile = profile if isinstance(profile, Profile) else Profile.load(profile)
    require_its_model(profile, config, weights)
    return profile
