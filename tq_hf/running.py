"""Running a user's model for the library's own ends."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from transformers import Cache


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """In eval mode, with no dropout or checkpointing. Each module gets its own mode back."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def prefill_progress(cache: Cache) -> str:
    """How far the first forward over a new cache has come."""
    reached = [number for number, layer in enumerate(cache.layers, 1) if getattr(layer, "is_initialized", False)]
    return f"layer {max(reached, default=1)} of {len(cache.layers)}"
