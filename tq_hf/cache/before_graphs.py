"""What the host does for a fixed cache before a step, which may be a graph that runs none of our Python.

A graph must find its buffers in place. `generate` allocates a StaticCache of its own, and tells any other cache neither
the batch size nor the device. So the cache looks up the call stack for them, when it is asked for the sizes of a mask.
"""

import functools
import inspect
from typing import Any, NamedTuple

import torch
from transformers import DynamicCache, GenerationMixin
from transformers.cache_utils import StaticLayer

from tq_kernels.calls import Observed

from ..compat import CACHE_KEYWORD
from ..spec.layers import SHORT_STEP
from . import exact
from .fixed import FixedLayer
from .probing import extra_bits_of
from .stepping import can_wait

_PREFILL = inspect.unwrap(GenerationMixin._prefill).__code__


class Prefill(NamedTuple):
    model: Any
    rows: int

    def finds_ready(self, layer: FixedLayer) -> bool:
        store, wanted = layer.store, (self.rows, self.model.device, self.model.dtype)
        return store is not None and (store.row_count, store.device, store.dtype) == wanted

    def allocate(self, layers: list[Any]) -> None:
        """Only a forward shows each layer's heads, dtype and device."""
        cache = DynamicCache(config=self.model.config)
        tokens = torch.zeros((self.rows, 1), dtype=torch.long, device=self.model.device)
        self.model.base_model(input_ids=tokens, use_cache=True, **{CACHE_KEYWORD: cache})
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
    """At least one of the layers is a FixedLayer."""
    fixed = [layer for layer in layers if isinstance(layer, FixedLayer)]
    first = fixed[0]
    if (prefill := _prefill_to_be_compiled()) is not None and not prefill.finds_ready(first):
        prefill.allocate(layers)
    if prefill is not None and first.spec.extra_bits is None and first.spec.options.may_widen:
        for index, extra_bits in (extra_bits_of(prefill.model) or {}).items():
            if isinstance(layers[index], FixedLayer) and not layers[index].lengths()[1]:
                layers[index].widen(extra_bits)
    if not can_wait(first.store.rows.counts if first.store else None):
        return
    if first.is_out_of_room(tokens):
        lengthen_rings(layers, first.lengths()[0] + tokens)
    held, policy = first.expect(tokens), first.spec.policy
    if policy.packable(held):
        for layer in fixed:
            if not layer.is_fitted:
                layer.ask_for_fit()
    elif prefill is None and tokens <= SHORT_STEP and policy.packable(held + tokens):
        for layer in fixed:  # a graph is about to pack the first page, and cannot choose its widths
            layer.pack_unseen()
            layer.widen_if_needed(Observed(), coming=tokens)


def lengthen_rings(layers: list[Any], length: int) -> None:
    """Like a StaticCache whose layers all slide, a cache that has only rings can go past max_cache_len."""
    if all(isinstance(layer, FixedLayer) and layer.spec.history is not None for layer in layers):
        for layer in layers:
            if length > layer.max_cache_len:
                layer.lengthen(max(length, 2 * layer.max_cache_len))  # seldom, since a graph is compiled for each size


def is_compiled_by_user(model: Any) -> bool:
    """accelerate replaces a forward too, with one that moves its inputs."""
    forward = vars(model).get("forward")
    is_accelerates = "_hf_hook" in vars(model) and isinstance(forward, functools.partial)
    return (forward is not None and not is_accelerates) or model._compiled_call_impl is not None


def _prefill_to_be_compiled() -> Prefill | None:
    """The `generate` call that is about to prefill on this thread, if it may do so in a graph."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not _PREFILL:
        frame = frame.f_back
    if frame is None:
        return None
    model, generation_config, prompts = (frame.f_locals[name] for name in ("self", "generation_config", "input_ids"))
    if generation_config.prefill_chunk_size is None and not is_compiled_by_user(model):
        return None
    return Prefill(model, rows=len(prompts))
