"""The formats that servers use today: fp8 as in vLLM, and llama.cpp's q8_0 and q4_0.

Like every method here, and unlike llama.cpp itself, they attend to a step's own tokens exactly.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from .base import BaselineCache, BaselineLayer, pack_bytes, unpack_bytes

BLOCK = 32  # channels of one token that share a scale
_SMALLEST_ROTATION = 64


class _TokenLayer(BaselineLayer):
    """Codes each token on arrival."""

    def encode(self, side: str, tokens: Tensor) -> dict[str, Tensor]:
        raise NotImplementedError

    def decode(self, side: str) -> Tensor:
        raise NotImplementedError

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        attended = []
        for side, new in (("key", key_states), ("value", value_states)):
            attended.append(torch.cat([self.decode(side).to(new.dtype), new], 2) if self.seen else new)
            self.store(**{f"{side}_{name}": field for name, field in self.encode(side, new.detach().float()).items()})
        self.append(key_states[:, :, :0], value_states[:, :, :0])
        self.seen += key_states.shape[2]
        return attended[0], attended[1]


class _FP8Layer(_TokenLayer):
    def encode(self, side: str, tokens: Tensor) -> dict[str, Tensor]:
        limit = torch.finfo(torch.float8_e4m3fn).max
        return {"codes": tokens.clamp(-limit, limit).to(torch.float8_e4m3fn).view(torch.uint8)}

    def decode(self, side: str) -> Tensor:
        table = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
        return unpack_bytes(self.packed[f"{side}_codes"], 8, table)


@functools.cache
def _hadamard(size: int) -> Tensor:
    """Orthogonal, and its own inverse."""
    if size == 1:
        return torch.ones(1, 1)
    return torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]) / 2**0.5, _hadamard(size // 2))


class _BlockLayer(_TokenLayer):
    def __init__(self, bits: int, rotate: bool) -> None:
        super().__init__()
        self.bits, self.rotate = bits, rotate

    def _rotated(self, side: str, tokens: Tensor) -> Tensor:
        if not self.rotate or tokens.shape[3] % _SMALLEST_ROTATION:  # llama.cpp leaves such heads as they are
            return tokens
        size = tokens.shape[3] & -tokens.shape[3]  # the largest power of two that divides the head size
        size = size if side == "key" else _SMALLEST_ROTATION
        return (tokens.unflatten(3, (-1, size)) @ _hadamard(size).to(tokens.device)).flatten(3)

    def encode(self, side: str, tokens: Tensor) -> dict[str, Tensor]:
        if tokens.shape[3] % BLOCK:
            raise NotImplementedError(f"q8_0 and q4_0 need a head size that is a multiple of {BLOCK}.")
        blocks = self._rotated(side, tokens).unflatten(3, (-1, BLOCK))
        largest = blocks.take_along_dim(blocks.abs().argmax(4, keepdim=True), 4)
        if self.bits == 8:
            step = largest.abs() / 127
            codes = (blocks / step).nan_to_num(0.0).round() + 128
        else:
            step = largest / -8
            codes = ((blocks / step).nan_to_num(0.0) + 8.5).floor().clamp_max(15)
        return {"codes": pack_bytes(codes, self.bits), "step": step.half()}

    def decode(self, side: str) -> Tensor:
        levels = torch.arange(1 << self.bits, dtype=torch.float32) - (1 << (self.bits - 1))
        blocks = unpack_bytes(self.packed[f"{side}_codes"], self.bits, levels).mul_(self.packed[f"{side}_step"].float())
        return self._rotated(side, blocks.flatten(3))


def fp8_cache(config: PreTrainedConfig) -> BaselineCache:
    """E4M3 with a scale of 1."""
    return BaselineCache(config, lambda index, count: _FP8Layer())


def block_cache(config: PreTrainedConfig, bits: int, rotate: bool = False) -> BaselineCache:
    """Codes of 8 or 4 bits, and an fp16 step for each block: half a bit more. `rotate` adds the Hadamard rotation."""
    return BaselineCache(config, lambda index, count: _BlockLayer(bits, bool(rotate)))
