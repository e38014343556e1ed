"""KIVI (Liu et al., arXiv:2402.02750) with its published group size and residual length."""

import math
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from .base import BaselineCache, BaselineLayer, pack_bytes, unpack_bytes

GROUP = 32
RESIDUAL = 128


class KIVICache(BaselineCache):
    """Min-max codes of 2 or 4 bits: keys in groups of 32 tokens, values in groups of 32 channels.

    Each group keeps a 16-bit minimum and step, so a packed value costs `bits` + 1. Up to `residual` tokens stay exact.
    """

    def __init__(self, config: PreTrainedConfig, bits: int = 2, *, residual: int = RESIDUAL) -> None:
        if bits not in (2, 4):
            raise ValueError(f"KIVI's codes have 2 or 4 bits, not {bits!r}.")
        if type(residual) is not int or residual < GROUP or residual % GROUP:
            raise ValueError(f"KIVI's residual is a positive multiple of {GROUP}, not {residual!r}.")
        super().__init__(config, lambda index, count: _KIVILayer(int(bits), residual))


class _KIVILayer(BaselineLayer):
    def __init__(self, bits: int, residual: int) -> None:
        super().__init__()
        self.bits = bits
        self.residual = residual

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.append(key_states, value_states)
        attended = self._with_history("key", self.keys), self._with_history("value", self.values)
        if count := self.keys.shape[2] // self.residual * self.residual:
            self._quantize("key", self.keys[:, :, :count].unflatten(2, (-1, GROUP)), 3)
            self.keys = self.keys[:, :, count:].clone()
        if count := max(0, self.values.shape[2] - self.residual):
            self._quantize(
                "value", self.values[:, :, :count].unflatten(3, (-1, math.gcd(GROUP, self.values.shape[3]))), 4
            )
            self.values = self.values[:, :, count:].clone()
        return attended

    def _quantize(self, side: str, groups: Tensor, axis: int) -> None:
        half = torch.bfloat16 if groups.dtype == torch.bfloat16 else torch.float16
        groups, top = groups.detach().float(), (1 << self.bits) - 1
        lowest = groups.amin(axis, keepdim=True).to(half)
        step = ((groups.amax(axis, keepdim=True) - lowest) / top).to(half)
        codes = ((groups - lowest) / step).nan_to_num(0.0).round().clamp(0, top)
        self.store(**{f"{side}_codes": pack_bytes(codes, self.bits), f"{side}_lowest": lowest, f"{side}_step": step})

    def _with_history(self, side: str, exact: Tensor) -> Tensor:
        if f"{side}_codes" not in self.packed:
            return exact
        codes, lowest, step = (self.packed[f"{side}_{field}"] for field in ("codes", "lowest", "step"))
        groups = unpack_bytes(codes, self.bits, torch.arange(1 << self.bits, dtype=torch.float32))
        decoded = groups.mul_(step.float()).add_(lowest.float()).view(*exact.shape[:2], -1, exact.shape[3])
        return torch.cat([decoded.to(exact.dtype), exact], 2)
