"""Everything in a model in memory that decides which keys and values it makes of a prompt."""

import dataclasses
import enum
import hashlib
import secrets
import types
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from transformers import PreTrainedConfig

from .checksums import checksums, is_readable, plain_parts
from .hooks import is_trusted, why_globally_hooked, why_hooked

_PLAIN = (type(None), bool, int, float, str, bytes, torch.dtype, torch.device, enum.Enum)
_DEEPEST = 6  # levels of containers
# Attributes that say where the model came from, or that `generate` and `enable` keep on it.
_UNRELATED = {
    *vars(Module()),
    *("name_or_path", "_name_or_path", "_commit_hash", "transformers_version", "warnings_issued", "forward"),
    *("generation_config", "_cache", "_compiled_call", "_last_compile_config", "_cached_continuous_batching_manager"),
    *("_output_capturing_hooks_installed", "_hf_hook", "_old_forward", "rope_deltas"),
    *("generate", "_prepare_cache_for_generation", "init_continuous_batching", "create_masks_for_generate"),
}
_local_functions: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


class ModelState(NamedTuple):
    """Equal digests mean equal keys. A state with a doubt has a random digest, and so equals no other."""

    digest: bytes
    doubt: str | None = None

    @classmethod
    def in_doubt(cls, doubt: str) -> "ModelState":
        return cls(secrets.token_bytes(32), doubt)


def state_of(model: Any) -> ModelState:
    """It reads every weight once, as decoding a token does."""
    modules = list(model.named_modules())
    if (doubt := _why_unknowable(modules)) is not None:
        return ModelState.in_doubt(doubt)
    describer = _Describer()
    described: list[Any] = [describer.module(name, module) for name, module in modules]
    if not all(map(is_readable, describer.tensors)):
        return ModelState.in_doubt("some of the model's weights cannot be read, as when they are offloaded")
    for device in sorted({tensor.device.type for tensor in describer.tensors}):
        is_casting = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        described.append(is_casting and torch.get_autocast_dtype(device))
    return ModelState(hashlib.sha256(repr(described).encode() + b"".join(checksums(describer.tensors))).digest())


def _why_unknowable(modules: list[tuple[str, Module]]) -> str | None:
    for name, module in modules:
        if (doubt := why_hooked(name, module)) is not None:
            return doubt
        if module.training and _has_dropout(module):
            return f"{name or 'the model'} is in training mode, with dropout"
    return why_globally_hooked()


def _has_dropout(module: Module) -> bool:
    is_dropout = "Dropout" in type(module).__name__
    rates = [value for name, value in vars(module).items() if "drop" in name or (is_dropout and name == "p")]
    return any(isinstance(rate, float) and rate > 0 for rate in rates)


class _Describer:
    """Turns attributes into values whose repr is the same in any process, and collects the tensors among them."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self._numbers: dict[int, int] = {}  # by id, for what many modules share: tied weights, and the config

    def module(self, name: str, module: Module) -> Any:
        tensors = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        kind = type(module)
        return (
            name,
            kind.__qualname__,
            _function(kind.forward),
            [(own_name, self._value(tensor, depth=0)) for own_name, tensor in tensors],
            self._attributes(module, depth=0),
        )

    def _attributes(self, owner: Any, *, depth: int) -> Any:
        related = sorted(vars(owner).keys() - _UNRELATED)
        return [(name, self._value(vars(owner)[name], depth=depth + 1)) for name in related]

    def _value(self, value: Any, *, depth: int) -> Any:
        if isinstance(value, _PLAIN):
            return value
        if depth > _DEEPEST:
            return None
        if isinstance(value, Tensor | PreTrainedConfig):
            return self._shared(value, depth=depth)
        if isinstance(value, list | tuple):
            return [self._value(own, depth=depth + 1) for own in value]
        if isinstance(value, set | frozenset):
            return sorted(repr(self._value(own, depth=depth + 1)) for own in value)
        if isinstance(value, Mapping):
            return sorted((repr(key), repr(self._value(own, depth=depth + 1))) for key, own in value.items())
        if isinstance(value, types.FunctionType | types.MethodType | types.BuiltinFunctionType):
            return _function(getattr(value, "__func__", value))
        if dataclasses.is_dataclass(value) and hasattr(value, "__dict__"):  # as an adapter's config is
            return self._attributes(value, depth=depth)
        return type(value).__qualname__

    def _shared(self, value: Any, *, depth: int) -> Any:
        if id(value) in self._numbers:
            return self._numbers[id(value)]
        self._numbers[id(value)] = len(self._numbers)
        if not isinstance(value, Tensor):
            return self._attributes(value, depth=depth)
        self.tensors.extend(plain_parts(value))
        return value.dtype, tuple(value.shape), value.device


def _function(function: Any) -> str:
    """Two lambdas or closures can share a name, so each gets one that is good for this process alone."""
    code = getattr(function, "__code__", None)  # it keeps its name under functools.wraps
    name = f"{function.__module__}.{function.__qualname__}"
    if code is None or "<" not in code.co_qualname or is_trusted(function):
        return name
    return _local_functions.setdefault(function, secrets.token_hex(16))
