"""Filling several methods' caches from one prompt.

Our caches and the baselines attend exactly while they prefill, so all would compute the same keys, values and queries.
Computing them once makes a comparison several times faster, and changes no result.
"""

from collections.abc import Iterator
from typing import Any

from torch import Tensor
from transformers import Cache, DynamicCache
from transformers.cache_utils import DynamicLayer

from tq_hf.internals import AttentionCall, StandIn, Step, stand_ins

from .methods import make_cache, prefills_exactly
from .reading import Reading

MOST_SHARED_TOKENS = 32768  # past this, holding every method's cache at once could fill a GPU


class _SharedStep:
    filled: int | None = None
    is_decoded = False
    eager_query: Tensor | None = None

    def __init__(self, keys: Tensor, values: Tensor, steps: list[Step]) -> None:
        self.tokens = (keys, values)
        self.steps = steps

    def dense(self, side: int) -> Tensor:
        for step in self.steps:
            step.eager_query = self.eager_query
            step.dense(side)  # lets a method that needs SDPA refuse
        return self.tokens[side]

    def attend(self, call: AttentionCall) -> Tensor:
        return call.over(*self.tokens)

    def observe(self, call: AttentionCall) -> None:
        for step in self.steps:
            step.observe(call)


class _Tee(DynamicCache):
    """Stays empty, and passes one prefill on to other caches."""

    def __init__(self, config: Any, caches: list[Cache]) -> None:
        super().__init__(config=config)
        self.caches = caches

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        returned = [cache.update(keys, values, layer_idx)[0] for cache in self.caches]
        steps = [lazy.step for lazy in returned if isinstance(lazy, StandIn)]
        return stand_ins(
            _SharedStep(keys.contiguous(), values.contiguous(), steps), keys, values, keys.shape[2], keys.dtype
        )


def prefilled(
    network: Any, methods: list[str], seed: int, tokens: Tensor, padding: int = 0
) -> Iterator[tuple[str, Reading, Tensor]]:
    """Each method with its filled cache and the next token's logits."""
    config, (rows, seen) = network.config, tokens.shape
    plain = all(type(layer) is DynamicLayer for layer in DynamicCache(config=config).layers)
    sharing = [own for own in methods if plain and prefills_exactly(own) and tokens.numel() <= MOST_SHARED_TOKENS]
    if sharing:
        caches = [make_cache(method, config, seed) for method in sharing]
        logits = Reading(network, _Tee(config, caches), padding).feed(tokens)
        for method in sharing:
            yield method, Reading(network, caches.pop(0), padding, seen=seen, rows=rows), logits
    for method in methods:
        if method not in sharing:
            reading = Reading(network, make_cache(method, config, seed), padding)
            yield method, reading, reading.feed(tokens)
