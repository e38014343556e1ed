"""The formats that servers use today: fp8 as in vLLM, and llama.cpp's q8_0 and q4_0.

Like every method here, and unlike llama.cpp itself, they attend to a step's own tokens exactly.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from .base import BaselineCache
from .bytes import pack_bytes, unpack_bytes
from .layer import BaselineLayer

BLOCK = 32  # channels of one token that share a scale
_SMALLEST_ROTATION = 64


class FP8Cache(BaselineCache):
    """E4M3 with a scale of 1."""

    uses_queries = False

    def compress(self, layer: BaselineLayer, keys: Tensor, values: Tensor, queries: Any) -> tuple[Tensor, Tensor]:
        limit = torch.finfo(torch.float8_e4m3fn).max
        for side, tokens in (("keys", keys), ("values", values)):
            codes = tokens.detach().float().clamp(-limit, limit).to(torch.float8_e4m3fn).view(torch.uint8)
            layer.store(**{f"{side}_codes": codes})
        return keys[:, :, :0], values[:, :, :0]

    def decode(self, layer: BaselineLayer, side: str) -> Tensor | None:
        table = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
        return unpack_bytes(layer.packed[f"{side}_codes"], 8, table) if layer.packed else None


@functools.cache
def _hadamard(size: int) -> Tensor:
    """Orthogonal, and its own inverse."""
    if size == 1:
        return torch.ones(1, 1)
    return torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]) / 2**0.5, _hadamard(size // 2))


class BlockCache(BaselineCache):
    """Codes of 8 or 4 bits, and an fp16 step for each block: half a bit more. `rotate` adds the Hadamard rotation."""

    uses_queries = False
    bits = 8
    rotate = False

    def compress(self, layer: BaselineLayer, keys: Tensor, values: Tensor, queries: Any) -> tuple[Tensor, Tensor]:
        for side, tokens in (("keys", keys), ("values", values)):
            layer.store(
                **{f"{side}_{name}": tensor for name, tensor in self._encode(side, tokens.detach().float()).items()}
            )
        return keys[:, :, :0], values[:, :, :0]

    def _rotated(self, side: str, tokens: Tensor) -> Tensor:
        if not self.rotate or tokens.shape[3] % _SMALLEST_ROTATION:  # llama.cpp leaves such heads as they are
            return tokens
        size = tokens.shape[3] & -tokens.shape[3]  # the largest power of two that divides the head size
        size = size if side == "keys" else _SMALLEST_ROTATION
        return (tokens.unflatten(3, (-1, size)) @ _hadamard(size).to(tokens.device)).flatten(3)

    def _encode(self, side: str, tokens: Tensor) -> dict[str, Tensor]:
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

    def decode(self, layer: BaselineLayer, side: str) -> Tensor | None:
        if not layer.packed:
            return None
        levels = torch.arange(1 << self.bits, dtype=torch.float32) - (1 << (self.bits - 1))
        blocks = unpack_bytes(layer.packed[f"{side}_codes"], self.bits, levels).mul_(
            layer.packed[f"{side}_step"].float()
        )
        return self._rotated(side, blocks.flatten(3))
