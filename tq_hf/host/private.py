"""The private parts of transformers' models and configs. A feature that needs a missing one says so."""

import functools
import importlib
import warnings
from typing import Any

import transformers
from transformers import GenerationMixin, PreTrainedConfig

# What `enable` shadows on a model. Older versions lack the one that encodes images.
CACHE_MAKER, MEDIA_ENCODER = "_prepare_cache_for_generation", "_maybe_prepare_encoder_kwargs_for_generation"
MASK_MAKER = "create_masks_for_generate"
EXPANDER = "expand_kv"  # on each module of latent attention
KEPT_MANAGER = "_cached_continuous_batching_manager"


def lack_of(name: str, feature: str) -> str:
    return (
        f"{feature} needs `{name}`, which transformers {transformers.__version__} does not have. "
        "Install transformers 5.27."
    )


def private_part(owner: Any, name: str, feature: str) -> Any:
    """An attribute of an object, or of the module of transformers that `owner` names."""
    try:
        return getattr(importlib.import_module(f"transformers.{owner}") if isinstance(owner, str) else owner, name)
    except (AttributeError, ImportError):
        raise NotImplementedError(lack_of(name, feature)) from None


def require_overrides(feature: str, *classes: type) -> None:
    """Raise unless each method marked `@override` has one to replace. Otherwise transformers would never call it."""
    for kind in classes:
        for name, method in vars(kind).items():
            if getattr(method, "__override__", False) and not any(name in vars(base) for base in _upstream(kind)):
                raise NotImplementedError(lack_of(f"{_upstream(kind)[0].__name__}.{name}", feature))


def _upstream(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if base.__module__.startswith("transformers.")]


def attention_name(config: PreTrainedConfig) -> str | None:
    return getattr(config.get_text_config(decoder=True), "_attn_implementation", None)


def set_attention(config: PreTrainedConfig, name: str | None, *, experts: str | None = None) -> None:
    config = config.get_text_config(decoder=True)
    config._attn_implementation = name
    if experts is not None:
        config._experts_implementation = experts


def takes_attention_functions(model: Any) -> bool:
    return bool(getattr(model, "_supports_attention_backend", False))


def commit_of(config: PreTrainedConfig) -> str | None:
    return getattr(config, "_commit_hash", None)


def can_replace_cache(model: Any) -> bool:
    private_part(model, CACHE_MAKER, "enable")
    return bool(private_part(model, "_supports_default_dynamic_cache", "enable")())


def has_stock_prefill(model: Any) -> bool:
    if not hasattr(GenerationMixin, "_prefill"):
        warnings.warn(lack_of("_prefill", "Reading a prompt in chunks, or from a kept prefix,"), stacklevel=2)
        return False
    return type(model)._prefill is GenerationMixin._prefill


def compiles_steps(model: Any, inputs: dict[str, Any], generation: Any) -> bool:
    return bool(private_part(model, "_valid_auto_compile_criteria", "enable with max_cache_len")(inputs, generation))


def is_compiled_by_user(model: Any) -> bool:
    """Whether the model or its forward has been compiled. accelerate replaces a forward too, to move its inputs."""
    forward = vars(model).get("forward")
    is_accelerates = "_hf_hook" in vars(model) and isinstance(forward, functools.partial)
    return (forward is not None and not is_accelerates) or model._compiled_call_impl is not None


def ranks_keep_in_step(model: Any, synced_gpus: bool | None) -> bool:
    """Whether each forward needs all the ranks, as under FSDP or ZeRO-3."""
    options = private_part(model, "_extract_generation_mode_kwargs", "enable")(None, {}, synced_gpus, None, None)
    return bool(options["synced_gpus"])


def sliced_media(output: Any, features: Any) -> Any:
    """An image or video encoder's output with only these features."""
    return private_part("generation.utils", "_slice_mm_encoder_output", "Reading images in parts")(output, features)
