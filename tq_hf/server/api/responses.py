"""The reply of /v1/responses."""

import json
import secrets
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any

from transformers.cli.serving.utils import ToolCall

from .answers import Answer, as_logprobs
from .errors import described
from .parsing import Part, Text

Event = tuple[str, dict[str, Any]]  # its type after "response.", and its fields
_ECHOED = ("instructions", "max_output_tokens", "metadata", "temperature", "top_p", "text", "reasoning")


class ResponseReply:
    """A whole reply is what its events build."""

    def __init__(self, answer: Answer, body: dict[str, Any], *, model: str) -> None:
        self.answer, self.output = answer, list[dict[str, Any]]()
        self._texts: list[str] = []  # of the open item
        self.response = {name: body.get(name) for name in _ECHOED} | {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self.output,
            "tools": [tool for tool in body.get("tools") or () if tool["type"] == "function"],
            "tool_choice": body.get("tool_choice") or "auto",
            "parallel_tool_calls": not answer.has_one_call_at_most,
            "store": False,
            "usage": None,
        }

    async def whole(self) -> dict[str, Any]:
        async for _ in self._events():
            pass
        return self.response

    async def events(self) -> AsyncIterator[str]:
        number = 0
        try:
            async for event in self._events():
                yield _as_text(event, number)
                number += 1
        except Exception as error:  # the status has been sent
            failure = {"code": "server_error", "message": described(error)[1]["message"]}
            yield _as_text(("failed", {"response": self.response | {"status": "failed", "error": failure}}), number)

    async def _events(self) -> AsyncIterator[Event]:
        yield "created", {"response": self.response}
        yield "in_progress", {"response": self.response}
        async for part in self.answer.parts():
            for event in self._with(part):
                yield event
        status = "incomplete" if self.answer.finish_reason == "length" else "completed"
        if not self.output:
            for event in self._with(Text("")):
                yield event
        for event in self._closing(status):
            yield event
        details = {"reason": "max_output_tokens"} if status == "incomplete" else None
        self.response |= {"status": status, "incomplete_details": details, "usage": self._usage()}
        yield status, {"response": self.response}

    def _with(self, part: Part) -> Iterator[Event]:
        if isinstance(part, ToolCall):
            self.answer.take_scored()  # a call has no place for them
            yield from self._closing("completed")
            yield from self._opening("fc", type="function_call", call_id=_new_id("call"), name=part.name, arguments="")
            self.output[-1]["arguments"] = part.arguments
            yield "function_call_arguments.delta", self._place() | {"delta": part.arguments}
            yield "function_call_arguments.done", self._place() | vars(part)
            yield from self._closing("completed")
            return
        kind = "reasoning" if part.is_reasoning else "message"
        if not self.output or self.output[-1]["type"] != kind:
            yield from self._closing("completed")
            if part.is_reasoning:
                yield from self._opening("rs", type=kind, summary=[], content=[])
                content: dict[str, Any] = {"type": "reasoning_text", "text": ""}
            else:
                yield from self._opening("msg", type=kind, role="assistant", content=[])
                content = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
            self.output[-1]["content"].append(content)
            yield "content_part.added", self._place() | {"content_index": 0, "part": content}
        self._texts.append(part.text)
        logprobs = as_logprobs(self.answer.take_scored() or ())
        if not part.is_reasoning:
            self.output[-1]["content"][0]["logprobs"] += logprobs
        yield self._text_event("delta", delta=part.text, logprobs=logprobs)

    def _opening(self, prefix: str, **item: Any) -> Iterator[Event]:
        self.output.append(item | {"id": _new_id(prefix), "status": "in_progress"})
        yield "output_item.added", {"output_index": len(self.output) - 1, "item": self.output[-1]}

    def _closing(self, status: str) -> Iterator[Event]:
        if not self.output or (item := self.output[-1])["status"] != "in_progress":
            return
        for content in item.get("content", ()):
            content["text"], self._texts = "".join(self._texts), []
            yield self._text_event("done", text=content["text"], logprobs=content.get("logprobs", []))
            yield "content_part.done", self._place() | {"content_index": 0, "part": content}
        item["status"] = status
        yield "output_item.done", {"output_index": len(self.output) - 1, "item": item}

    def _text_event(self, stage: str, **fields: Any) -> Event:
        kind = self.output[-1]["content"][0]["type"]
        return f"{kind}.{stage}", self._place() | {"content_index": 0, **fields}

    def _place(self) -> dict[str, Any]:
        return {"item_id": self.output[-1]["id"], "output_index": len(self.output) - 1}

    def _usage(self) -> dict[str, Any]:
        answer, input_tokens = self.answer, len(self.answer.job.prompt)
        return {
            "input_tokens": input_tokens,
            "output_tokens": answer.tokens,
            "total_tokens": input_tokens + answer.tokens,
            "input_tokens_details": {"cached_tokens": answer.cached_tokens, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
        }


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(16)}"


def _as_text(event: Event, number: int) -> str:
    kind = f"response.{event[0]}"
    return f"event: {kind}\ndata: {json.dumps({'type': kind, 'sequence_number': number} | event[1])}\n\n"
