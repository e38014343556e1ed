"""What a cache holds at any length, by arithmetic on the shapes of its layers."""

import copy
import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoModel, DynamicCache, PreTrainedConfig
from transformers.cache_utils import StaticLayer

from tq_kernels.plan import ENTRY_BYTES, Plan
from tq_kernels.store import Rows

from ..memory import held_bytes
from .compat import CACHE_KEYWORD
from .layer import PackedLayer


class LayerShape(NamedTuple):
    """Of one row."""

    heads: int = 0
    key_dim: int = 0
    value_dim: int = 0
    itemsize: int = 0
    state_bytes: int = 0  # of a recurrent layer

    @property
    def token_bytes(self) -> int:
        return self.heads * (self.key_dim + self.value_dim) * self.itemsize


def shape_of(layer: Any) -> LayerShape:
    """All zeros for one that holds nothing."""
    if isinstance(layer, PackedLayer):
        store = layer.store
        return LayerShape(store.heads, store.key_dim, store.value_dim, store.dtype.itemsize) if store else LayerShape()
    states = [state for name in ("conv_states", "recurrent_states") for state in getattr(layer, name, {}).values()]
    state_bytes = sum(state[:1].nbytes for state in states if state is not None)
    keys = getattr(layer, "keys", None)
    if not isinstance(keys, Tensor) or keys.dim() != 4:
        return LayerShape(state_bytes=state_bytes)
    return LayerShape(keys.shape[1], keys.shape[3], layer.values.shape[-1], keys.dtype.itemsize, state_bytes)


def shapes_of_model(config: PreTrainedConfig, dtype: torch.dtype | None = None) -> list[LayerShape]:
    """From one token on the meta device. Only the model knows what it caches: latents, heads that differ, states."""
    dtype = dtype or config.dtype or torch.float32
    config = copy.deepcopy(config.get_text_config(decoder=True))
    config._attn_implementation, config._experts_implementation = "eager", "batched_mm"  # these look at no values
    cache = DynamicCache(config=config)
    try:
        with torch.device("meta"), torch.no_grad():
            model = AutoModel.from_config(config, dtype=dtype).eval()
            model(input_ids=torch.zeros((1, 1), dtype=torch.long), use_cache=True, **{CACHE_KEYWORD: cache})
    except Exception as error:  # whatever this model's code does without values
        raise ValueError(
            f"Cannot estimate the cache of a {config.model_type} model, which does not run without weights "
            f"({type(error).__name__}: {error}). Fill a short cache, and scale its nbytes."
        ) from error
    return list(map(shape_of, cache.layers))


def _plan(layer: PackedLayer, shape: LayerShape) -> Plan:
    if layer.store is not None:
        return layer.store.plan
    return layer.settings.options.plan(layer.index, shape.heads, shape.key_dim, shape.value_dim)


@functools.cache
def _small_state_bytes(plan: Plan) -> int:
    table = torch.zeros((1, 0), dtype=torch.int32, device="cpu")
    return held_bytes(Rows.empty(plan, table, sink_slots=0, tail_slots=0, dtype=torch.float32))


def dense_row_bytes(layer: Any, shape: LayerShape, tokens: int) -> int:
    """In DynamicCache."""
    sizes = (getattr(layer, name, None) for name in ("sliding_size", "sliding_window"))
    static_size = layer.max_cache_len if isinstance(layer, StaticLayer) and layer.is_sliding else None
    return min([tokens, *filter(None, (*sizes, static_size))]) * shape.token_bytes + shape.state_bytes


def row_bytes(layer: Any, shape: LayerShape, tokens: int) -> int:
    if isinstance(layer, PackedLayer) and shape.heads:
        plan, sinks, (pages, tail_slots) = (
            _plan(layer, shape),
            layer.settings.options.recipe.sinks,
            layer.extent(tokens),
        )
        indices = torch.int32.itemsize * (pages + sinks)
        return (
            2 * plan.page_words * pages + (sinks + tail_slots) * shape.token_bytes + indices + _small_state_bytes(plan)
        )
    if isinstance(layer, StaticLayer):
        return int(layer.max_cache_len * shape.token_bytes + shape.state_bytes)
    return min(tokens, getattr(layer, "sliding_window", tokens)) * shape.token_bytes + shape.state_bytes


def cache_bytes(layers: list[Any], shapes: list[LayerShape], *, tokens: int, rows: int) -> int:
    pairs = list(zip(layers, shapes, strict=True))
    plans = {_plan(layer, shape) for layer, shape in pairs if isinstance(layer, PackedLayer) and shape.heads}
    constants = torch.float32.itemsize * sum({plan.codecs: plan.constant_count for plan in plans}.values())
    entries = ENTRY_BYTES * sum(len(plan.blocks) * plan.most_segments for plan in plans)
    return constants + entries + rows * sum(row_bytes(layer, shape, tokens) for layer, shape in pairs)
