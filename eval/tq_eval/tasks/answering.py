"""Every method's greedy answer to one prompt."""

from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import Cache

from ..footprint import bits_per_value, has_compressed
from ..models import Model, next_logits
from ..prefill import prefilled


class Stopping(NamedTuple):
    most: int  # new tokens
    tokens: Collection[int]
    at_once: bool = True  # whether the first new token may be one of them
    is_finished: Callable[[str], bool] | None = None  # asked of the text so far


class Answer(NamedTuple):
    method: str
    text: str  # unstripped
    bits: float  # a value, that the cache held at the end
    read_compressed: bool


def answers(model: Model, methods: list[str], seed: int, prompt: list[int], stopping: Stopping) -> Iterator[Answer]:
    for method, cache, logits in prefilled(model.network, methods, seed, torch.tensor([prompt])):
        tokens = _continue_greedily(model, logits, cache, stopping)
        bits, compressed = bits_per_value(model.network, cache), has_compressed(cache, model.network)
        del cache  # before the next method fills its own
        yield Answer(method, model.decode(tokens), bits, compressed and len(tokens) > 1)


def _continue_greedily(model: Model, logits: Tensor, cache: Cache, stopping: Stopping) -> list[int]:
    """New tokens after a prefill that gave `logits`, whatever sampling the model's own settings ask for."""
    if not stopping.at_once:
        logits = logits.index_fill(1, torch.tensor(list(stopping.tokens), device=logits.device), -torch.inf)
    tokens = [int(logits.argmax())]
    while len(tokens) < stopping.most and tokens[-1] not in stopping.tokens:
        if stopping.is_finished is not None and stopping.is_finished(model.decode(tokens)):
            break
        tokens.append(int(next_logits(model.network, torch.tensor([tokens[-1:]]), cache).argmax()))
    return tokens
