"""KIVI (Liu et al., arXiv:2402.02750) with its published group size and residual length."""

import math
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from .base import BaselineCache
from .bytes import pack_bytes, unpack_bytes
from .layer import BaselineLayer

GROUP = 32
RESIDUAL = 128


class KIVICache(BaselineCache):
    """Min-max codes of 2 or 4 bits: keys in groups of 32 tokens, values in groups of 32 channels.

    Each group keeps a 16-bit minimum and step, so a packed value costs `bits` + 1. Up to `residual` tokens stay exact.
    """

    uses_queries = False

    def __init__(self, config: PreTrainedConfig, bits: int = 2, *, residual: int = RESIDUAL, **options: Any) -> None:
        if bits not in (2, 4):
            raise ValueError(f"KIVI's codes have 2 or 4 bits, not {bits!r}.")
        if type(residual) is not int or residual < GROUP or residual % GROUP:
            raise ValueError(f"KIVI's residual is a positive multiple of {GROUP}, not {residual!r}.")
        super().__init__(config, **options)
        self.bits, self.residual = int(bits), residual

    def compress(self, layer: BaselineLayer, keys: Tensor, values: Tensor, queries: Any) -> tuple[Tensor, Tensor]:
        if key_count := keys.shape[2] // self.residual * self.residual:
            self._quantize(layer, "keys", keys[:, :, :key_count].unflatten(2, (-1, GROUP)), 3)
            keys = keys[:, :, key_count:]
        if value_count := max(0, values.shape[2] - self.residual):
            groups = values[:, :, :value_count].unflatten(3, (-1, math.gcd(GROUP, values.shape[3])))
            self._quantize(layer, "values", groups, 4)
            values = values[:, :, value_count:]
        return keys, values

    def cost_in_tokens(self, layer: BaselineLayer, shown: int, value_dim: int) -> float:
        """How many exact tokens take the bytes that it keeps of so many."""
        keys, values = shown // self.residual * self.residual, max(0, shown - self.residual)
        key_bits, value_bits = self.bits + 32 / GROUP, self.bits + 32 / math.gcd(GROUP, value_dim)
        return shown - (keys * (1 - key_bits / 16) + values * (1 - value_bits / 16)) / 2

    def _quantize(self, layer: BaselineLayer, side: str, groups: Tensor, axis: int) -> None:
        half = torch.bfloat16 if groups.dtype == torch.bfloat16 else torch.float16
        groups, top = groups.detach().float(), (1 << self.bits) - 1
        lowest = groups.amin(axis, keepdim=True).to(half)
        step = ((groups.amax(axis, keepdim=True) - lowest) / top).to(half)
        codes = ((groups - lowest) / step).nan_to_num(0.0).round().clamp(0, top)
        layer.store(**{f"{side}_codes": pack_bytes(codes, self.bits), f"{side}_lowest": lowest, f"{side}_step": step})

    def decode(self, layer: BaselineLayer, side: str) -> Tensor | None:
        if f"{side}_codes" not in layer.packed:
            return None
        codes, lowest, step = (layer.packed[f"{side}_{field}"] for field in ("codes", "lowest", "step"))
        groups = unpack_bytes(codes, self.bits, torch.arange(1 << self.bits, dtype=torch.float32))
        return groups.mul_(step.float()).add_(lowest.float()).view(*codes.shape[:2], -1, getattr(layer, side).shape[3])
