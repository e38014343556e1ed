"""Our recipe's two cheap tricks, for any quantizing baseline: exact first tokens, and an exact window."""

from typing import Any

import torch
from torch import Tensor
from transformers import Cache
from transformers.cache_utils import DynamicLayer, QuantizedLayer

from .base import BaselineLayer


def with_exact_ends(cache: Cache, sinks: int = 0, window: int = 0) -> Cache:
    """The window comes on top of whatever the method keeps exact by itself. Sinks are positions, padding or not."""
    for name, count in (("sinks", sinks), ("window", window)):
        if type(count) is not int or count < 0:
            raise ValueError(f"{name} must be an integer of 0 or more, not {count!r}.")
    for index, layer in enumerate(cache.layers if sinks or window else ()):
        if isinstance(layer, BaselineLayer | QuantizedLayer):
            cache.layers[index] = ExactEndsLayer(layer, sinks, window)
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
