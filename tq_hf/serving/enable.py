"""`enable`: every cache that a model makes for itself from then on is a compressed one."""

import collections
import copy
import gc
import warnings
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from transformers import Cache, DynamicCache, GenerationMixin, PreTrainedModel

from ..cache.cache import TurboQuantCache
from ..cache.compat import CACHE_KEYWORD, require_continuous_batching
from ..profiles.profile import Profile
from . import attention


def enable(model: Any, **options: Any) -> "Enabled":
    """Give every later `generate`, `pipeline` and `generate_batch` call a fresh compressed cache.

    The options are TurboQuantCache's. A cache that the caller passes is left alone. Returns a handle whose `remove`
    restores the model, and which is also a context manager.
    """
    if not isinstance(model, PreTrainedModel) or not isinstance(model, GenerationMixin):
        raise TypeError(
            f"enable takes a transformers model that can generate, not a {type(model).__name__}. For a pipeline, pass "
            "its .model; for a PEFT model, its .get_base_model()."
        )
    if not model._supports_default_dynamic_cache():
        raise ValueError(f"{type(model).__name__} has a cache class of its own, which cannot be compressed.")
    if any(name in vars(model) for name in _REPLACED):
        raise ValueError("Compression is already enabled on this model. Call remove() on that handle first.")
    if isinstance(options.get("skip_layers"), Iterable):
        options["skip_layers"] = tuple(options["skip_layers"])  # it is read again for every cache
    checked = TurboQuantCache(model.config, **options)
    profile: Profile | None = checked._profile
    return Enabled(model, options | {"profile": profile})


_REPLACED = ("_prepare_cache_for_generation", "init_continuous_batching")


class _Lease:
    """Lives as long as a lent cache and its shallow copies do."""


class Enabled:
    """transformers lets no third party choose a cache, so two of the model's methods are shadowed on the instance."""

    def __init__(self, model: Any, options: dict[str, Any]) -> None:
        self._model = model
        self._options = options
        self._own_attention = model.config.get_text_config(decoder=True)._attn_implementation
        self._changed_attention = attention.is_needed(model)
        if self._changed_attention:
            attention.register()
            model.config.get_text_config(decoder=True)._attn_implementation = attention.NAME
        self._hook = model.register_forward_pre_hook(self._before_forward, with_kwargs=True)
        for name in _REPLACED:
            setattr(model, name, getattr(self, f"_{name.lstrip('_')}"))
        self._is_active = True
        self._spare: collections.deque[TurboQuantCache] = collections.deque(maxlen=1)

    def remove(self) -> None:
        if not self._is_active:
            return
        self._is_active = False
        self._hook.remove()
        self._spare = collections.deque(maxlen=1)  # a cache that is still in use goes back to the old one, and is freed
        for name in _REPLACED:
            delattr(self._model, name)
        if self._changed_attention:
            self._model.config.get_text_config(decoder=True)._attn_implementation = self._own_attention
        if getattr(getattr(self._model, "_cached_continuous_batching_manager", None), "is_compressed", False):
            self._model.destroy_cached_continuous_batching_manager()

    def __enter__(self) -> "Enabled":
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    @torch.compiler.disable
    def _new_cache(self) -> TurboQuantCache:
        if self._options.get("max_cache_len") is None:
            return TurboQuantCache(self._model.config, **self._options)
        # A compiled graph belongs to a fixed cache's buffers, so they are lent again once nobody holds the cache.
        if not self._spare:
            gc.collect()  # compiling leaves the first call's cache in a cycle of references
        try:
            owner = self._spare.pop()
        except IndexError:
            owner = TurboQuantCache(self._model.config, **self._options)
        owner.reset()
        lent = copy.copy(owner)
        lent.lease = _Lease()
        weakref.finalize(lent.lease, self._spare.append, owner)
        return lent

    def _prepare_cache_for_generation(
        self, config: Any, model_kwargs: dict[str, Any], *args: Any, **kwargs: Any
    ) -> Any:
        is_users = model_kwargs.get(CACHE_KEYWORD) is not None
        result = type(self._model)._prepare_cache_for_generation(self._model, config, model_kwargs, *args, **kwargs)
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
        cache = model_kwargs[CACHE_KEYWORD] = self._new_cache()
        for index, layer in enumerate(made.layers):
            if type(cache.layers[index]) is type(layer):  # it may have been told to record its past
                cache.layers[index] = layer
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
        return args, others | {CACHE_KEYWORD: self._new_cache()}

    def _init_continuous_batching(self, *args: Any, **kwargs: Any) -> Any:
        require_continuous_batching()
        from .engine import start_manager

        return start_manager(self._model, self._new_cache(), *args, **kwargs)
