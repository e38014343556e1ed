"""Everything in a model in memory that decides which keys and values it makes of a prompt."""

import hashlib
import secrets
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from .checksums import checksums, is_readable
from .describing import Describer, Unreadable
from .hooks import why_globally_hooked, why_hooked


class ModelState(NamedTuple):
    """Equal digests mean equal keys. A state with a doubt has a random digest, and so equals no other."""

    digest: bytes
    doubt: str | None = None

    @classmethod
    def in_doubt(cls, doubt: str) -> "ModelState":
        return cls(secrets.token_bytes(32), doubt)


def state_of(model: Any) -> ModelState:
    """The model's present state. It reads every weight once, as decoding a token does."""
    modules = list(model.named_modules())
    if (doubt := _why_unknowable(modules)) is not None:
        return ModelState.in_doubt(doubt)
    describer, described = Describer([module for _, module in modules]), list[Any]()
    for name, module in modules:
        try:
            described.append(describer.module(name, module))
        except Unreadable as cause:
            return ModelState.in_doubt(f"{name or 'the model'} holds {cause}, which cannot be read")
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
