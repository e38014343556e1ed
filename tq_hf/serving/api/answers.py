"""One answer, from the model's tokens to its parts, whichever API asked for it."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from typing import Any

from tokenizers.decoders import DecodeStream
from transformers.cli.serving.utils import ToolCall

from ..jobs import Job, Started
from .parsing import Parser, Part, Text, split_at


@dataclass
class Answer:
    """Its counts and its finish reason are final once `parts` has ended."""

    engine: Any
    job: Job
    parser: Parser
    tokenizer: Any  # the Rust one
    hidden_tokens: frozenset[int]
    stops: list[str]
    has_one_call_at_most: bool = False
    cached_tokens: int = 0
    tokens: int = 0
    reasoning_tokens: int = 0
    calls: int = 0
    finish_reason: str = "stop"

    def __post_init__(self) -> None:
        self._arrivals: asyncio.Queue[Any] = asyncio.Queue()
        self._decoder, self._held = DecodeStream(skip_special_tokens=False), ""

    def put_token(self, token: int | Started) -> None:
        """transformers' client calls it."""
        self._arrivals.put_nowait(token)

    async def parts(self) -> AsyncIterator[Part]:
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
        if isinstance(arrival, Started):
            self.cached_tokens = arrival.cached_tokens
            return [], False
        if isinstance(arrival, asyncio.Task):
            arrival.result()  # it raises what failed the request
            return list(self._last_parts(self._held, is_cut=self.finish_reason == "length")), True
        self.tokens += 1
        is_end = arrival in self.job.end_tokens
        self.finish_reason = "stop" if is_end else "length"
        if is_end or arrival in self.hidden_tokens:
            return [], False
        text, stop, self._held = split_at(self._held + (self._decoder.step(self.tokenizer, arrival) or ""), self.stops)
        if stop is not None:
            self.finish_reason = "stop"
            return list(self._last_parts(text, is_cut=True)), True
        parts = list(self.parser.feed(text))
        self.reasoning_tokens += any(isinstance(part, Text) and part.is_reasoning for part in parts)
        return parts, False

    def _last_parts(self, text: str, *, is_cut: bool) -> Iterator[Part]:
        yield from self.parser.feed(text)
        yield from self.parser.finish(is_cut=is_cut)
