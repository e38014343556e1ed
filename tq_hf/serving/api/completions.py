"""The replies of /v1/chat/completions and /v1/completions."""

import json
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any

from transformers.cli.serving.utils import ToolCall

from .answers import Answer
from .errors import described
from .parsing import Part


class TextReply:
    prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, answer: Answer, *, model: str, includes_usage: bool) -> None:
        self.answer, self.includes_usage = answer, includes_usage
        self.head = {"id": f"{self.prefix}-{secrets.token_hex(16)}", "created": int(time.time()), "model": model}

    def whole_choice(self, parts: list[Any]) -> dict[str, Any]:
        return {"text": "".join(part.text for part in parts)}

    def first_choices(self) -> list[dict[str, Any]]:
        return []

    def chunk_choice(self, part: Any) -> dict[str, Any]:
        """None stands for the end."""
        return {"text": "" if part is None else part.text}

    async def whole(self) -> dict[str, Any]:
        choice = self.whole_choice([part async for part in self.answer.parts()])
        choices = [_choice(choice, self.answer.finish_reason)]
        return self.head | {"object": self.whole_object, "choices": choices, "usage": self._usage()}

    async def events(self) -> AsyncIterator[str]:
        try:
            for choice in self.first_choices():
                yield self._chunk([_choice(choice)])
            async for part in self.answer.parts():
                yield self._chunk([_choice(self.chunk_choice(part))])
            yield self._chunk([_choice(self.chunk_choice(None), self.answer.finish_reason)])
            if self.includes_usage:
                yield self._chunk([], self._usage())
        except Exception as error:  # the status has been sent
            yield f"data: {json.dumps({'error': described(error)[1]})}\n\n"
        yield "data: [DONE]\n\n"

    def _chunk(self, choices: list[dict[str, Any]], usage: dict[str, Any] | None = None) -> str:
        chunk = self.head | {"object": self.chunk_object, "choices": choices}
        return f"data: {json.dumps(chunk | ({'usage': usage} if self.includes_usage else {}))}\n\n"

    def _usage(self) -> dict[str, Any]:
        answer, prompt_tokens = self.answer, len(self.answer.job.prompt)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": answer.tokens,
            "total_tokens": prompt_tokens + answer.tokens,
            "prompt_tokens_details": {"cached_tokens": answer.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
        }


class ChatReply(TextReply):
    prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def whole_choice(self, parts: list[Part]) -> dict[str, Any]:
        calls = [_call(part) for part in parts if isinstance(part, ToolCall)]
        texts = [part for part in parts if not isinstance(part, ToolCall)]
        content = "".join(part.text for part in texts if not part.is_reasoning)
        message: dict[str, Any] = {"role": "assistant", "content": content or (None if calls else ""), "refusal": None}
        if reasoning := "".join(part.text for part in texts if part.is_reasoning):
            message["reasoning_content"] = reasoning
        return {"message": message | ({"tool_calls": calls} if calls else {})}

    def first_choices(self) -> list[dict[str, Any]]:
        return [{"delta": {"role": "assistant", "content": ""}}]

    def chunk_choice(self, part: Part | None) -> dict[str, Any]:
        if part is None:
            return {"delta": {}}
        if isinstance(part, ToolCall):
            return {"delta": {"tool_calls": [{"index": self.answer.calls - 1} | _call(part)]}}
        return {"delta": {"reasoning_content" if part.is_reasoning else "content": part.text}}


def _choice(own: dict[str, Any], finish_reason: str | None = None) -> dict[str, Any]:
    return {"index": 0, **own, "logprobs": None, "finish_reason": finish_reason}


def _call(call: ToolCall) -> dict[str, Any]:
    return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": vars(call)}
