"""The registry that turns a method's name into a cache."""

import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

from transformers import Cache, DynamicCache, QuantizedCache

from tq_hf import TurboQuantCache

from .baselines import KIVICache, PolarQuantCache, PyramidKVCache, SnapKVCache
from .errors import UserError, first_line

FULL = "full"


def _recipe(recipe: str) -> Callable[[Any, float, int], Cache]:
    return lambda config, bits, seed: TurboQuantCache(config, bits=bits, recipe=recipe, seed=seed)


# name -> the default of its number, if it takes one, and its constructor
_REGISTRY: dict[str, tuple[float | None, Callable[[Any, Any, int], Cache]]] = {
    FULL: (None, lambda config, _, seed: DynamicCache(config=config)),
    "turboquant": (4, _recipe("adaptive")),
    "paper": (3.5, _recipe("paper")),
    "paper-prod": (3.5, _recipe("paper-prod")),
    "kivi": (2, lambda config, bits, seed: KIVICache(config, bits=bits)),
    "snapkv": (0.25, lambda config, keep, seed: SnapKVCache(config, keep=keep)),
    "pyramidkv": (0.25, lambda config, keep, seed: PyramidKVCache(config, keep=keep)),
    "polarquant": (None, lambda config, _, seed: PolarQuantCache(config, seed=seed)),
    "quanto": (4, lambda config, bits, seed: QuantizedCache("quanto", config, nbits=bits)),
}


def is_built_in(method: str) -> bool:
    return method.partition(":")[0] in _REGISTRY


def make_cache(method: str, config: Any, seed: int = 0) -> Cache:
    name, _, argument = method.partition(":")
    try:
        if name not in _REGISTRY:
            return _users_own(name, argument, config)
        default, build = _REGISTRY[name]
        if argument and default is None:
            raise ValueError(f"{name} takes no number.")
        number = float(argument) if argument else default
        return build(config, int(number) if number is not None and number % 1 == 0 else number, seed)
    except (ValueError, ImportError) as error:
        raise UserError(f"Method {method!r}: {first_line(error)}") from None


def _users_own(module: str, function: str, config: Any) -> Cache:
    if not function.isidentifier():
        raise ValueError(f"unknown. Use {', '.join(_REGISTRY)}, or module:function for your own.")
    if os.getcwd() not in sys.path:  # a console script does not look there
        sys.path.append(os.getcwd())
    build = getattr(importlib.import_module(module), function, None)
    if not callable(build):
        raise ValueError(f"{module} has no function {function}.")
    cache = build(config)
    if not isinstance(cache, Cache):
        raise ValueError(f"it must return a transformers Cache, not a {type(cache).__name__}.")
    return cache


def checked_methods(methods: list[str], config: Any) -> list[str]:
    """The methods, each built once to see that it can be, after the full cache that they are compared with."""
    methods = list(dict.fromkeys([FULL, *methods]))
    for method in methods:
        make_cache(method, config)
    return methods
