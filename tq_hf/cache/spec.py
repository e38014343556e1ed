"""A user's options, checked against a model's config and turned into a spec for each layer."""

import dataclasses
import os
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from transformers import DynamicCache, PreTrainedConfig

from tq_kernels.selection import require_backend

from ..checks import require_integer
from ..host.config import model_shape, require_decoder, rotary_settings
from ..host.private import attention_name
from ..identity.record import WeightsRecord
from ..profiles.profile import Profile, allocation_of, require_its_model
from ..spec.adaptive import AdaptiveRecipe
from ..spec.kinds import layer_specs
from ..spec.layers import Kind, LayerSpec
from ..spec.options import MAX_TOKENS, Allocation, Options
from ..spec.widths import Widths


@dataclass(frozen=True)
class CacheSpec:
    layers: tuple[LayerSpec, ...]
    options: Options
    backend: str
    max_cache_len: int | None
    skipped: tuple[int, ...]
    profile: Profile | None
    # What a file must know of the model.
    model_shape: dict[str, Any]
    rotary_settings: Any
    image_layers: tuple[int, ...]

    @classmethod
    def of(
        cls,
        config: PreTrainedConfig,
        weights: WeightsRecord | None = None,
        *,
        skip_layers: Iterable[int] = (),
        backend: str = "auto",
        max_cache_len: int | None = None,
        profile: Profile | str | os.PathLike[str] | None = None,
        **arguments: Any,
    ) -> "CacheSpec":
        """The spec for TurboQuantCache's options. A profile is checked against the weights, or else the config's."""
        options = Options.checked(**arguments)
        require_backend(backend)
        if max_cache_len is not None:
            max_cache_len = require_integer("max_cache_len", max_cache_len, 1, MAX_TOKENS)
        require_decoder(config)
        text_config = config.get_text_config(decoder=True)
        is_flex = attention_name(config) == "flex_attention"
        is_latent = hasattr(text_config, "kv_lora_rank")
        template = LayerSpec(
            0,
            Kind.OTHER,
            options,
            max_length=max_cache_len,
            backend=backend,
            needs_plain_tensors=is_flex,
            is_latent=is_latent,
        )
        skipped = _checked_skips(skip_layers, len(DynamicCache(config=config).layers))
        spec = cls(
            layers=tuple(layer_specs(config, template, skipped)),
            options=options,
            backend=backend,
            max_cache_len=max_cache_len,
            skipped=skipped,
            profile=None if profile is None else _checked_profile(profile, config, weights, options),
            model_shape=model_shape(config),
            rotary_settings=rotary_settings(config),
            image_layers=tuple(getattr(text_config, "cross_attention_layers", None) or ()),
        )
        if not spec.packed_layers:
            warnings.warn(
                "TurboQuantCache will compress nothing: every layer of this model is skipped, recurrent, or has a "
                "sliding window too short to gain.",
                stacklevel=3,
            )
        elif (dim := spec.model_shape["head_dim"]) and not is_latent:
            options.recipe.codecs(options.ceilings, dim, dim)  # a ceiling that cannot be met fails here, and not later
        return spec.with_layers(spec.layers)

    @property
    def packed_layers(self) -> list[LayerSpec]:
        return [layer for layer in self.layers if layer.kind is Kind.PACKED]

    def identity(self) -> list[Any]:
        """Plain values that differ between caches which would hold the same tokens differently."""
        allocation = self.options.allocation
        tiers = allocation and [[codec.segments for codec in tier] for tier in allocation.tiers]
        # A kept page brings its own split of bits, so that is left out.
        widths = (
            [layer.widths and layer.widths.extra_bits for layer in self.layers],
            tiers,
            allocation and allocation.heads_by_layer,
        )
        return [self.options.arguments(), self.skipped, self.max_cache_len, *widths]

    def with_layers(self, layers: Iterable[LayerSpec]) -> "CacheSpec":
        """A profile's bits are divided among them afresh."""
        spec = dataclasses.replace(self, layers=tuple(layers))
        if self.profile is None:
            return spec
        whole = tuple(layer.index for layer in spec.packed_layers if layer.history is None)
        rings = tuple(layer.index for layer in spec.packed_layers if layer.history is not None)
        return spec.with_allocation(allocation_of(self.profile, self.options.ceilings.bits, (whole, rings)))

    def first_layers(self, count: int) -> "CacheSpec":
        """The spec of the same cache for a model that stops early."""
        skipped = tuple(index for index in self.skipped if index < count)
        return dataclasses.replace(self, layers=self.layers[:count], skipped=skipped)

    def uncompressed(self) -> "CacheSpec":
        """The spec of a growing cache with transformers' own layers throughout."""
        layers = tuple(
            dataclasses.replace(layer, kind=Kind.SLIDING if layer.sliding_size else Kind.OTHER, releases=False)
            for layer in self.layers
        )
        return dataclasses.replace(self, layers=layers, skipped=tuple(range(len(layers))))

    def with_widths(self, by_layer: Mapping[int, Widths] | None, *, are_final: bool = False) -> "CacheSpec":
        """The spec with these widths by layer. With None, each layer decides for itself."""
        layers = tuple(
            dataclasses.replace(
                layer,
                widths=None if by_layer is None else by_layer.get(layer.index, Widths()),
                has_final_widths=are_final,
            )
            for layer in self.layers
        )
        return dataclasses.replace(self, layers=layers)

    def with_allocation(self, allocation: Allocation | None) -> "CacheSpec":
        options = dataclasses.replace(self.options, allocation=allocation)
        layers = tuple(dataclasses.replace(layer, options=options) for layer in self.layers)
        return dataclasses.replace(self, options=options, layers=layers)


def _checked_skips(skip_layers: Iterable[int], count: int) -> tuple[int, ...]:
    if not isinstance(skip_layers, Iterable):
        raise ValueError(f"skip_layers must be a sequence of layer indices, such as ({skip_layers!r},).")
    indices = {require_integer("An index in skip_layers", index, -count, count - 1) % count for index in skip_layers}
    return tuple(sorted(indices))


def _checked_profile(
    profile: Any, config: PreTrainedConfig, weights: WeightsRecord | None, options: Options
) -> Profile:
    if not isinstance(options.recipe, AdaptiveRecipe) or options.ceilings.key_bits or options.ceilings.value_bits:
        raise ValueError(
            "A profile divides `bits` among heads and sides, so it takes no recipe, key_bits or value_bits."
        )
    if not isinstance(profile, Profile | str | os.PathLike):
        raise TypeError(f"profile must be a Profile or the path of one, not a {type(profile).__name__}.")
    profile = profile if isinstance(profile, Profile) else Profile.load(profile)
    require_its_model(profile, config, weights or WeightsRecord.of(config))
    return profile
