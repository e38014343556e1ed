"""The paper's MSE recipe as its authors' script runs it, which keeps more tokens exact than the paper says."""

from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig

from tq_hf import TurboQuantCache

from .base import BaselineCache
from .layer import BaselineLayer

EXACT_BELOW = 128


class AuthorsCache(BaselineCache):
    """The last T mod 128 tokens of a prompt of T stay exact, as does every generated token."""

    uses_queries = False

    def __init__(self, config: PreTrainedConfig, bits: float, **options: Any) -> None:
        super().__init__(config, **options)
        layers = TurboQuantCache(config, bits=bits, recipe="paper", seed=self.seed).layers
        self.prompts = [layers[index] for index, layer in enumerate(self.layers) if isinstance(layer, BaselineLayer)]

    def compress(self, layer: BaselineLayer, keys: Tensor, values: Tensor, queries: Any) -> tuple[Tensor, Tensor]:
        count = keys.shape[2] // EXACT_BELOW * EXACT_BELOW
        if layer.new_tokens == 1 or not count:
            return keys, values
        self.prompts[layer.index].update(keys[:, :, :count], values[:, :, :count])
        self.prompts[layer.index].pack_unseen()
        return keys[:, :, count:], values[:, :, count:]

    def decode(self, layer: BaselineLayer, side: str) -> Tensor | None:
        return getattr(self.prompts[layer.index], side)
