"""SnapKV (Li et al., arXiv:2404.14469), PyramidKV (Cai et al., arXiv:2406.02069) and StreamingLLM (Xiao et al.,
arXiv:2309.17453).

The first two evict after the prefill, or after each of its chunks, for each KV head by the mean score of its query
heads. Selecting for each query head, as the original code does, would copy the KV heads and save nothing on a
grouped-query model.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from tq_hf.internals import AttentionCall, stand_ins

from .base import BaselineCache, BaselineLayer

WINDOW = 32
POOL = 5
PYRAMID_BETA = 20
_STREAMING_SINKS = 4


class SnapKVCache(BaselineCache):
    """Keeps the fraction `keep` of the prompt that its last 32 queries attend to most. Unpadded SDPA only."""

    def __init__(self, config: PreTrainedConfig, keep: float = 0.25) -> None:
        _check(keep)
        super().__init__(config, lambda index, count: _EvictingLayer(functools.partial(_flat_budget, keep)))


class PyramidKVCache(BaselineCache):
    """SnapKV with budgets that shrink from the first layer to the last, and average `keep`."""

    def __init__(self, config: PreTrainedConfig, keep: float = 0.25) -> None:
        _check(keep)
        super().__init__(config, lambda *place: _EvictingLayer(functools.partial(_pyramid_budget, keep, *place)))


def streaming_cache(config: PreTrainedConfig, keep: float = 0.25) -> BaselineCache:
    """The first 4 tokens and the newest: the fraction `keep` of all seen or, above 1, that many. Positions carry on."""
    if not 0 < keep < math.inf:
        raise ValueError(f"keep is a fraction of the tokens, or a number of them, not {keep!r}.")
    return BaselineCache(config, lambda *_: _StreamingLayer(lambda seen: int(keep if keep > 1 else keep * seen)))


def _check(keep: float) -> None:
    if not 0 < keep <= 1:
        raise ValueError(f"keep is the fraction of the prompt kept, above 0 and at most 1, not {keep!r}.")


def _flat_budget(keep: float, length: int) -> int:
    """Positions kept besides the window."""
    return max(0, int(length * keep) - WINDOW)


def _pyramid_budget(keep: float, layer: int, layers: int, length: int) -> int:
    mean = _flat_budget(keep, length)
    if length < 2 * mean or layers == 1:
        return mean
    high = min(2 * mean - mean // PYRAMID_BETA, length - WINDOW)
    return high - layer * (2 * (high - mean) // (layers - 1))


class _EvictingLayer(BaselineLayer):
    """Reports the tokens it has seen, so positions and masks are those of the whole sequence."""

    def __init__(self, budget: Callable[[int], int]) -> None:
        super().__init__()
        self.budget = budget
        self.is_prefilling = True

    def reset(self) -> None:
        super().reset()
        self.is_prefilling = True

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.is_prefilling = self.is_prefilling and (key_states.shape[2] > 1 or not self.seen)
        step = _Step(self)
        self.append(key_states, value_states)
        return stand_ins(step, self.keys, self.values, self.seen, self.keys.dtype)

    def evict(self, call: AttentionCall) -> None:
        batch, heads, length, dim = self.keys.shape
        budget, count = self.budget(self.seen), min(WINDOW, call.query.shape[2])
        if not self.is_prefilling or length <= budget + WINDOW:
            return
        queries = call.query[:, :, -count:].detach().reshape(batch, heads, -1, dim).float()
        scores = (queries @ self.keys.detach().float().mT * call.scale).unflatten(2, (-1, count))
        scores[..., -count:] += scores.new_full((count, count), -torch.inf).triu(1)
        votes = scores.softmax(4).sum(3).mean(2)[..., :-WINDOW]
        best = torch.nn.functional.avg_pool1d(votes, POOL, stride=1, padding=POOL // 2).topk(budget).indices
        window = torch.arange(length - WINDOW, length, device=best.device).expand(batch, heads, -1)
        kept = torch.cat([best.sort().values, window], 2).unsqueeze(3)
        self.keys, self.values = self.keys.take_along_dim(kept, 2), self.values.take_along_dim(kept, 2)


class _StreamingLayer(_EvictingLayer):
    def evict(self, call: AttentionCall) -> None:
        newest = max(1, self.budget(self.seen) - _STREAMING_SINKS)
        if self.keys.shape[2] > _STREAMING_SINKS + newest:
            self._map(lambda tokens: torch.cat([tokens[:, :, :_STREAMING_SINKS], tokens[:, :, -newest:]], 2))


class _Step:
    filled: int | None = None
    is_decoded = False

    def __init__(self, layer: _EvictingLayer) -> None:
        self.layer = layer
        self.was_observed = False

    def dense(self, side: int) -> NoReturn:
        raise NotImplementedError(
            "Methods that evict need the queries: load the model with attn_implementation='sdpa'."
        )

    def attend(self, call: AttentionCall) -> Tensor:
        keys, values = self.layer.keys, self.layer.values
        # Without padding every older token is visible, so any of the mask's older columns serve.
        return call._replace(mask=None if call.mask is None else call.mask[..., -keys.shape[2] :]).over(keys, values)

    def observe(self, call: AttentionCall) -> None:
        if call.mask is not None:
            last = call.mask[..., -1, :]
            if not (last if last.dtype == torch.bool else last == 0).all():
                raise NotImplementedError(
                    "Methods that evict take no padding or sliding masks: pass one row at a time."
                )
        if not self.was_observed:
            self.was_observed = True
            self.layer.evict(call)
