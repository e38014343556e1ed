"""SnapKV (Li et al., arXiv:2404.14469), PyramidKV (Cai et al., arXiv:2406.02069) and StreamingLLM (Xiao et al.,
arXiv:2309.17453).

The first two evict after the prefill, or after each of its chunks, for each KV head by the mean score of its query
heads. Selecting for each query head, as the original code does, would copy the KV heads and save nothing on a
grouped-query model.
"""

import math
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from .base import NEEDS_SDPA, BaselineCache
from .layer import BaselineLayer

WINDOW = 32
POOL = 5
PYRAMID_BETA = 20


class SnapKVCache(BaselineCache):
    """Keeps the fraction `keep` of the prompt that its last 32 queries attend to most. Unpadded SDPA only."""

    def __init__(self, config: PreTrainedConfig, keep: float = 0.25, **options: Any) -> None:
        if not 0 < keep <= 1:
            raise ValueError(f"keep is the fraction of the prompt kept, above 0 and at most 1, not {keep!r}.")
        super().__init__(config, **options)
        self.keep = keep

    def budget(self, layer: BaselineLayer) -> int:
        """Positions kept besides the last 32."""
        return max(0, int(layer.seen * self.keep) - WINDOW)

    def cost_in_tokens(self, layer: BaselineLayer, shown: int, value_dim: int) -> float:
        """How many of so many tokens it keeps."""
        return min(shown, self.budget(layer) + WINDOW)

    def compress(self, layer: BaselineLayer, keys: Tensor, values: Tensor, queries: Any) -> tuple[Tensor, Tensor]:
        if queries is None:
            raise NotImplementedError(NEEDS_SDPA)
        batch, heads, length, dim = keys.shape
        budget, count = self.budget(layer), min(WINDOW, queries.shape[2])
        if layer.is_decoding or length <= budget + WINDOW:
            return keys, values
        queries = queries[:, :, -count:].reshape(batch, heads, -1, dim).float()
        scores = (queries @ keys.detach().float().mT * layer.scale).unflatten(2, (-1, count))
        scores[..., -count:] += scores.new_full((count, count), -torch.inf).triu(1 + self.window)
        votes = scores.softmax(4).sum(3).mean(2)[..., :-WINDOW]
        best = torch.nn.functional.avg_pool1d(votes, POOL, stride=1, padding=POOL // 2).topk(budget).indices
        newest = torch.arange(length - WINDOW, length, device=best.device).expand(batch, heads, -1)
        kept = torch.cat([best.sort().values, newest], 2).unsqueeze(3)
        return keys.take_along_dim(kept, 2), values.take_along_dim(kept, 2)


class PyramidKVCache(SnapKVCache):
    """SnapKV with budgets that shrink from the first layer to the last, and average `keep`."""

    def budget(self, layer: BaselineLayer) -> int:
        mean = super().budget(layer)
        if layer.seen < 2 * mean or layer.count == 1:
            return mean
        high = min(2 * mean - mean // PYRAMID_BETA, layer.seen - WINDOW)
        return high - layer.index * (2 * (high - mean) // (layer.count - 1))


class StreamingCache(BaselineCache):
    """The sinks and the newest tokens: the fraction `keep` of all seen or, above 1, that many. Positions carry on."""

    def __init__(self, config: PreTrainedConfig, keep: float = 0.25, *, sinks: int = 4, **options: Any) -> None:
        if not 0 < keep < math.inf:
            raise ValueError(f"keep is a fraction of the tokens, or a number of them, not {keep!r}.")
        super().__init__(config, sinks=sinks, **options)
        self.keep = keep

    def cost_in_tokens(self, layer: BaselineLayer, shown: int, value_dim: int) -> int:
        """How many of so many tokens it keeps."""
        return min(shown, max(1, int(self.keep if self.keep > 1 else self.keep * layer.seen) - self.sinks))

    def compress(self, layer: BaselineLayer, keys: Tensor, values: Tensor, queries: Any) -> tuple[Tensor, Tensor]:
        newest = self.cost_in_tokens(layer, keys.shape[2], values.shape[3])
        return keys[:, :, -newest:], values[:, :, -newest:]
