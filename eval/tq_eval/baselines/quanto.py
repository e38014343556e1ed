"""transformers' own QuantizedCache, with our recipe's two cheap tricks: exact first tokens, and an exact window."""

from typing import Any

import torch
from torch import Tensor
from transformers import Cache, PreTrainedConfig, QuantizedCache
from transformers.cache_utils import DynamicLayer

from .base import require_exact_ends


def quanto_cache(config: PreTrainedConfig, bits: int, residual: int = 128, sinks: int = 0, window: int = 0) -> Cache:
    require_exact_ends(sinks, window)
    cache = QuantizedCache("quanto", config, nbits=bits, residual_length=residual)
    if sinks or window:
        cache.layers = [ExactEndsLayer(layer, sinks, window) for layer in cache.layers]
    return cache


class ExactEndsLayer(DynamicLayer):
    """`keys` and `values` are the sinks and then the window. What lies between them goes to the method's own layer."""

    is_croppable = False
    keys: Any
    values: Any

    def __init__(self, inner: Any, sinks: int, window: int) -> None:
        super().__init__()
        self.inner, self.sinks, self.window = inner, sinks, window
        self.is_sliding = inner.is_sliding

    def get_seq_length(self) -> int:
        return int(super().get_seq_length() + self.inner.get_seq_length())

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        keys, values = super().update(key_states, value_states)
        aged = slice(self.sinks, max(self.sinks, keys.shape[2] - self.window))
        if aged.start == aged.stop and not self.inner.get_seq_length():
            return keys, values

        def around(exact: Tensor, *between: Tensor) -> Tensor:
            return torch.cat([exact[:, :, : aged.start], *between, exact[:, :, aged.stop :]], 2)

        older_keys, older_values = self.inner.update(keys[:, :, aged], values[:, :, aged])
        self.keys, self.values = around(keys), around(values)
        return around(keys, older_keys), around(values, older_values)
