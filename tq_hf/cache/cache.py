"""The public cache."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedConfig, StaticCache

from tq_kernels.registered import require_room
from tq_kernels.selection import require_backend
from tq_kernels.tensors import send_by_value

from ..checks import require_integer
from ..files.layer_reading import snapshots_in
from ..host.config import ModelOrConfig, config_of, model_shape
from ..host.layers import ExactLayer
from ..host.running import running_argument, running_model
from ..identity.record import WeightsRecord
from ..layers import exact
from ..layers.fixed import FixedLayer
from ..layers.growing import GrowingLayer
from ..layers.packed import PackedLayer
from ..layers.stepping import can_wait
from ..memory import held_bytes
from ..notices import Notices
from ..pages.codebooks import Codebooks
from ..pages.rows import chosen_rows
from ..profiles.automatic import automatic_profile
from ..profiles.profile import Profile
from ..spec.layers import Kind
from ..spec.options import MAX_TOKENS
from ..spec.shapes import shapes_of_model
from ..spec.sizes import cache_bytes
from . import before_graphs, storing
from .describe import Summary, savings, summarize
from .probing import hides_queries, opens_repetitively, take_widths, widths_of
from .spec import CacheSpec


class TurboQuantCache(DynamicCache):
    """A DynamicCache that holds its history bit-packed, and attends straight from the packed pages.

    Args:
        config: the model's config, or the model. Given the model, the cache knows its widths from the start, and a
            saved file knows its weights exactly.
        bits: ceiling on what a packed value costs, scales and means included, averaged over keys and values. 2 to 8.
            A layer whose keys are too large for that gets more, unless `key_bits` is given.
        key_bits, value_bits: the same ceiling for one side; a side without one gets `bits`.
        recipe: "adaptive", or the paper's "paper" and "paper-prod".
        window, sinks: newest and first tokens kept exact. By default 64 and 4 for adaptive, none for the paper's.
        skip_layers: layers left at full precision; negative indices count from the end.
        backend: "auto", "triton", "numba" or "torch".
        seed: seed of the rotations.
        max_cache_len: a fixed size in tokens, as in StaticCache: allocated once, compilable, reusable after `reset`.
        profile: a Profile, its file, or "auto". Heads then get different widths, and `bits` limits their average.
    """

    _awaits_model = False  # until its first forward, in which it finds the model that it serves
    _checks_model = False  # whether that must be the one that made its file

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
        given, config = config, config_of(config)
        self._weights = WeightsRecord.of(given)
        spec = CacheSpec.of(
            config,
            self._weights,
            bits=bits,
            key_bits=key_bits,
            value_bits=value_bits,
            recipe=recipe,
            window=window,
            sinks=sinks,
            skip_layers=skip_layers,
            backend=backend,
            seed=seed,
            max_cache_len=max_cache_len,
            profile=automatic_profile(given) if profile == "auto" else profile,
        )
        if given is not config and spec.options.may_widen and spec.packed_layers:
            spec = spec.with_widths(widths_of(given))
        self._build(spec, config)
        self._awaits_model = True

    @classmethod
    def _of(cls, spec: CacheSpec, config: PreTrainedConfig) -> "TurboQuantCache":
        cache = cls.__new__(cls)
        cache._weights = WeightsRecord.of(config)
        cache._build(spec, config)
        return cache

    def _build(self, spec: CacheSpec, config: PreTrainedConfig) -> None:
        super().__init__(config=config)
        self.metadata: dict[str, str] = {}
        self._config: PreTrainedConfig | None = config
        self._latest_layer = len(spec.layers) - 1
        is_fixed, notices = spec.max_cache_len is not None, Notices(len(spec.packed_layers))
        stock_cache = StaticCache(config, spec.max_cache_len) if is_fixed else DynamicCache(config=config)
        packed_layer = FixedLayer if is_fixed else GrowingLayer
        self._spec, self._codebooks = spec, Codebooks(spec.options.seed)
        self.layers: list[Any] = [
            packed_layer(layer_spec, self._codebooks, notices)
            if layer_spec.kind is Kind.PACKED
            else exact.exact_layer(layer_spec, stock=stock)
            for layer_spec, stock in zip(spec.layers, stock_cache.layers, strict=True)
        ]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_config": None}  # its class may not exist in another process

    def _every_layer(self) -> list[storing.Layer]:
        """The layers, each with `snapshot`, `restore`, `crop` and `select`."""
        return [layer if isinstance(layer, PackedLayer) else ExactLayer(layer) for layer in self.layers]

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
        if self._awaits_model and not torch.compiler.is_compiling():
            self._meet_model()
        latest, self._latest_layer = self.layers[self._latest_layer], layer_idx
        if getattr(latest, "is_due", False):
            latest.pack_unseen()  # so that at most one layer is ever dense
        layer = self.layers[layer_idx]
        if isinstance(layer, PackedLayer):
            return layer.update(key_states, value_states)
        if layer_idx == 0 and self._spec.max_cache_len is not None and can_wait(key_states):
            self._require_room(key_states.shape[2])
        attended = exact.update(layer, layer_idx, key_states, value_states, *args, **kwargs)
        if key_states.shape[-2] == 1 or layer_idx >= len(self._spec.layers):  # a model may have added layers
            return attended
        return exact.as_stand_ins(layer, self._spec.layers[layer_idx], (key_states, value_states), attended)

    def _meet_model(self) -> None:
        """A config does not show that a model was trained, nor how large its keys are."""
        model = running_model()
        if model is not None and model_shape(model.config) == self._spec.model_shape:
            weights = WeightsRecord.sampled(model)
            if self._checks_model:
                self._weights = self._weights.confirmed_by(weights)
            elif (weights.in_memory, weights.adapters) != (self._weights.in_memory, self._weights.adapters):
                self._weights = weights
            if self._spec.options.may_widen and self._cannot_judge_widths(model) and not int(self.get_seq_length()):
                take_widths(self.layers, widths_of(model))
        self._awaits_model = False

    def _cannot_judge_widths(self, model: Any) -> bool:
        if hides_queries(model.config):
            return True
        is_undecided = any(layer.spec.widths is None for layer in self._packed_layers())
        return is_undecided and opens_repetitively(running_argument("input_ids"))

    def _note_padding(self) -> None:
        """Show the padding to layers that never see their attention call, such as latent ones, until their fit."""
        waiting = [layer for layer in self.layers if getattr(layer, "path", "fused") != "fused" and not layer.is_fitted]
        mask = running_argument("attention_mask") if waiting else None
        for layer in waiting:
            layer.real_tokens = mask.bool() if isinstance(mask, Tensor) and mask.dim() == 2 else None

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        """The mask's length and offset.

        `generate` asks before every step, also one that is a replayed graph and runs none of our Python.
        """
        if torch.compiler.is_compiling():
            return super().get_mask_sizes(query_length, layer_idx)
        if self._awaits_model:
            self._meet_model()
        if self._spec.max_cache_len is not None:
            if self._packed_layers():
                before_graphs.before_step(self.layers, query_length)
            else:
                self._require_room(query_length)
        self._note_padding()
        return super().get_mask_sizes(query_length, layer_idx)

    def _require_room(self, tokens: int) -> None:
        """Refuse tokens that do not fit, before any layer has taken them."""
        fixed = next((layer for layer in self.layers if isinstance(layer, FixedLayer)), None)
        if fixed is not None:
            fixed.require_room(tokens)
        elif self._spec.max_cache_len is not None and not all(self.is_sliding):
            require_room(int(self.get_seq_length()), tokens, self._spec.max_cache_len)

    def reset(self) -> None:
        self.metadata, self._awaits_model, self._checks_model = {}, True, False
        for layer in self._every_layer():
            layer.reset()

    def crop(self, tokens_to_remove: int) -> None:
        for packed in self._packed_layers():
            packed.require_croppable(tokens_to_remove)
        # Exact layers that may refuse go first, and they all refuse alike, so a refusal leaves every layer as it was.
        for layer in sorted(
            self._every_layer(), key=lambda layer: isinstance(layer, PackedLayer) or -layer.fewest_kept()
        ):
            layer.crop(tokens_to_remove)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(self._row_count(), device="cpu").repeat_interleave(repeats))

    def batch_select_indices(self, indices: Any) -> None:
        if rows := self._row_count():
            chosen = chosen_rows(indices, rows)  # a bad index fails before any layer changes
            for layer in self._every_layer():
                layer.select(chosen)

    def _row_count(self) -> int:
        return next(filter(None, (layer.row_count() for layer in self._every_layer())), 0)

    @property
    def nbytes(self) -> int:
        """All storage held: spare capacity, exact tokens, rotations and uncompressed layers included."""
        for layer in self._packed_layers():
            layer.pack_abandoned()
        return held_bytes(self)

    @property
    def bits_per_value(self) -> float:
        """`nbytes` in bits, over the number of cached key and value elements; 0 while there are none."""
        values = sum(layer.cached_values() for layer in self._every_layer())
        return 8 * self.nbytes / values if values else 0.0

    def describe(self) -> Summary:
        """A printable table, a line a layer: how attention last ran, the back end, code widths and bytes.

        Its `rows` attribute has the same as data. The lines below it say what the cache will save at a few lengths.
        """
        return summarize(
            self.layers,
            self._spec.options.allocation,
            nbytes=self.nbytes,
            bits_per_value=self.bits_per_value,
            savings=savings(self._spec, self._config, self.layers),
        )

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
        """The most `nbytes` that a cache with these options has on the way to so many tokens a row.

        Given a config, it needs no weights, and cannot know of layers that will need extra bits.
        dtype is the model's: by default the config's, or else float32.
        """
        options["backend"] = "auto"
        cache = cls(config, **options)
        tokens = require_integer("tokens", tokens, 1, cache._spec.max_cache_len or MAX_TOKENS)
        batch_size = require_integer("batch_size", batch_size, 1)
        shapes = shapes_of_model(config_of(config), dtype or getattr(config, "dtype", None))
        return cache.nbytes + cache_bytes(cache._spec.layers, shapes, tokens=tokens, rows=batch_size, at_peak=True)

    def to(self, device: str | torch.device) -> "TurboQuantCache":
        """Move the cache, as to park a conversation in host memory, and return it."""
        if isinstance(device, torch.dtype):
            raise TypeError("TurboQuantCache.to takes a device. Its exact tokens keep the model's dtype.")
        device = torch.empty(0, device=device).device  # "cuda" gets its index
        for layer in self._every_layer():
            layer.move(device)
        self._codebooks.keep_only(device)
        return self

    def save(self, path: str | os.PathLike[str], metadata: Mapping[str, str] | None = None) -> None:
        """Write one safetensors file. An existing file is replaced only once the new one is complete.

        metadata: strings of yours, which `load` gives back as `cache.metadata`. By default, this cache's own.
        """
        metadata = self.metadata if metadata is None else metadata
        storing.write(path, self._spec, self._every_layer(), weights=self._weights, metadata=metadata)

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
        given, weights, config = config, WeightsRecord.of(config), config_of(config)
        with storing.FORMAT.reading(path, torch.device(device)) as file:
            options = storing.options_in(file, config)
            stored = WeightsRecord.from_json(file.header.get("weights", {}))
            weights = stored.confirmed_by(weights) if check_model else weights
            cache = cls._of(storing.spec_in(file, CacheSpec.of(config, **options, backend=backend)), config)
            storing.restore(snapshots_in(file, cache._spec.layers, cache._codebooks), cache._every_layer())
            cache.metadata, cache._weights = storing.checked_metadata(file.header.get("metadata", {})), weights
            cache._awaits_model = cache._checks_model = check_model and given is config
        return cache


def spec_of(cache: TurboQuantCache) -> CacheSpec:
    return cache._spec


send_by_value(TurboQuantCache)
