"""One forward for the next token of several methods. Each has its own rows, which attend to its own cache.

A token's cost is mostly that of reading the weights and of the host's Python, and the methods then pay it once.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import Cache, DynamicCache, QuantizedCache
from transformers.cache_utils import DynamicLayer

from tq_hf.internals import AttentionCall, StandIn, Step, stand_ins

from .reading import Reading


class _NeedsOneCache(Exception):
    """The model does more with its keys and values than to pass them to SDPA with no mask."""


class _JoinedStep(Step):
    def __init__(self, attended: list[tuple[Tensor, Tensor]]) -> None:
        self.attended = attended  # each cache's keys and values

    def dense(self, side: int) -> Tensor:
        raise _NeedsOneCache

    def attend(self, call: AttentionCall) -> Tensor:
        if call.mask is not None or call.own_attention is not None:
            raise _NeedsOneCache
        outputs = []
        for query, (keys, values) in zip(call.query.chunk(len(self.attended)), self.attended, strict=True):
            if isinstance(keys, StandIn):
                outputs.append(scaled_dot_product_attention(query, keys, values, scale=call.scale, enable_gqa=True))
            else:
                outputs.append(call._replace(query=query).over(keys, values))
        return torch.cat(outputs)


class _JoinedCache(DynamicCache):
    """A cache that stays empty, and gives each of several others its rows of a step."""

    def __init__(self, config: Any, caches: list[Cache], seen: int) -> None:
        super().__init__(config=config)
        self.caches, self.seen = caches, seen

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.seen

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self.seen + query_length, 0

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        parts = zip(self.caches, keys.chunk(len(self.caches)), values.chunk(len(self.caches)), strict=True)
        attended = [cache.update(new_keys, new_values, layer_idx) for cache, new_keys, new_values in parts]
        return stand_ins(_JoinedStep(attended), keys, values, self.seen + 1, keys.dtype)


def has_plain_layers(config: Any) -> bool:
    """Whether every layer of the model keeps all its keys and values, and nothing else."""
    return all(type(layer) is DynamicLayer for layer in DynamicCache(config=config).layers)


@functools.lru_cache(maxsize=1)
def _takes_joined_caches(network: Any) -> bool:
    if not has_plain_layers(network.config):
        return False
    token = torch.zeros((1, 1), dtype=torch.long)
    readings = [Reading(network, DynamicCache(config=network.config)) for _ in range(2)]
    for reading in readings:
        reading.feed(token)
    try:
        _feed_joined(readings, [token, token])
    except _NeedsOneCache:
        return False
    return all(reading.cache.get_seq_length() == 2 for reading in readings)


def _can_join(reading: Reading) -> bool:
    """Padding and a fixed cache's spare room both need a mask."""
    is_growing = isinstance(reading.cache, DynamicCache | QuantizedCache) and not reading.cache.is_compileable
    return is_growing and not reading.padding and _takes_joined_caches(reading.network)


def _feed_joined(readings: list[Reading], tokens: list[Tensor]) -> tuple[Tensor, ...]:
    network, seen = readings[0].network, readings[0].seen
    joined = _JoinedCache(network.config, [reading.cache for reading in readings], seen)
    logits = Reading(network, joined, seen=seen).feed(torch.cat(tokens))
    for reading in readings:
        reading.seen += 1
    return logits.chunk(len(readings))


def feed_together(readings: dict[str, Reading], tokens: dict[str, Tensor]) -> dict[str, Tensor]:
    """Give each method in `tokens` its next token [rows, 1], and return its logits. All have seen equally many."""
    joining = [method for method in tokens if _can_join(readings[method])]
    logits = {}
    if len(joining) > 1:
        parts = _feed_joined([readings[method] for method in joining], [tokens[method] for method in joining])
        logits = dict(zip(joining, parts, strict=True))
    return {method: logits[method] if method in logits else readings[method].feed(tokens[method]) for method in tokens}
