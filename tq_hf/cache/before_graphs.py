"""What the host does for a fixed cache before a step, which may be a graph that runs none of our Python.

A graph must find its buffers in place. `generate` allocates a StaticCache of its own, and tells any other cache neither
the batch size nor the device. So the cache finds those out when it is asked for the sizes of a mask.
"""

from typing import Any, NamedTuple

from transformers import DynamicCache, StaticLayer

from tq_kernels.calls import Observed

from ..host.private import is_compiled_by_user
from ..host.running import read_zeros, running_argument, running_model
from ..layers import exact
from ..layers.fixed import FixedLayer
from ..layers.stepping import can_wait
from .probing import take_widths, widths_of


class Prefill(NamedTuple):
    model: Any
    rows: int

    def finds_ready(self, layer: FixedLayer) -> bool:
        store, wanted = layer.store, (self.rows, self.model.device, self.model.dtype)
        return store is not None and (store.row_count, store.device, store.dtype) == wanted

    def allocate(self, layers: list[Any]) -> None:
        """Give the layers their buffers. Only a forward shows each layer's heads, dtype and device."""
        read_zeros(self.model, cache := DynamicCache(config=self.model.config), rows=self.rows)
        for index, (layer, sample) in enumerate(zip(layers, cache.layers, strict=True)):
            if getattr(sample, "keys", None) is None:
                continue
            keys, values = sample.keys[:, :, :0], sample.values[:, :, :0]
            if isinstance(layer, FixedLayer):
                layer.prepare_for(keys, values)
            elif isinstance(layer, StaticLayer):
                exact.prepare_for(layer, index, keys)
                if not layer.is_initialized:
                    layer.lazy_initialization(keys, values)


def before_step(layers: list[Any], tokens: int) -> None:
    """Allocate, check the room and review the layers, at least one of which is a FixedLayer."""
    fixed = [layer for layer in layers if isinstance(layer, FixedLayer)]
    first = fixed[0]
    if first.is_empty and (prefill := _prefill_to_be_compiled()) is not None:
        if first.spec.widths is None and first.spec.options.may_widen:
            take_widths(layers, widths_of(prefill.model))
        if not prefill.finds_ready(first):
            prefill.allocate(layers)
    if not can_wait(first.store.rows.counts if first.store else None):
        return
    if first.is_out_of_room(tokens):
        lengthen_rings(layers, first.lengths()[0] + tokens)
    held, policy = first.expect(tokens), first.spec.policy
    for layer in fixed:
        if not layer.is_fitted and policy.packable(held + tokens):
            layer.note_fit(held + tokens)
        if not layer.is_fitted and policy.packable(held):
            layer.ask_for_fit()
        if held >= layer.next_review:  # a graph cannot do it
            layer.pack_unseen()
            layer.review(Observed(), length=held, packed=policy.packable(held), new_tokens=0)


def lengthen_rings(layers: list[Any], length: int) -> None:
    """Let a cache that has only rings go past max_cache_len, as a StaticCache whose layers all slide does."""
    if all(isinstance(layer, FixedLayer) and layer.spec.history is not None for layer in layers):
        for layer in layers:
            if length > layer.max_cache_len:
                layer.lengthen(max(length, 2 * layer.max_cache_len))  # seldom, since a graph is compiled for each size


def _prefill_to_be_compiled() -> Prefill | None:
    """The `generate` call that is about to prefill on this thread, if it may do so in a graph."""
    generation, prompts = running_argument("generation_config"), running_argument("input_ids")
    if generation is None or prompts is None:
        return None
    model = running_model()
    if generation.prefill_chunk_size is None and not is_compiled_by_user(model):
        return None
    return Prefill(model, rows=len(prompts))
