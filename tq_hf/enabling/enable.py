"""`enable`: every cache that a model makes for itself from then on is a compressed one."""

import inspect
from collections.abc import Iterable
from typing import Any, Literal

from transformers import GenerationMixin, PreTrainedModel

from ..cache.spec import CacheSpec
from ..checks import require_size
from ..files.container import FilePath
from ..host.config import require_decoder
from ..host.private import CACHE_MAKER, can_replace_cache
from ..identity.record import WeightsRecord
from ..prefill.chunks import checked_setting
from ..prefixes.disk import Folder
from ..prefixes.kept import KeptPrefixes
from ..profiles.automatic import automatic_profile
from ..profiles.profile import Profile, for_any_weights
from .handle import Enabled
from .sources import CacheSource


def enable(
    model: Any,
    *,
    memory: float | str | None = None,
    prefill_chunk_size: int | str | None = "auto",
    prefix_cache: float | str | None = None,
    prefix_folder: FilePath | None = None,
    prefix_folder_size: float | str | None = None,
    **options: Any,
) -> "Enabled":
    """Give every later `generate`, `pipeline` and `generate_batch` call a fresh compressed cache.

    The options are TurboQuantCache's. A cache that the caller passes is left alone. Returns a handle whose `remove`
    restores the model, and which is also a context manager. A pickled or deep-copied model stays enabled; calling
    this on the copy replaces its options, and gives it a handle of its own.

    memory: in place of `bits`, give each call the most accurate cache that stays within this size. With "auto",
        that is what the model's devices have free, less the room that the call needs to work.
    prefill_chunk_size: read a long prompt so many tokens at a time, or whole with None. A call's own value wins.
    prefix_cache: keep up to so many bytes of earlier `generate` calls' caches, and start from the longest that matches.
    prefix_folder: keep them in this folder too, for other processes and later ones. By default it takes up to 10 GB.
    """
    if hasattr(model, "get_base_model"):  # PEFT's, whose adapters lie inside the model that it wraps
        if (prefix_cache or prefix_folder) and any(config.is_prompt_learning for config in model.peft_config.values()):
            raise ValueError("prefix_cache cannot serve a PEFT model with a learned prompt. Leave it out.")
        model = model.get_base_model()
    model = generating_part(model)
    require_compressible(model)
    earlier = getattr(vars(model).get(CACHE_MAKER), "__self__", None)
    if CACHE_MAKER in vars(model) and not (isinstance(earlier, Enabled) and earlier._is_copy):
        raise ValueError("Compression is already enabled on this model. Call remove() on that handle first.")
    chunk = checked_setting(prefill_chunk_size)
    prefix_bytes = 0 if prefix_cache is None else require_size("prefix_cache", prefix_cache)
    folder = _folder(model, prefix_folder, prefix_folder_size)
    if isinstance(options.get("skip_layers"), Iterable):
        options["skip_layers"] = tuple(options["skip_layers"])  # it is read again for every cache
    limit = None if memory is None else _checked_memory(memory, options)
    options["profile"] = _checked_profile(model, options)
    caches = CacheSource(model, options, memory=limit)
    if isinstance(earlier, Enabled):
        earlier.remove()
    return Enabled(model, caches, chunk, KeptPrefixes(prefix_bytes, folder) if prefix_bytes or folder else None)


def _checked_memory(memory: float | str, options: dict[str, Any]) -> int | Literal["auto"]:
    """The limit, checked. The options that `memory` decides are taken out of the others."""
    for name in ("bits", "key_bits", "value_bits", "max_cache_len"):
        if options.pop(name, None) is not None:
            raise ValueError(f"memory chooses the bits and the size for each call, so it cannot be given with {name}.")
    return "auto" if memory == "auto" else require_size("memory", memory)


def _folder(model: Any, path: FilePath | None, size: float | str | None) -> Folder | None:
    if path is None:
        if size is not None:
            raise ValueError("prefix_folder_size needs a prefix_folder.")
        return None
    if (getattr(model, "tp_size", None) or 1) > 1:
        raise ValueError("prefix_folder cannot serve a tensor-parallel model, whose ranks could find different files.")
    return Folder(path) if size is None else Folder(path, require_size("prefix_folder_size", size))


def _checked_profile(model: Any, options: dict[str, Any]) -> Profile | None:
    """Check the options, and return their profile. It is checked only here, so the model may go on to be trained."""
    if options.get("profile") == "auto":
        others = {name: value for name, value in options.items() if name != "profile"}
        CacheSpec.of(model.config, **others)  # a bad option fails before the minutes of measuring
        options = options | {"profile": automatic_profile(model)}
    weights = None if options.get("profile") is None else WeightsRecord.of(model)
    profile = CacheSpec.of(model.config, weights, **options).profile
    return None if profile is None else for_any_weights(profile)


def generating_part(model: Any) -> Any:
    """The model, or the language model within it to which its `generate` hands over, as Qwen2.5-Omni's does."""
    if not isinstance(model, PreTrainedModel) or not hasattr(type(model), "generate"):
        return model
    used_names = inspect.unwrap(type(model).generate).__code__.co_names
    if type(model).generate is GenerationMixin.generate or "super" in used_names:
        return model
    parts = [part for name, part in model.named_children() if name in used_names and isinstance(part, GenerationMixin)]
    return generating_part(parts[0]) if parts else model


def require_compressible(model: Any) -> None:
    if not isinstance(model, PreTrainedModel) or not isinstance(model, GenerationMixin):
        raise TypeError(
            f"enable takes a transformers model that can generate, not a {type(model).__name__}. For a pipeline, pass "
            "its .model."
        )
    if not can_replace_cache(model):
        raise ValueError(f"{type(model).__name__} has a cache class of its own, which cannot be compressed.")
    require_decoder(model.config)
