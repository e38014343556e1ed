"""The replies of /v1/chat/completions and /v1/completions."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any

from transformers.cli.serving.utils import ToolCall

from .answers import Answer, ScoredToken, as_logprobs
from .errors import described
from .parsing import Part

Choice = dict[str, Any]


class TextReply:
    """Each answer is one of its choices."""

    prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, *answers: Answer, model: str, includes_usage: bool) -> None:
        self.answers, self.includes_usage = answers, includes_usage
        self.head = {"id": f"{self.prefix}-{secrets.token_hex(16)}", "created": int(time.time()), "model": model}

    def whole_choice(self, parts: list[Any]) -> Choice:
        return {"text": "".join(part.text for part in parts)}

    def first_choices(self) -> list[Choice]:
        return []

    def chunk_choice(self, answer: Answer, part: Any) -> Choice:
        """A streamed chunk's choice for this part of an answer. None stands for the end."""
        return {"text": "" if part is None else part.text}

    def logprobs(self, tokens: list[ScoredToken]) -> dict[str, Any]:
        return {
            "tokens": [token.spelling.text for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [
                {spelling.text: logprob for spelling, logprob in [*token.likeliest, (token.spelling, token.logprob)]}
                for token in tokens
            ],
            "text_offset": [token.offset for token in tokens],
        }

    async def whole(self) -> dict[str, Any]:
        streams = [self._whole_choice(index) for index in range(len(self.answers))]
        choices = sorted([choice async for choice in _merged(streams)], key=lambda choice: choice["index"])
        return self.head | {"object": self.whole_object, "choices": choices, "usage": self._usage()}

    async def events(self) -> AsyncIterator[str]:
        try:
            async for choice in _merged([self._chunk_choices(index) for index in range(len(self.answers))]):
                yield self._chunk([choice])
            if self.includes_usage:
                yield self._chunk([], self._usage())
        except Exception as error:  # the status has been sent
            yield f"data: {json.dumps({'error': described(error)[1]})}\n\n"
        yield "data: [DONE]\n\n"

    async def _whole_choice(self, index: int) -> AsyncIterator[Choice]:
        answer = self.answers[index]
        yield self._choice(index, self.whole_choice([part async for part in answer.parts()]), answer.finish_reason)

    async def _chunk_choices(self, index: int) -> AsyncIterator[Choice]:
        answer = self.answers[index]
        for choice in self.first_choices():
            yield self._choice(index, choice)
        async for part in answer.parts():
            yield self._choice(index, self.chunk_choice(answer, part))
        yield self._choice(index, self.chunk_choice(answer, None), answer.finish_reason)

    def _choice(self, index: int, fields: Choice, finish_reason: str | None = None) -> Choice:
        tokens = self.answers[index].take_scored()
        logprobs = None if tokens is None else self.logprobs(tokens)
        return {"index": index, **fields, "logprobs": logprobs, "finish_reason": finish_reason}

    def _chunk(self, choices: list[Choice], usage: dict[str, Any] | None = None) -> str:
        chunk = self.head | {"object": self.chunk_object, "choices": choices}
        return f"data: {json.dumps(chunk | ({'usage': usage} if self.includes_usage else {}))}\n\n"

    def _usage(self) -> dict[str, Any]:
        """A prompt counts once, however many answers it has."""
        leaders = [answer for answer in self.answers if answer.leader is None]
        prompt_tokens = sum(len(answer.job.prompt) for answer in leaders)
        completion_tokens = sum(answer.tokens for answer in self.answers)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(answer.cached_tokens for answer in leaders)},
            "completion_tokens_details": {"reasoning_tokens": sum(answer.reasoning_tokens for answer in self.answers)},
        }


class ChatReply(TextReply):
    prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def whole_choice(self, parts: list[Part]) -> Choice:
        calls = [_call(part) for part in parts if isinstance(part, ToolCall)]
        texts = [part for part in parts if not isinstance(part, ToolCall)]
        content = "".join(part.text for part in texts if not part.is_reasoning)
        message: dict[str, Any] = {"role": "assistant", "content": content or (None if calls else ""), "refusal": None}
        if reasoning := "".join(part.text for part in texts if part.is_reasoning):
            message["reasoning_content"] = reasoning
        return {"message": message | ({"tool_calls": calls} if calls else {})}

    def first_choices(self) -> list[Choice]:
        return [{"delta": {"role": "assistant", "content": ""}}]

    def chunk_choice(self, answer: Answer, part: Part | None) -> Choice:
        if part is None:
            return {"delta": {}}
        if isinstance(part, ToolCall):
            return {"delta": {"tool_calls": [{"index": answer.calls - 1} | _call(part)]}}
        return {"delta": {"reasoning_content" if part.is_reasoning else "content": part.text}}

    def logprobs(self, tokens: list[ScoredToken]) -> dict[str, Any]:
        return {"content": as_logprobs(tokens), "refusal": None}


def _call(call: ToolCall) -> dict[str, Any]:
    return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": vars(call)}


def _merged(streams: list[AsyncIterator[Choice]]) -> AsyncIterator[Choice]:
    return streams[0] if len(streams) == 1 else _interleaved(streams)


async def _interleaved(streams: list[AsyncIterator[Choice]]) -> AsyncIterator[Choice]:
    """All of them run at once. If one fails or the client leaves, the others stop."""
    arrivals: asyncio.Queue[Choice | asyncio.Task[None]] = asyncio.Queue()

    async def pass_on(stream: AsyncIterator[Choice]) -> None:
        async for choice in stream:
            arrivals.put_nowait(choice)

    running = {asyncio.create_task(pass_on(stream)) for stream in streams}
    for task in running:
        task.add_done_callback(arrivals.put_nowait)
    try:
        while running:
            if isinstance(arrival := await arrivals.get(), asyncio.Task):
                running.remove(arrival)
                arrival.result()
            else:
                yield arrival
    finally:
        for task in running:
            task.cancel()
