"""Filling several methods' caches from one prompt.

Our caches and the baselines attend exactly while they prefill, so all would compute the same keys, values and queries.
Computing them once makes a comparison several times faster, and changes no result.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import Cache, DynamicCache

from tq_hf.internals import AttentionCall, StandIn, Step, free_bytes, stand_ins

from .grouping import Group, activations, grouped_by_memory
from .methods import decodes_history, largest_share, make_cache, prefills_exactly
from .reading import Reading
from .sizing import Shapes, sized
from .together import has_plain_layers


class Prefilled(NamedTuple):
    """Some methods after one prompt, with the logits of its next token."""

    readings: dict[str, Reading]
    logits: dict[str, Tensor]


class _SharedStep(Step):
    def __init__(self, keys: Tensor, values: Tensor, steps: list[Step]) -> None:
        self.tokens = (keys, values)
        self.steps = steps

    def dense(self, side: int) -> Tensor:
        for step in self.steps:
            step.eager_query = self.eager_query
            step.dense(side)  # lets a method that needs SDPA refuse
        return self.tokens[side]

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
    network: Any, methods: list[str], seed: int, tokens: Tensor, *, padding: int = 0, ratio: float | None = None
) -> Iterator[Prefilled]:
    """Prefill as many methods at a time as memory holds. A group's caches are let go when the next is asked for."""
    names = {method: sized(method, network, tokens.shape[1], ratio) for method in methods}
    for group in _groups(network, names, tokens):
        filled = prefilled_at_once(network, {method: names[method] for method in group.methods}, seed, tokens, padding)
        for method in filter(decodes_history, group.methods):
            filled.readings[method].cache.keeps_decoded = group.keeps_decoded
        yield filled
        filled.readings.clear()


def prefilled_at_once(network: Any, names: dict[str, str], seed: int, tokens: Tensor, padding: int = 0) -> Prefilled:
    """names: each method's name with its size."""
    config, (rows, seen) = network.config, tokens.shape
    readings = {
        method: Reading(network, make_cache(name, config, seed), padding, name=name) for method, name in names.items()
    }
    sharing = [method for method in names if prefills_exactly(method)] if has_plain_layers(config) else []
    logits = {}
    if sharing:
        tee = _Tee(config, [readings[method].cache for method in sharing])
        logits = dict.fromkeys(sharing, Reading(network, tee, padding).feed(tokens))
    for method, reading in readings.items():
        if method in sharing:
            reading.rows, reading.seen = rows, seen
        else:
            logits[method] = reading.feed(tokens)
    return Prefilled(readings, logits)


def _groups(network: Any, names: dict[str, str], tokens: Tensor) -> list[Group]:
    devices = {parameter.device for parameter in network.parameters() if not parameter.is_meta} or {torch.device("cpu")}
    itemsize = network.dtype.itemsize
    return grouped_by_memory(
        {method: largest_share(name) for method, name in names.items()},
        free_bytes=len(devices) * min(map(free_bytes, devices)),
        full_bytes=max(1, len(tokens) * Shapes.of(network).full_bytes(tokens.shape[1]) * itemsize // 2),
        working_bytes=len(devices) * tokens.numel() * activations(network.config) * itemsize,
    )
