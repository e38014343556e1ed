"""One answer, from the model's tokens to its parts, whichever API asked for it."""

import asyncio
import collections
import dataclasses
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tokenizers.decoders import DecodeStream
from transformers.cli.serving.utils import ToolCall

from ..jobs import Job, Started
from ..sampling import Logprobs
from .parsing import Parser, Part, Text, split_at
from .spelling import Spelling, spelling_of

_CONTEXT_TOKENS = 8  # that a decoder needs to see before an answer


class ScoredToken(NamedTuple):
    spelling: Spelling
    logprob: float
    likeliest: list[tuple[Spelling, float]]
    offset: int  # in the characters that the model wrote


@dataclass
class Answer:
    """One choice of a reply, as it arrives. Its counts and its finish reason are final once `parts` has ended.

    continues_prompt: whether its text follows the prompt's, so that a leading space counts
    leader:           an answer to the same prompt. This one waits until it can share the pages that that one has read
    """

    engine: Any
    job: Job
    new_parser: Callable[[], Parser]
    tokenizer: Any  # the Rust one
    hidden_tokens: frozenset[int]
    stops: list[str]
    continues_prompt: bool = False
    has_one_call_at_most: bool = False
    leader: "Answer | None" = None
    cached_tokens: int = 0
    tokens: int = 0
    reasoning_tokens: int = 0
    calls: int = 0
    finish_reason: str = "stop"

    def __post_init__(self) -> None:
        self.parser, self._has_read_prompt = self.new_parser(), asyncio.Event()
        self._arrivals: asyncio.Queue[Any] = asyncio.Queue()
        context = self.job.prompt[-_CONTEXT_TOKENS:].tolist() if self.continues_prompt else []
        if self.tokenizer.decode(context, skip_special_tokens=False).endswith("\ufffd"):  # it would be repeated
            context = []
        self._decoder, self._held, self._written = DecodeStream(context, skip_special_tokens=False), "", 0
        self._logprobs: collections.deque[Logprobs] = collections.deque()  # each comes before its token
        self._scored: collections.deque[ScoredToken] = collections.deque()
        self._shown: float = 0  # characters that the parser has been given

    def repeated(self, count: int) -> list["Answer"]:
        """This answer, with others to the same prompt, so many in all. Each has a seed of its own."""
        jobs = [self.job._replace(sampling=self.job.sampling.of_choice(index)) for index in range(1, count)]
        return [self, *(dataclasses.replace(self, job=job, leader=self) for job in jobs)]

    def put_token(self, token: int | Started | Logprobs) -> None:
        """transformers' client calls it."""
        self._arrivals.put_nowait(token)

    def take_scored(self) -> list[ScoredToken] | None:
        """The tokens of the parts so far, each only once. None unless log-probabilities were asked for."""
        if self.job.sampling.top_logprobs is None:
            return None
        count = sum(token.offset < self._shown for token in self._scored)
        return [self._scored.popleft() for _ in range(count)]

    async def parts(self) -> AsyncIterator[Part]:
        if self.leader is not None:
            await self.leader._has_read_prompt.wait()
        request = asyncio.create_task(self.engine._send_request("answer", (self.job,), streamer=self))
        request.add_done_callback(self._arrivals.put_nowait)
        try:
            has_ended = False
            while not has_ended:
                parts, has_ended = self._after(await self._arrivals.get())
                for part in parts:
                    self.calls += isinstance(part, ToolCall)
                    yield part
                    if self.calls and self.has_one_call_at_most:
                        has_ended, self.finish_reason = True, "stop"
                        break
        finally:
            request.cancel()
        if self.calls and self.finish_reason == "stop":
            self.finish_reason = "tool_calls"

    def _after(self, arrival: Any) -> tuple[list[Part], bool]:
        """The new parts, and whether they are the last."""
        if isinstance(arrival, int):
            return self._after_token(arrival)
        if isinstance(arrival, Logprobs):
            self._logprobs.append(arrival)
            return [], False
        self._has_read_prompt.set()
        if isinstance(arrival, Started):
            self.cached_tokens = arrival.cached_tokens
            return [], False
        arrival.result()  # the request has ended, and this raises what failed it
        self._shown = float("inf")
        return list(self._last_parts(self._held, is_cut=self.finish_reason == "length")), True

    def _after_token(self, token: int) -> tuple[list[Part], bool]:
        self.tokens += 1
        is_end = token in self.job.end_tokens
        self.finish_reason = "stop" if is_end else "length"
        if self._logprobs and not is_end:
            self._score(token, self._logprobs.popleft())
        if is_end or token in self.hidden_tokens:
            return [], False
        new = self._decoder.step(self.tokenizer, token) or ""
        text, stop, self._held = split_at(self._held + new, self.stops)
        self._written, self._shown = self._written + len(new), self._shown + len(text)
        if stop is not None:
            self.finish_reason = "stop"
            return list(self._last_parts(text, is_cut=True)), True
        parts = list(self.parser.feed(text))
        self.reasoning_tokens += any(isinstance(part, Text) and part.is_reasoning for part in parts)
        return parts, False

    def _score(self, token: int, logprobs: Logprobs) -> None:
        likeliest = [(spelling_of(self.tokenizer, other), logprob) for other, logprob in logprobs.likeliest]
        self._scored.append(ScoredToken(spelling_of(self.tokenizer, token), logprobs.chosen, likeliest, self._written))

    def _last_parts(self, text: str, *, is_cut: bool) -> Iterator[Part]:
        yield from self.parser.feed(text)
        yield from self.parser.finish(is_cut=is_cut)


def as_logprobs(tokens: Sequence[ScoredToken]) -> list[dict[str, Any]]:
    """Log-probabilities as a chat and a response give them."""

    def entry(spelling: Spelling, logprob: float) -> dict[str, Any]:
        return {"token": spelling.text, "logprob": logprob, "bytes": list(spelling.utf8)}

    return [
        entry(token.spelling, token.logprob) | {"top_logprobs": [entry(*other) for other in token.likeliest]}
        for token in tokens
    ]
