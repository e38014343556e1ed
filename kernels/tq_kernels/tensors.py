"""Small helpers for torch tensors."""

import functools
import pickle
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor

from .format import PAGE


@contextmanager
def plain_tensors(device: torch.device) -> Iterator[None]:
    """No autograd or autocast, and new tensors stay writable after the caller leaves inference mode."""
    if torch.compiler.is_compiling():  # a graph cannot switch inference mode
        yield
        return
    casting = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False) if casting else nullcontext(),
    ):
        yield


def sent_to(device: torch.device, numbers: Any, dtype: torch.dtype) -> Tensor:
    """A tensor of these numbers. `torch.tensor(device=...)` would wait for all that a CUDA device has queued."""
    return torch.tensor(numbers, dtype=dtype, device="cpu").to(device, non_blocking=device.type == "cuda")


def chunks(start: int, stop: int, values_a_token: int, device: torch.device) -> Iterator[range]:
    """Token ranges that end on page boundaries, small enough for float32 copies to cost little memory."""
    values = 1 << (18 if device.type == "cpu" else 23)
    step = max(1, values // (values_a_token * PAGE)) * PAGE
    while start < stop:
        end = min(stop, start // PAGE * PAGE + step)
        yield range(start, end)
        start = end


def norms(vectors: Tensor) -> Tensor:
    """Norms along the last axis, without the overflow of squaring."""
    peak = vectors.abs().amax(-1).clamp_min(torch.finfo(vectors.dtype).tiny)
    return torch.linalg.vector_norm(vectors / peak.unsqueeze(-1), dim=-1) * peak


def has_unit_stride(tensor: Tensor) -> bool:
    return tensor.stride(-1) == 1 or tensor.shape[-1] == 1


def with_unit_stride(tensor: Tensor) -> Tensor:
    """The tensor, or a copy of it, with its last axis contiguous."""
    return tensor if has_unit_stride(tensor) else tensor.contiguous()


@functools.cache
def largest_finite(dtype: torch.dtype) -> float:
    """What float32 results are clamped to: quantization error can carry a finite fp16 element past the largest."""
    return min(torch.finfo(dtype).max, torch.finfo(torch.float32).max)


def send_by_value(kind: type) -> None:
    """Give other processes a copy. torch would move the tensors into shared memory, from under kernels' addresses."""
    ForkingPickler.register(kind, lambda instance: (pickle.loads, (pickle.dumps(instance),)))
