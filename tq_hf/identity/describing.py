"""A model's modules as plain values, whose repr is the same in any process.

Prefix folders are named by this description, so it must not change for a model that they can already serve.
"""

import dataclasses
import enum
import functools
import hashlib
import secrets
import types
import weakref
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module, Parameter
from transformers import PreTrainedConfig

from tq_kernels.torch_private import saves_its_own_state

from ..host.private import CACHE_MAKER, EXPANDER, KEPT_MANAGER, MASK_MAKER, MEDIA_ENCODER
from .checksums import plain_parts
from .hooks import is_trusted, is_trusted_home

_PLAIN = (type(None), bool, int, float, str, bytes, torch.dtype, torch.device, torch.qscheme, enum.Enum)
_DEEPEST = 6  # levels of containers
# Attributes that say where the model came from or how it prints, or that `generate`, `compile` and `enable` keep on it.
_UNRELATED = {
    *vars(Module()),
    *("name_or_path", "_name_or_path", "_commit_hash", "transformers_version", "warnings_issued", "forward"),
    *("generation_config", "_cache", "_compiled_call", "_last_compile_config", "_compiled_call_impl"),
    *("_output_capturing_hooks_installed", "_hf_hook", "_old_forward", "rope_deltas", "extra_repr"),
    *("generate", "init_continuous_batching", CACHE_MAKER, MASK_MAKER, MEDIA_ENCODER, EXPANDER, KEPT_MANAGER),
}
_local_functions: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


class Unreadable(Exception):
    """A value that may decide the model's keys, and whose contents cannot be seen."""


class Describer:
    """Turns a model's modules into plain values.

    It collects the tensors that it meets. modules: all of the model's, each of which it will be asked about.
    """

    def __init__(self, modules: Collection[Module]) -> None:
        self.tensors: list[Tensor] = []
        self._modules = set(map(id, modules))
        self._numbers: dict[int, int] = {}  # by id, for what many modules share: tied weights, and the config
        self._met: list[Any] = []  # so that no id is used again
        self._is_in_transformers = False

    def module(self, name: str, module: Module) -> Any:
        """Describe a module.

        One that holds more than plain tensors and values is asked for its saved state, which must be complete.
        """
        tensors, kind = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)], type(module)
        head, self._is_in_transformers = (name, kind.__qualname__, _function(kind.forward)), is_trusted(kind)
        try:
            if saves_its_own_state(module) and any(_hides_state(tensor) for _, tensor in tensors):
                raise Unreadable
            described = [(tensor_name, self._value(tensor, depth=0)) for tensor_name, tensor in tensors]
            return *head, described, self._attributes(module, depth=0)
        except Unreadable:
            if not saves_its_own_state(module):
                raise
        return *head, self._value(module.state_dict(keep_vars=True), depth=0)

    def _attributes(self, owner: Any, *, depth: int) -> Any:
        related = sorted(vars(owner).keys() - _UNRELATED)
        return [(name, self._value(vars(owner)[name], depth=depth + 1)) for name in related]

    def _value(self, value: Any, *, depth: int) -> Any:
        if isinstance(value, _PLAIN):
            return value
        if depth > _DEEPEST:
            raise Unreadable(f"values nested over {_DEEPEST} deep")
        if isinstance(value, Tensor | PreTrainedConfig):
            return self._shared(value, depth=depth)
        if isinstance(value, list | tuple):
            return [self._value(member, depth=depth + 1) for member in value]
        if isinstance(value, set | frozenset):
            return sorted(repr(self._value(member, depth=depth + 1)) for member in value)
        if isinstance(value, Mapping):
            return sorted((repr(key), repr(self._value(member, depth=depth + 1))) for key, member in value.items())
        if isinstance(value, types.MethodType):
            return self._value(value.__func__, depth=depth)
        if isinstance(value, types.FunctionType | types.BuiltinFunctionType):
            return _function(value)
        if dataclasses.is_dataclass(value) and hasattr(value, "__dict__"):  # as an adapter's config is
            return self._attributes(value, depth=depth)
        return self._other(value, depth=depth)

    def _other(self, value: Any, *, depth: int) -> Any:
        kind = type(value)
        if is_trusted(kind) or id(value) in self._modules:
            return kind.__qualname__
        if isinstance(value, functools.partial):
            if self._is_in_transformers and is_trusted_home(getattr(value.func, "__module__", None), or_torch=True):
                return kind.__qualname__  # as its activations are
            return self._value((value.func, value.args, value.keywords), depth=depth)
        if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            return str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).digest()
        if isinstance(value, type):
            return value.__qualname__
        is_all_in_its_attributes = (
            kind.__new__ is object.__new__ and hasattr(value, "__dict__") and not hasattr(kind, "__slots__")
        )
        if (is_all_in_its_attributes and not isinstance(value, Module)) or kind is types.SimpleNamespace:
            attributes = self._attributes(value, depth=depth)
            return (kind.__qualname__, attributes) if attributes else kind.__qualname__
        raise Unreadable(f"a {kind.__qualname__}")

    def _shared(self, value: Any, *, depth: int) -> Any:
        if id(value) in self._numbers:
            return self._numbers[id(value)]
        self._numbers[id(value)] = len(self._numbers)
        self._met.append(value)
        if not isinstance(value, Tensor):
            return self._attributes(value, depth=depth)
        self.tensors.extend(plain_parts(value))
        described = value.dtype, tuple(value.shape), value.device
        # Asking a 4-bit layer of bitsandbytes for its state would repack its weights, and on a CPU spoil them.
        scales = getattr(value, "quant_state", None)
        return described if scales is None else (*described, self._attributes(scales, depth=depth))


def _hides_state(tensor: Tensor) -> bool:
    """Whether it is of a class that may keep more, such as scales, where we do not look."""
    is_known = hasattr(tensor, "__tensor_flatten__") or hasattr(tensor, "quant_state")
    return type(tensor) not in (Tensor, Parameter) and not is_known


def _function(function: Any) -> str:
    """Two lambdas or closures can share a name, so each gets one that is good for this process alone."""
    name = f"{function.__module__}.{function.__qualname__}"
    while hasattr(function, "__wrapped__") and is_trusted_home(_home_of_code(function), or_torch=True):
        function = function.__wrapped__  # a library's decorator
    code = getattr(function, "__code__", None)  # it keeps its name under functools.wraps
    if code is None or "<" not in code.co_qualname or is_trusted(function):
        return name
    is_method = not code.co_qualname.rpartition(".")[0].endswith(">") and "<" not in code.co_name
    if is_method and set(code.co_freevars) <= {"__class__"}:  # of a class within a function, so its code is all of it
        constants = [constant for constant in code.co_consts if isinstance(constant, _PLAIN)]
        return f"{name} {code.co_code.hex()} {code.co_names} {constants}"
    return _local_functions.setdefault(function, secrets.token_hex(16))


def _home_of_code(function: Any) -> str | None:
    return getattr(function, "__globals__", {}).get("__name__")
