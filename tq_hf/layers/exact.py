"""A token's way through a layer that is not compressed."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicLayer, StaticLayer

from tq_kernels.backend import FEWEST_FUSED_TOKENS
from tq_kernels.torch_private import mark_static_address

from ..attention.exact import ExactStep
from ..attention.stand_ins import stand_ins
from ..host.layers import ExactLayer, SkippedLayer, SlidingLayer
from ..spec.layers import Kind, LayerSpec
from .refusals import wrong_size


def exact_layer(spec: LayerSpec, *, stock: Any) -> Any:
    """The layer for a spec that is not packed. `stock` is what transformers' cache has in its place."""
    if spec.kind is not Kind.SKIPPED:
        return stock
    if spec.max_length is None:
        return SkippedLayer(spec.sliding_size)
    layer = StaticLayer(spec.max_length)
    layer.is_sliding = spec.sliding_size is not None
    return layer


def update(layer: Any, index: int, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    prepare_for(layer, index, keys)
    attended = layer.update(keys, values, *args, **kwargs)
    if isinstance(layer, SlidingLayer) and attended[0].shape[2] > layer.sliding_window:
        layer.keys, layer.values = layer.keys.clone(), layer.values.clone()  # a view would hold the whole prompt
    return attended


def as_stand_ins(
    layer: Any, spec: LayerSpec, new: tuple[Tensor, Tensor], attended: tuple[Tensor, Tensor]
) -> tuple[Tensor, Tensor]:
    """Stand-ins if this is a later chunk of a prompt. Any other step keeps its tensors."""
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
    """Adapt the layer to these keys, or refuse them. It would count them before it found that they do not fit."""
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
        ExactLayer(layer).move(keys.device)
        layer.keys, layer.values, layer.dtype = layer.keys.to(keys.dtype), layer.values.to(keys.dtype), keys.dtype
        if is_static and not torch.compiler.is_compiling():
            mark_static_address(layer.keys)
            mark_static_address(layer.values)
