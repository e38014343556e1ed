"""A cache's size on the scale of a 16-bit model, whatever dtype the model really runs in."""

import functools
from typing import Any

import torch
from transformers import Cache, DynamicCache

from tq_hf import TurboQuantCache
from tq_hf.internals import cached_values, held_bytes, tensors

from .models import next_logits


def bytes_at_16_bits(cache: Cache, dtype: torch.dtype) -> int:
    """Every byte held, but with what is in the model's dtype counted at two bytes an element."""
    if isinstance(cache, TurboQuantCache):
        # Its rotations and stretches are float32 in any model, so they must not get the discount.
        total, wide = cache.nbytes, sum(layer.exact_nbytes for layer in cache.describe().rows)
    else:
        total, wide = held_bytes(cache), held_bytes([tensor for tensor in tensors(cache) if tensor.dtype == dtype])
    return total - wide + wide * 2 // dtype.itemsize


@functools.lru_cache(maxsize=1)
def _values_a_token(network: Any) -> list[tuple[int, int | None]]:
    probe = DynamicCache(config=network.config)
    next_logits(network, torch.zeros((1, 1), dtype=torch.long), probe)
    return [(cached_values(layer), getattr(layer, "sliding_window", None)) for layer in probe.layers]


def bits_per_value(network: Any, cache: Cache, batch: int = 1) -> float:
    """Bits held for each value that the full cache would hold."""
    seen = int(cache.get_seq_length())
    values = sum(count * min(seen, window - 1 if window else seen) for count, window in _values_a_token(network))
    return 8 * bytes_at_16_bits(cache, network.dtype) / (batch * values)
