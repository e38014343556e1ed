"""`enable`: every cache that a model makes for itself from then on is a compressed one."""

import dataclasses
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from transformers import Cache, DynamicCache, GenerationMixin, PreTrainedModel

from .attention import softcap
from .cache.cache import TurboQuantCache
from .cache.sources import CacheSource
from .checks import require_size
from .compat import CACHE_KEYWORD, require_continuous_batching
from .files.container import FilePath
from .identity.record import WeightsRecord
from .identity.state import ModelState, state_of
from .prefixes.calls import Reuse, Stats
from .prefixes.disk import Folder
from .prefixes.kept import KeptPrefixes
from .profiles.automatic import automatic_profile
from .profiles.profile import Profile, for_any_weights
from .serving.engine.basis import Calibration, calibrate
from .spec.budget import Demand
from .spec.cache import CacheSpec
from .spec.model import require_decoder


def enable(
    model: Any,
    *,
    memory: float | str | None = None,
    prefix_cache: float | str | None = None,
    prefix_folder: FilePath | None = None,
    prefix_folder_size: float | str | None = None,
    **options: Any,
) -> "Enabled":
    """Give every later `generate`, `pipeline` and `generate_batch` call a fresh compressed cache.

    The options are TurboQuantCache's. A cache that the caller passes is left alone. Returns a handle whose `remove`
    restores the model, and which is also a context manager. A pickled or deep-copied model stays enabled; calling
    this on the copy replaces its options, and gives it a handle of its own.

    memory: in place of `bits`, give each call the most accurate cache that stays within this size.
    prefix_cache: keep up to so many bytes of earlier `generate` calls' caches, and start from the longest that matches.
    prefix_folder: keep them in this folder too, for other processes and later ones. By default it takes up to 10 GB.
    """
    if hasattr(model, "get_base_model"):  # PEFT's, whose adapters lie inside the model that it wraps
        if (prefix_cache or prefix_folder) and any(config.is_prompt_learning for config in model.peft_config.values()):
            raise ValueError("prefix_cache cannot serve a PEFT model with a learned prompt. Leave it out.")
        model = model.get_base_model()
    require_compressible(model)
    earlier = getattr(vars(model).get(_REPLACED[0]), "__self__", None)
    is_inherited = isinstance(earlier, Enabled) and earlier._is_copy
    if any(name in vars(model) for name in _REPLACED) and not is_inherited:
        raise ValueError("Compression is already enabled on this model. Call remove() on that handle first.")
    prefix_bytes = 0 if prefix_cache is None else require_size("prefix_cache", prefix_cache)
    folder = _folder(model, prefix_folder, prefix_folder_size)
    if isinstance(options.get("skip_layers"), Iterable):
        options["skip_layers"] = tuple(options["skip_layers"])  # it is read again for every cache
    most_bytes = None if memory is None else require_size("memory", memory)
    for name in () if memory is None else ("bits", "key_bits", "value_bits", "max_cache_len"):
        if options.pop(name, None) is not None:
            raise ValueError(f"memory chooses the bits and the size for each call, so it cannot be given with {name}.")
    options["profile"] = _checked_profile(model, options)
    caches = CacheSource(model, options, most_bytes=most_bytes)
    if isinstance(earlier, Enabled):
        earlier.remove()
    return Enabled(model, caches, KeptPrefixes(prefix_bytes, folder) if prefix_bytes or folder else None)


def _folder(model: Any, path: FilePath | None, size: float | str | None) -> Folder | None:
    if path is None:
        if size is not None:
            raise ValueError("prefix_folder_size needs a prefix_folder.")
        return None
    if (getattr(model, "tp_size", None) or 1) > 1:
        raise ValueError("prefix_folder cannot serve a tensor-parallel model, whose ranks could find different files.")
    return Folder(path) if size is None else Folder(path, require_size("prefix_folder_size", size))


def _checked_profile(model: Any, options: dict[str, Any]) -> Profile | None:
    """It also checks the other options. The profile is checked only here, so the model may go on to be trained."""
    if options.get("profile") == "auto":
        others = {name: value for name, value in options.items() if name != "profile"}
        CacheSpec.of(model.config, **others)  # a bad option fails before the minutes of measuring
        options = options | {"profile": automatic_profile(model)}
    weights = None if options.get("profile") is None else WeightsRecord.of(model)
    profile = CacheSpec.of(model.config, weights, **options).profile
    return None if profile is None else for_any_weights(profile)


def require_compressible(model: Any) -> None:
    if not isinstance(model, PreTrainedModel) or not isinstance(model, GenerationMixin):
        raise TypeError(
            f"enable takes a transformers model that can generate, not a {type(model).__name__}. For a pipeline, pass "
            "its .model."
        )
    if not model._supports_default_dynamic_cache():
        raise ValueError(f"{type(model).__name__} has a cache class of its own, which cannot be compressed.")
    require_decoder(model.config)


_REPLACED = ("_prepare_cache_for_generation", "init_continuous_batching")


class Enabled:
    """transformers lets no third party choose a cache, so some of the model's methods are shadowed on the instance."""

    _is_copy = False  # made by copying the model, so that nobody need hold this handle
    _last_stats = Stats(latest_miss="neither prefix_cache nor prefix_folder was given")
    _promised_state: ModelState | None = None
    _pool_bytes: int | None = None  # a server's, in place of the engine's own measure
    _calibrator: Any = None  # in place of `_calibration`

    def __init__(self, model: Any, caches: CacheSource, prefixes: KeptPrefixes | None) -> None:
        self._model, self._caches = model, caches
        self._reuse = None if prefixes is None else Reuse(model, prefixes)
        self._folder = None if prefixes is None else prefixes.folder
        self._shadowed = _REPLACED if prefixes is None else (*_REPLACED, "generate")
        self._calibrated: tuple[tuple[ModelState, bool], Calibration] | None = None
        self._own_attention = model.config.get_text_config(decoder=True)._attn_implementation
        self._changed_attention = softcap.is_needed(model)
        if self._changed_attention:
            softcap.register()
            model.config.get_text_config(decoder=True)._attn_implementation = softcap.NAME
        self._hook = model.register_forward_pre_hook(self._before_forward, with_kwargs=True)
        for name in self._shadowed:
            setattr(model, name, getattr(self, f"_{name.lstrip('_')}"))
        self._is_active = True

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_is_copy": True}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._changed_attention:  # another process does not know its name yet
            softcap.register()

    def remove(self) -> None:
        if not self._is_active:
            return
        self._is_active = False
        self._hook.remove()
        self._caches.release()
        self._last_stats = dataclasses.replace(self.stats, kept_bytes=0)
        self._reuse = self._calibrated = None
        for name in self._shadowed:
            delattr(self._model, name)
        if self._changed_attention:
            self._model.config.get_text_config(decoder=True)._attn_implementation = self._own_attention
        if getattr(getattr(self._model, "_cached_continuous_batching_manager", None), "is_compressed", False):
            self._model.destroy_cached_continuous_batching_manager()
        self._flush()

    def _flush(self) -> None:
        if self._folder is not None:
            self._folder.flush()

    def __enter__(self) -> "Enabled":
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    @property
    def stats(self) -> Stats:
        """The prompt tokens that `generate` has seen and reused, the bytes kept, and why the latest miss missed."""
        return self._last_stats if self._reuse is None else self._reuse.stats

    def _promise_no_change(self) -> None:
        """For a server, in which nothing can reach the model."""
        self._promised_state = state_of(self._model)

    def _model_state(self) -> ModelState:
        return self._promised_state or state_of(self._model)

    def _generate(self, *args: Any, **kwargs: Any) -> Any:
        assert self._reuse is not None
        return self._reuse.generate(args, kwargs, self._model_state)

    def _prepare_cache_for_generation(
        self, config: Any, model_kwargs: dict[str, Any], mode: Any, batch_size: int, *args: Any, **kwargs: Any
    ) -> Any:
        is_users = model_kwargs.get(CACHE_KEYWORD) is not None
        result = type(self._model)._prepare_cache_for_generation(
            self._model, config, model_kwargs, mode, batch_size, *args, **kwargs
        )
        made = model_kwargs.get(CACHE_KEYWORD)
        if is_users or made is None:
            return result
        if type(made) is not DynamicCache or made.offloading:
            warnings.warn(
                f"cache_implementation={config.cache_implementation!r} was asked for, so this call is not compressed. "
                "For a compilable compressed cache, pass max_cache_len to enable instead.",
                stacklevel=2,
            )
            return result
        stock_length = args[0] if args else kwargs["max_cache_length"]  # it counts embeddings too
        demand = Demand(
            rows=batch_size * max(config.num_beams or 1, config.num_return_sequences or 1),
            tokens=max(config.max_length, stock_length + 1),
            records_past=mode == "assisted_generation",
        )
        cache = self._caches.cache_for(demand)
        for index, layer in enumerate(made.layers):
            if type(cache.layers[index]) is type(layer):  # it may have been told to record its past
                cache.layers[index] = layer
            elif getattr(layer, "record_past", False):
                cache.layers[index].record_past = True
        if self._reuse is not None:
            self._reuse.fill(cache, config, mode, model_kwargs)
        if config.return_dict_in_generate:
            self._sign(cache)
        model_kwargs[CACHE_KEYWORD] = cache
        return result

    def _before_forward(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A forward without a cache would make its own. Phi-3 drops the one it has when its rotary scaling changes."""
        if len(args) > 3 or model.training or kwargs.get("labels") is not None:
            return None
        if any(kwargs.get(name) is not None for name in ("cache", "past_key_values")):
            return None
        use_cache = kwargs.get("use_cache")
        if use_cache is None:
            use_cache = getattr(model.config.get_text_config(decoder=True), "use_cache", False)
        if not use_cache or any(isinstance(argument, Cache) for argument in args):
            return None
        others = {name: value for name, value in kwargs.items() if name not in ("cache", "past_key_values")}
        inputs = (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds"))
        rows, tokens = next(
            (own.shape[:2] for own in inputs if isinstance(own, torch.Tensor) and own.dim() > 1), (1, 1)
        )
        return args, others | {CACHE_KEYWORD: self._sign(self._caches.cache_for(Demand(rows, tokens)))}

    @torch.compiler.disable
    def _sign(self, cache: TurboQuantCache) -> TurboQuantCache:
        """The caller will get this cache, and may save it. A config does not show that a model was trained."""
        cache._weights = WeightsRecord.sampled(self._model)
        return cache

    def _init_continuous_batching(self, *args: Any, **kwargs: Any) -> Any:
        require_continuous_batching()
        from .serving.engine.manager import Setup, start_manager

        if self._caches.budget is not None:
            raise NotImplementedError(
                "memory sizes the cache of one `generate` call. For a batching engine, give `bits`, and size its pool "
                "with ContinuousBatchingConfig."
            )
        setup = Setup(
            spec=CacheSpec.of(self._model.config, **self._caches.options),
            calibration_for=self._calibrator or self._calibration,
            read_state=self._model_state,
            folder=self._folder,
            pool_bytes=self._pool_bytes,
        )
        return start_manager(self._model, setup, *args, **kwargs)

    def _calibration(self, spec: CacheSpec, state: ModelState, *, needs_basis: bool) -> Calibration:
        if self._calibrated is None or self._calibrated[0] != (state, needs_basis):
            self._calibrated = (state, needs_basis), calibrate(self._model, spec, needs_basis=needs_basis)
        return self._calibrated[1]
