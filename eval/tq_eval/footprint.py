"""A cache's size on the scale of a 16-bit model, whatever dtype the model really runs in."""

import functools
from typing import Any

import torch
from transformers import Cache, DynamicCache

from tq_hf import TurboQuantCache
from tq_hf.memory import held_bytes, tensors
from tq_hf.summary import cached_values

from .models import next_logits


def bytes_at_16_bits(cache: Cache, dtype: torch.dtype) -> int:
    """Every byte held, but with what is in the model's dtype counted at two bytes an element."""
    if isinstance(cache, TurboQuantCache):
        total = cache.nbytes
        # Its rotations and stretches are float32 in any model, so they must not get the discount.
        sides = [side for layer in cache.layers if (history := getattr(layer, "history", None)) for side in history[:2]]
        exact = [(side.sinks, side.tail) for side in sides]
        exact += [layer for layer in cache.layers if not hasattr(layer, "history")]
    else:
        total, exact = held_bytes(cache), [cache]
    wide = held_bytes([tensor for tensor in tensors(exact) if tensor.dtype == dtype])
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
