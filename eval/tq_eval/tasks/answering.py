"""Every method's greedy answer to one prompt."""

from collections.abc import Collection, Iterator

import torch

from ..footprint import bits_per_value
from ..models import Model, continue_greedily
from ..prefill import prefilled


def answers(
    model: Model,
    methods: list[str],
    seed: int,
    prompt: list[int],
    most: int,
    stops: Collection[int],
    stop_at_once: bool = True,
) -> Iterator[tuple[str, str, float]]:
    """Each method with its unstripped text, and the bits a value its cache held at the end."""
    for method, cache, logits in prefilled(model.network, methods, seed, torch.tensor([prompt])):
        tokens = continue_greedily(model.network, logits, cache, most, stops, stop_at_once)
        bits = bits_per_value(model.network, cache)
        del cache  # before the next method fills its own
        yield method, model.decode(tokens), bits
