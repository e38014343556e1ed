"""Every method's greedy answer to one prompt."""

from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .experiment import Experiment
from .models import CLOSE_THOUGHT, OPEN_THOUGHT, Model
from .prefill import Prefilled, prefilled
from .together import feed_together

_TAG_TOKENS = 8  # the most that a thought's tag, with the white space around it, is split into


class Stopping(NamedTuple):
    most: int  # new tokens
    tokens: Collection[int]
    at_once: bool = True  # whether the first new token may be one of them
    is_finished: Callable[[str], bool] | None = None  # asked of the text so far


class Answer(NamedTuple):
    method: str
    text: str  # unstripped, and without a thought
    is_cut_off: bool  # by the limit on tokens
    size: dict[str, Any]  # a sample's fields for what the cache held


class Continuation:
    """One method's new tokens. With `may_think`, the rules for stopping apply only to what follows a thought."""

    def __init__(self, model: Model, stopping: Stopping, *, may_think: bool = False, is_thinking: bool = False) -> None:
        self.model, self.stopping, self.may_think = model, stopping, may_think
        self.thought: list[int] = []
        self.tokens: list[int] = []
        self.is_thinking, self.has_ended, self.is_cut_off = may_think and is_thinking, False, False

    def choose(self, logits: Tensor) -> int:
        """The next token, whatever sampling the model's own settings ask for."""
        if not (self.tokens or self.thought or self.stopping.at_once):
            logits = logits.index_fill(1, torch.tensor(list(self.stopping.tokens), device=logits.device), -torch.inf)
        token = int(logits.argmax())
        if self.is_thinking:
            self._think(token)
        elif self.may_think and not self.tokens and self.model.spelled([token]).isspace():
            self._think(token)  # white space around a thought is no end of a line
        else:
            self._answer(token)
        return token

    def _think(self, token: int) -> None:
        self.thought.append(token)
        if CLOSE_THOUGHT in self.model.spelled(self.thought[-_TAG_TOKENS:]):
            self.is_thinking = False
        self.is_cut_off = len(self.thought) >= self.model.thinking_tokens
        self.has_ended = self.is_cut_off or token in self.model.end_tokens

    def _answer(self, token: int) -> None:
        self.tokens.append(token)
        stopping, may_open = self.stopping, self.may_think and len(self.tokens) <= _TAG_TOKENS
        if may_open and self.model.spelled(self.tokens).startswith(OPEN_THOUGHT):
            self.thought, self.tokens, self.is_thinking = self.thought + self.tokens, [], True
            return
        self.has_ended = token in stopping.tokens
        if not self.has_ended and stopping.is_finished is not None:
            self.has_ended = stopping.is_finished(self.model.decode(self.tokens))
        if not self.has_ended and len(self.tokens) >= stopping.most:
            self.has_ended = self.is_cut_off = True


def answers(experiment: Experiment, methods: list[str], prompt: list[int], stopping: Stopping) -> Iterator[Answer]:
    model, ratio = experiment.model, experiment.ratio
    is_thinking = model.spelled(prompt[-_TAG_TOKENS:]).rstrip().endswith(OPEN_THOUGHT)
    for filled in prefilled(model.network, methods, experiment.seed, torch.tensor([prompt]), ratio=ratio):
        sizes = {method: reading.size() if ratio else {} for method, reading in filled.readings.items()}
        continuations = {
            method: Continuation(model, stopping, may_think=bool(model.thinks), is_thinking=is_thinking)
            for method in filled.readings
        }
        continue_greedily(filled, continuations)
        for method, continuation in continuations.items():
            size = {"bits": filled.readings[method].bits(), **sizes[method]}
            yield Answer(method, model.decode(continuation.tokens), continuation.is_cut_off, size)


def continue_greedily(filled: Prefilled, continuations: dict[str, Continuation]) -> None:
    """Decode the methods until each has ended. A method leaves the forward once it has."""
    logits = filled.logits
    while logits:
        chosen = {method: continuations[method].choose(scores) for method, scores in logits.items()}
        going_on = [method for method in chosen if not continuations[method].has_ended]
        logits = feed_together(filled.readings, {method: torch.tensor([[chosen[method]]]) for method in going_on})
