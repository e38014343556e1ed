"""Each request's own choice of tokens, batched or in turn.

Scores get Gumbel noise, so that the highest of them is a sample. Whoever runs the model then only takes the highest.
"""

import collections
import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from tq_kernels.tensors import sent_to

_LEAST_LOGPROB = -9999.0  # as OpenAI gives it
_COLDEST = 1e-5  # below this, dividing by the temperature could overflow, and the choice is greedy anyway


class Spread(NamedTuple):
    """Requests with the same one are filtered together."""

    temperature: float = 0.0
    top_k: int = 0  # for no limit
    top_p: float = 1.0
    min_p: float = 0.0

    def filtered(self, scores: Tensor) -> Tensor:
        scores = scores / min(self.temperature, 1 / _COLDEST)
        if self.top_k > 0:
            scores = TopKLogitsWarper(self.top_k)(None, scores)
        if self.top_p < 1:
            scores = TopPLogitsWarper(self.top_p)(None, scores)
        return MinPLogitsWarper(self.min_p)(None, scores) if self.min_p else scores


class Sampling(NamedTuple):
    spread: Spread = Spread()
    seed: int | None = None
    repetition_penalty: float = 1.0  # for tokens of the prompt too, as in transformers and vLLM
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    min_tokens: int = 0
    top_logprobs: int | None = None  # how many of the likeliest tokens to report beside the chosen one, if any at all

    def of_choice(self, index: int) -> "Sampling":
        """The settings for a further answer to the same prompt. Its seed is no other request's next one."""
        return self if self.seed is None else self._replace(seed=random.Random(f"{self.seed} {index}").getrandbits(64))


class Logprobs(NamedTuple):
    """The model's own, before any penalty, grammar, temperature or noise."""

    chosen: float
    likeliest: list[tuple[int, float]]  # by token


class Sampler:
    """One request's. `matcher` is llguidance's, and `lax_matcher` makes one to take over if it fails."""

    def __init__(
        self,
        sampling: Sampling,
        prompt: Sequence[int],
        end_tokens: Sequence[int],
        matcher: Any = None,
        lax_matcher: Callable[[], Any] | None = None,
    ) -> None:
        self.sampling, self.end_tokens = sampling, list(end_tokens)
        self.matcher, self._lax_matcher = matcher, lax_matcher
        self.logprobs: list[Logprobs] = []  # of each token so far, if they are wanted
        self._answer: list[int] = []
        self._seen = set(prompt) if sampling.repetition_penalty != 1 else set()
        self._counts: collections.Counter[int] = collections.Counter()
        self._generator: torch.Generator | None = None
        self.has_begun = False

    def __deepcopy__(self, memo: dict[int, Any]) -> "Sampler":
        return self  # the engine copies a request that it has preempted

    @property
    def failure(self) -> str | None:
        return self.matcher.get_error() if self.matcher is not None and self.matcher.is_error() else None

    def begin_token(self, latest: int) -> None:
        """Prepare for the next choice, given the sequence's last token."""
        if self.has_begun:
            self._counts[latest] += 1
            self._seen.add(latest)
            if self.matcher is not None:
                self._answer.append(latest)
                self.matcher.consume_token(latest)
        self.has_begun = True

    def adjust(self, scores: Tensor) -> None:
        """Apply this request's settings to its scores [vocabulary], in place."""
        settings, device = self.sampling, scores.device
        if settings.repetition_penalty != 1:
            seen = sent_to(device, list(self._seen), torch.long)
            scores[seen] *= torch.where(scores[seen] < 0, settings.repetition_penalty, 1 / settings.repetition_penalty)
        added = dict(settings.logit_bias)
        if settings.frequency_penalty or settings.presence_penalty:
            for token, count in self._counts.items():
                added[token] = added.get(token, 0.0) - settings.frequency_penalty * count - settings.presence_penalty
        if settings.min_tokens and self._counts.total() < settings.min_tokens:
            added |= dict.fromkeys(self.end_tokens, -torch.inf)
        if added:
            scores[sent_to(device, list(added), torch.long)] += sent_to(device, list(added.values()), scores.dtype)
        if self.matcher is not None:
            allowed = torch.frombuffer(bytearray(self._allowed_tokens()), dtype=torch.uint8)[: len(scores)]
            scores[: len(allowed)].masked_fill_(allowed.to(device) == 0, -torch.inf)
            scores[len(allowed) :] = -torch.inf

    def _allowed_tokens(self) -> bytes:
        allowed = self.matcher.compute_logit_bias()
        if self.matcher.is_error() and self._lax_matcher is not None:
            self.matcher, self._lax_matcher = self._lax_matcher(), None
            self.matcher.consume_tokens(self._answer)
            return self.matcher.compute_logit_bias()
        return allowed

    def note_choice(self, logprobs: Tensor, token: Tensor) -> None:
        """logprobs: [vocabulary]. JSON has no infinity."""
        logprobs = logprobs.clamp_min(_LEAST_LOGPROB)
        values, tokens = logprobs.topk(min(self.sampling.top_logprobs or 0, len(logprobs)))
        self.logprobs.append(Logprobs(float(logprobs[token]), list(zip(tokens.tolist(), values.tolist(), strict=True))))

    def redraw(self, noise: Tensor) -> None:
        """Draw new noise, from the request's own generator if it has a seed."""
        if self.sampling.seed is not None:
            self._generator = self._generator or torch.Generator(noise.device).manual_seed(self.sampling.seed)
            noise.uniform_(generator=self._generator)


def prepare_scores(samplers: Sequence[Sampler], scores: Tensor) -> Tensor:
    """Adjust scores [rows, vocabulary] in place, so that each row's highest is its sampler's choice."""
    rows_by_spread: dict[Spread, list[int]] = {}
    logprobs = {}  # by row
    for row, sampler in enumerate(samplers):
        if sampler.sampling.top_logprobs is not None:
            logprobs[row] = scores[row].log_softmax(0)
        sampler.adjust(scores[row])
        spread = sampler.sampling.spread
        if spread.temperature >= _COLDEST and spread.top_k != 1:
            rows_by_spread.setdefault(spread, []).append(row)
    for spread, rows in rows_by_spread.items():
        row_numbers = sent_to(scores.device, rows, torch.long)
        filtered = spread.filtered(scores[row_numbers])
        noise = torch.rand_like(filtered)
        for row, own_noise in zip(rows, noise, strict=True):
            samplers[row].redraw(own_noise)
        scores[row_numbers] = filtered - noise.clamp_min_(1e-20).log_().neg_().log_()
    for row, row_logprobs in logprobs.items():
        samplers[row].note_choice(row_logprobs, scores[row].argmax())
    return scores
