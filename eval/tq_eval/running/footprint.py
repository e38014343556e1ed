"""A cache's size on the scale of a 16-bit model, whatever dtype the model really runs in."""

from typing import Any

import torch
from torch import Tensor
from transformers import Cache
from transformers.cache_utils import QuantizedLayer

from tq_hf import TurboQuantCache
from tq_hf.internals import held_bytes, tensors

from ..baselines.layer import BaselineLayer
from ..baselines.quanto import ExactEndsLayer
from .sizing import Shapes


def _follow_the_model(layer: Any) -> list[Any]:
    """What a layer holds in the model's dtype because it is the model's. A method's own float32 scales are not."""
    if isinstance(layer, ExactEndsLayer):
        return [layer.keys, layer.values, *_follow_the_model(layer.inner)]
    if isinstance(layer, QuantizedLayer):  # its scales do
        return [layer]
    return [vars(layer).get(name) for name in ("keys", "values", "conv_states", "recurrent_states")]


def bytes_at_16_bits(cache: Cache, dtype: torch.dtype) -> int:
    """Every byte held, but with exact tokens counted at two bytes an element. A cache may declare its `nbytes`."""
    if isinstance(cache, TurboQuantCache):
        total, wide = cache.nbytes, sum(layer.exact_nbytes for layer in cache.describe().rows)
    elif hasattr(cache, "nbytes"):
        return int(cache.nbytes)
    else:
        exact: list[Tensor] = list(tensors(list(map(_follow_the_model, cache.layers))))
        total, wide = held_bytes(cache), held_bytes([tensor for tensor in exact if tensor.dtype == dtype])
        for layer in cache.layers:
            if not isinstance(layer, BaselineLayer):
                continue
            total -= held_bytes([layer.decoded, layer.undecoded])  # they only save the harness time
            if "keys" in layer.packed:  # these only stand for codes
                total += round(layer.declared_row_bytes * len(layer.keys)) - held_bytes(layer.packed)
    return total - wide + wide * 2 // dtype.itemsize


def bits_per_value(network: Any, cache: Cache, *, seen: int, rows: int = 1) -> float:
    """Bits held for each value that the full cache would hold."""
    return 16 * bytes_at_16_bits(cache, network.dtype) / (rows * Shapes.of(network).full_bytes(seen))
