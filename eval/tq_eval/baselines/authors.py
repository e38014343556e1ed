"""The paper's MSE recipe as its authors' script runs it, which keeps more tokens exact than the paper says."""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from tq_hf import TurboQuantCache

from .base import BaselineCache, BaselineLayer

_BUFFER = 128


def authors_cache(config: PreTrainedConfig, bits: float, seed: int = 0) -> BaselineCache:
    """The last T mod 128 tokens of a prompt of T stay exact, as does every generated token."""
    layers = TurboQuantCache(config, bits=bits, recipe="paper", seed=seed).layers
    packed = [layer for layer in layers if hasattr(layer, "pack_unseen")]
    return BaselineCache(config, lambda index, count: _AuthorsLayer(packed[index]))


class _AuthorsLayer(BaselineLayer):
    def __init__(self, prompt: Any) -> None:
        super().__init__()
        self.prompt = prompt

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.append(key_states, value_states)
        keys, values = self.keys, self.values
        if self.prompt.is_initialized:
            keys, values = torch.cat([self.prompt.keys, keys], 2), torch.cat([self.prompt.values, values], 2)
        if key_states.shape[2] > 1 and (count := self.keys.shape[2] // _BUFFER * _BUFFER):
            self.prompt.update(self.keys[:, :, :count], self.values[:, :, :count])
            self.prompt.pack_unseen()
            self.keys, self.values = self.keys[:, :, count:].clone(), self.values[:, :, count:].clone()
        return keys, values
