"""Every method's greedy answer to one prompt."""

from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .models import Model
from .prefill import prefilled
from .reading import Reading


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
    for method, reading, logits in prefilled(model.network, methods, seed, torch.tensor([prompt])):
        tokens = continue_greedily(model, logits, reading, stopping)
        bits, compressed = reading.bits(), reading.has_compressed()
        del reading  # before the next method fills its own
        yield Answer(method, model.decode(tokens), bits, compressed and len(tokens) > 1)


def continue_greedily(model: Model, logits: Tensor, reading: Reading, stopping: Stopping) -> list[int]:
    """New tokens after a prefill that gave `logits`, whatever sampling the model's own settings ask for."""
    if not stopping.at_once:
        logits = logits.index_fill(1, torch.tensor(list(stopping.tokens), device=logits.device), -torch.inf)
    tokens = [int(logits.argmax())]
    while len(tokens) < stopping.most and tokens[-1] not in stopping.tokens:
        if stopping.is_finished is not None and stopping.is_finished(model.decode(tokens)):
            break
        tokens.append(int(reading.feed(torch.tensor([tokens[-1:]])).argmax()))
    return tokens
