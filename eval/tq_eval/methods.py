"""The registry that turns a method's name, `name:NUMBER:option=value`, into a cache."""

import ast
import functools
import importlib
import inspect
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from transformers import Cache, DynamicCache, QuantizedCache

from tq_hf import TurboQuantCache

from .baselines import KIVICache, PolarQuantCache, PyramidKVCache, SnapKVCache
from .baselines.authors import authors_cache
from .baselines.deployed import block_cache, fp8_cache
from .baselines.eviction import streaming_cache
from .baselines.exact_ends import with_exact_ends
from .errors import UserError, first_line
from .files import file_digest

FULL = "full"


class _Method(NamedTuple):
    build: Callable[..., Cache]  # from a config, and options by name
    number: str | None = None  # the option that a bare number sets
    default: float | None = None
    is_seeded: bool = False
    gets_exact_ends: bool = False  # `sinks` and `window` are added around it


def _recipe(recipe: str, bits: float) -> _Method:
    return _Method(functools.partial(TurboQuantCache, recipe=recipe), "bits", bits, is_seeded=True)


def _quanto(config: Any, bits: int, residual: int = 128) -> Cache:
    return QuantizedCache("quanto", config, nbits=bits, residual_length=residual)


_REGISTRY = {
    FULL: _Method(lambda config: DynamicCache(config=config)),
    "turboquant": _recipe("adaptive", 4),
    "paper": _recipe("paper", 3.5),
    "paper-prod": _recipe("paper-prod", 3.5),
    "paper-script": _Method(authors_cache, "bits", 3.5, is_seeded=True, gets_exact_ends=True),
    "kivi": _Method(KIVICache, "bits", 2, gets_exact_ends=True),
    "polarquant": _Method(PolarQuantCache, is_seeded=True, gets_exact_ends=True),
    "quanto": _Method(_quanto, "bits", 4, gets_exact_ends=True),
    "fp8": _Method(fp8_cache, gets_exact_ends=True),
    "q8_0": _Method(functools.partial(block_cache, bits=8), gets_exact_ends=True),
    "q4_0": _Method(functools.partial(block_cache, bits=4), gets_exact_ends=True),
    "snapkv": _Method(SnapKVCache, "keep", 0.25),
    "pyramidkv": _Method(PyramidKVCache, "keep", 0.25),
    "streaming": _Method(streaming_cache, "keep", 0.25),
}


class Name(NamedTuple):
    head: str  # a built-in method, or a user's module
    argument: str  # its number, or the user's function
    options: dict[str, Any]

    @classmethod
    def parse(cls, method: str) -> "Name":
        lead, *pairs = re.split(r":(?=\w+=)", method)  # any other colon may be part of a path
        head, _, argument = lead.partition(":")
        return cls(head, argument, {name: _value(text) for name, _, text in (pair.partition("=") for pair in pairs)})

    @property
    def family(self) -> str:
        """Methods of one family differ in size alone, and make one curve."""
        if self.head not in _REGISTRY:
            return f"{self.head}:{self.argument}"
        return ":".join(
            [self.head, *(name if name == "profile" else f"{name}={value}" for name, value in self.options.items())]
        )


def _value(text: str) -> Any:
    """A Python literal, or else text. Commas separate methods, so a list is written 0+1+-1."""
    if re.fullmatch(r"-?\d+(\+-?\d+)+", text):
        return [int(part) for part in text.split("+")]
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except (ValueError, SyntaxError):
        return text


def is_built_in(method: str) -> bool:
    return Name.parse(method).head in _REGISTRY


def make_cache(method: str, config: Any, seed: int = 0) -> Cache:
    name = Name.parse(method)
    try:
        cache = (
            _built_in(name, config, seed) if name.head in _REGISTRY else _users_function(name)(config, **name.options)
        )
        if not isinstance(cache, Cache):
            raise ValueError(f"it must return a transformers Cache, not a {type(cache).__name__}.")
        return cache
    except (ValueError, TypeError, ImportError, SyntaxError) as error:
        raise UserError(f"Method {method!r}: {first_line(error)}") from None


def _built_in(name: Name, config: Any, seed: int) -> Cache:
    method, options = _REGISTRY[name.head], dict(name.options)
    if name.argument and method.number is None:
        raise ValueError(f"{name.head} takes no number.")
    if method.number is not None and (name.argument or method.number not in options):
        number = float(name.argument or method.default or 0)
        options[method.number] = int(number) if number.is_integer() else number
    if method.is_seeded:
        options.setdefault("seed", seed)
    if isinstance(options.get("skip_layers"), int):
        options["skip_layers"] = [options["skip_layers"]]
    if not method.gets_exact_ends:
        return method.build(config, **options)
    sinks, window = options.pop("sinks", 0), options.pop("window", 0)
    return with_exact_ends(method.build(config, **options), sinks, window)


def _users_function(name: Name) -> Callable[..., Any]:
    if not all(part.isidentifier() for part in (*name.head.split("."), name.argument)):
        raise ValueError(f"unknown. Use {', '.join(_REGISTRY)}, or module:function for your own.")
    if os.getcwd() not in sys.path:  # a console script does not look there
        sys.path.append(os.getcwd())
    function = getattr(importlib.import_module(name.head), name.argument, None)
    if not callable(function):
        raise ValueError(f"{name.head} has no function {name.argument}.")
    return function


def fingerprint(method: str) -> list[str]:
    """Of what a method's name does not show: files among its options, and the source of a user's function."""
    name = Name.parse(method)
    files = {Path(value) for value in name.options.values() if isinstance(value, str) and os.path.isfile(value)}
    if name.head not in _REGISTRY:
        files |= _local_sources(sys.modules[name.head])
    return sorted(map(file_digest, files))


def _local_sources(module: Any) -> set[Path]:
    """The module's file, and those of the modules in or below its folder that it imports, however indirectly."""
    folder, found, waiting = Path(module.__file__).parent, set(), [module]
    while waiting:
        own = waiting.pop()
        file = Path(getattr(own, "__file__", None) or os.devnull)
        is_local = file.is_relative_to(folder) and "site-packages" not in file.relative_to(folder).parts
        if is_local and file not in found:
            found.add(file)
            waiting += map(inspect.getmodule, vars(own).values())
    return found


def checked_methods(methods: list[str], config: Any) -> list[str]:
    """The methods, each built once to see that it can be, after the full cache that they are compared with."""
    methods = list(dict.fromkeys([FULL, *methods]))
    for method in methods:
        make_cache(method, config)
    return methods
