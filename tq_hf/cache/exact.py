"""The layers that are not compressed, and the operations that transformers' own lack or would fail halfway in."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import (
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionCacheLayerMixin,
    StaticLayer,
)

from tq_kernels.backend import FEWEST_FUSED_TOKENS
from tq_kernels.torch_private import mark_static_address, tree_map_only

from ..attention.exact import ExactStep
from ..attention.stand_ins import stand_ins
from ..spec.layers import Kind, LayerSpec
from .refusals import wrong_size


class SkippedLayer(DynamicLayer):
    """Exact, and otherwise like a growing packed layer: it keeps every token, and shows those within its window."""

    def __init__(self, spec: LayerSpec) -> None:
        super().__init__()
        self.spec, self.is_sliding = spec, spec.sliding_size is not None

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        start = self.spec.first_visible(self.get_seq_length())
        return self.get_seq_length() + query_length - start, start

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        _, start = self.get_mask_sizes(key_states.shape[-2])
        keys, values = super().update(key_states, value_states)
        return keys[..., start:, :], values[..., start:, :]


def exact_layer(spec: LayerSpec, *, stock: Any) -> Any:
    """`stock` is what transformers' cache has in its place."""
    if spec.kind is not Kind.SKIPPED:
        return stock
    if spec.max_length is None:
        return SkippedLayer(spec)
    layer = StaticLayer(spec.max_length)
    layer.is_sliding = spec.sliding_size is not None
    return layer


def row_count(layer: Any) -> int | None:
    """None while the layer holds nothing."""
    states = [getattr(layer, "keys", None), *getattr(layer, "conv_states", {}).values()]
    return next((len(state) for state in states if isinstance(state, Tensor) and state.dim() > 1), None)


def update(layer: Any, index: int, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    prepare_for(layer, index, keys)
    attended = layer.update(keys, values, *args, **kwargs)
    if isinstance(layer, DynamicSlidingWindowLayer) and attended[0].shape[2] > layer.sliding_window:
        layer.keys, layer.values = layer.keys.clone(), layer.values.clone()  # a view would hold the whole prompt
    return attended


def as_stand_ins(
    layer: Any, spec: LayerSpec, new: tuple[Tensor, Tensor], attended: tuple[Tensor, Tensor]
) -> tuple[Tensor, Tensor]:
    """For a later chunk of a prompt. Any other step keeps its tensors."""
    if (
        type(layer) not in (DynamicLayer, SkippedLayer)
        or spec.needs_plain_tensors
        or not _is_a_later_chunk(new[0], attended[0])
    ):
        return attended
    return stand_ins(ExactStep(*attended, layer=spec.index), *new, attended[0].shape[2], attended[0].dtype)


def _is_a_later_chunk(new: Tensor, attended: Tensor) -> bool:
    is_plain = not torch.compiler.is_compiling() and not torch.is_grad_enabled() and new.dim() == 4
    return is_plain and FEWEST_FUSED_TOKENS < new.shape[2] < attended.shape[2]


def prepare_for(layer: Any, index: int, keys: Tensor) -> None:
    """transformers' layers count new tokens before they find that they cannot take them."""
    held = getattr(layer, "keys", None)
    if not isinstance(held, Tensor) or held.dim() != 4 or not layer.is_initialized:
        return
    if (len(held), held.dtype, held.device) == (len(keys), keys.dtype, keys.device):
        return
    is_static = isinstance(layer, StaticLayer)
    if is_static and not int(layer.get_seq_length()):
        layer.is_initialized = False
    elif len(held) != len(keys):
        raise ValueError(wrong_size(index, "batch size", held=len(held), given=len(keys)))
    else:  # as after loading a file that was written in another dtype
        move(layer, keys.device)
        layer.keys, layer.values, layer.dtype = layer.keys.to(keys.dtype), layer.values.to(keys.dtype), keys.dtype
        if is_static and not torch.compiler.is_compiling():
            mark_static_address(layer.keys)
            mark_static_address(layer.values)


def reset(layer: Any) -> None:
    """Static layers keep their buffers, for the graph's sake. The others let go, and so take any batch size again."""
    layer.reset()
    if isinstance(layer, DynamicLayer):  # 5.17 keeps their length
        layer.keys = layer.values = None
        layer.is_initialized = False
    if isinstance(layer, LinearAttentionCacheLayerMixin):
        for state in range(layer.number_of_states):
            layer.conv_states[state] = layer.recurrent_states[state] = None
            layer.is_conv_states_initialized[state] = layer.is_recurrent_states_initialized[state] = False


def select_rows(layer: Any, chosen: Tensor) -> None:
    """Every kind of layer has `reorder_cache`, and it takes any number of rows."""
    layer.reorder_cache(chosen)
    if isinstance(layer, StaticLayer) and layer.is_initialized and len(layer.keys) != layer.batch_size:
        layer.batch_size = len(layer.keys)
        mark_static_address(layer.keys)
        mark_static_address(layer.values)


def may_refuse_a_crop(layer: Any) -> bool:
    if isinstance(layer, DynamicSlidingWindowLayer) and layer.get_seq_length() >= layer.sliding_window:
        return True
    return isinstance(layer, LinearAttentionCacheLayerMixin) or has_rolled(layer)


def has_rolled(layer: Any) -> bool:
    """Whether a static sliding layer has dropped its oldest tokens."""
    return getattr(layer, "cumulative_length_int", 0) > getattr(layer, "max_cache_len", 0)


def crop_static(layer: Any, kept: int) -> None:
    """5.17 has no such crop, and 5.27's goes below zero and past a sliding window."""
    if has_rolled(layer):
        raise RuntimeError(
            "This cache cannot be cropped: with max_cache_len, a sliding layer drops the tokens behind its window. "
            "Leave out max_cache_len."
        )
    layer.cumulative_length.fill_(kept)
    if hasattr(layer, "cumulative_length_int"):
        layer.cumulative_length_int = kept


def move(layer: Any, device: torch.device) -> None:
    """transformers' layers keep their tensors, and their device, in plain attributes and dictionaries."""
    state = tree_map_only(Tensor, lambda tensor: tensor.to(device), vars(layer))
    vars(layer).update(tree_map_only(torch.device, lambda _: device, state))
