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

from transformers import Cache, DynamicCache

from tq_hf import TurboQuantCache

from ..baselines import BaselineCache, KIVICache, PolarQuantCache, PyramidKVCache, SnapKVCache
from ..baselines.authors import AuthorsCache
from ..baselines.deployed import BlockCache, FP8Cache
from ..baselines.eviction import StreamingCache
from ..baselines.quanto import quanto_cache
from ..inputs.digests import file_digest
from ..inputs.errors import UserError, first_line

FULL = "full"


class _Method(NamedTuple):
    build: Callable[..., Cache]  # from a config, and options by name
    number: str | None = None  # the option that a bare number sets
    default: float | None = None
    is_seeded: bool = False


def _recipe(recipe: str, bits: float) -> _Method:
    return _Method(functools.partial(TurboQuantCache, recipe=recipe), "bits", bits, is_seeded=True)


_REGISTRY = {
    FULL: _Method(lambda config: DynamicCache(config=config)),
    "turboquant": _recipe("adaptive", 4),
    "paper": _recipe("paper", 3.5),
    "paper-prod": _recipe("paper-prod", 3.5),
    "paper-script": _Method(AuthorsCache, "bits", 3.5, is_seeded=True),
    "kivi": _Method(KIVICache, "bits", 2),
    "polarquant": _Method(PolarQuantCache, is_seeded=True),
    "quanto": _Method(quanto_cache, "bits", 4),
    "fp8": _Method(FP8Cache),
    "q8_0": _Method(functools.partial(BlockCache, bits=8)),
    "q4_0": _Method(functools.partial(BlockCache, bits=4)),
    "snapkv": _Method(SnapKVCache, "keep", 0.25),
    "pyramidkv": _Method(PyramidKVCache, "keep", 0.25),
    "streaming": _Method(StreamingCache, "keep", 0.25),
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
    def number(self) -> float:
        """The size of a built-in method that has one."""
        method = _REGISTRY[self.head]
        return float(self.argument or self.options.get(method.number or "") or method.default or 0)

    @property
    def awaits_size(self) -> bool:
        """Whether it has a size that its name does not give."""
        option = _REGISTRY[self.head].number if self.head in _REGISTRY else None
        return option is not None and not self.argument and option not in self.options

    def with_number(self, number: float | None) -> str:
        """The same method at this size, or with none."""
        lead = [self.head] if number is None else [self.head, f"{number:g}"]
        return ":".join([*lead, *(f"{name}={value!r}" for name, value in self.options.items())])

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


def largest_share(method: str) -> float:
    """About the largest share of the full cache's bytes that a method holds after a long prompt."""
    name = Name.parse(method)
    if name.head not in _REGISTRY or method == FULL or {"window", "residual", "skip_layers"} & name.options.keys():
        return 1.0
    if _REGISTRY[name.head].number == "keep":
        return min(1.0, name.number)
    return (name.number + 1.5 if _REGISTRY[name.head].number else 8.5) / 16


def decodes_history(method: str) -> bool:
    """Whether it is a baseline that would decode all its packed tokens for each new one."""
    return Name.parse(method).head in ("paper-script", "kivi", "polarquant", "fp8", "q8_0", "q4_0")


def prefills_exactly(method: str) -> bool:
    """Whether it is known to attend to a prompt's own tokens as the full cache does."""
    name = Name.parse(method)
    return name.head in _REGISTRY or method.startswith("tq_eval.ablations:") or _is_baseline(_users_function(name))


def make_cache(method: str, config: Any, seed: int = 0) -> Cache:
    name = Name.parse(method)
    try:
        cache = _built_in(name, config, seed) if name.head in _REGISTRY else _users(name, config, seed)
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
    return method.build(config, **options)


def _users(name: Name, config: Any, seed: int) -> Any:
    build = _users_function(name)
    takes_seed = _is_baseline(build) and any(
        parameter.name == "seed" or parameter.kind is parameter.VAR_KEYWORD
        for parameter in inspect.signature(build).parameters.values()
    )
    return build(config, **({"seed": seed} if takes_seed else {}) | name.options)


def _is_baseline(build: Any) -> bool:
    return isinstance(build, type) and issubclass(build, BaselineCache)


def _users_function(name: Name) -> Callable[..., Any]:
    if not all(part.isidentifier() for part in (*name.head.split("."), name.argument)):
        raise ValueError(f"unknown. Use {', '.join(_REGISTRY)}, or module:name for your own class or function.")
    if os.getcwd() not in sys.path:  # a console script does not look there
        sys.path.append(os.getcwd())
    function = getattr(importlib.import_module(name.head), name.argument, None)
    if not callable(function):
        raise ValueError(f"{name.head} has no class or function {name.argument}.")
    return function


def fingerprint(method: str) -> list[str]:
    """Digests of what a method's name does not show: files among its options, and the source of a user's function."""
    name = Name.parse(method)
    files = {Path(value) for value in name.options.values() if isinstance(value, str) and os.path.isfile(value)}
    if name.head not in _REGISTRY:
        files |= _local_sources(sys.modules[name.head])
    return sorted(map(file_digest, files))


def _local_sources(module: Any) -> set[Path]:
    """The module's file, and those of the modules in or below its folder that it imports, however indirectly."""
    folder, found, waiting = Path(module.__file__).parent, set(), [module]
    while waiting:
        current = waiting.pop()
        file = Path(getattr(current, "__file__", None) or os.devnull)
        is_local = file.is_relative_to(folder) and "site-packages" not in file.relative_to(folder).parts
        if is_local and file not in found:
            found.add(file)
            waiting += map(inspect.getmodule, vars(current).values())
    return found
