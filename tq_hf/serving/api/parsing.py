"""From an answer's text, as it comes, to its reasoning, content and tool calls."""

import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from transformers.cli.serving.utils import ReasoningText, ToolCall, response_events_to_chunks
from transformers.utils.chat_parsing import ResponseParser

from .dialects import END_THINK, THINK, CallFormat


class Text(NamedTuple):
    text: str
    is_reasoning: bool = False


Part: TypeAlias = Text | ToolCall


class Parser(Protocol):
    def feed(self, text: str) -> Iterator[Part]: ...

    def finish(self, *, is_cut: bool) -> Iterator[Part]:
        """A call that was cut short is dropped."""


def split_at(text: str, markers: Sequence[str]) -> tuple[str, str | None, str]:
    """The text before the first marker, that marker, and the rest. With none, the rest is what may yet begin one."""
    if found := [(place, marker) for marker in markers if (place := text.find(marker)) >= 0]:
        place, marker = min(found)
        return text[:place], marker, text[place + len(marker) :]
    starts = range(max(0, len(text) - max(map(len, markers), default=0)), len(text))
    held = next((start for start in starts if any(own.startswith(text[start:]) for own in markers)), len(text))
    return text[:held], None, text[held:]


class MarkerParser:
    """It is in one of the states "start", "reasoning", "lead" (before any content), "content" and "call"."""

    def __init__(self, calls: CallFormat | None, names: Sequence[str], *, state: str) -> None:
        self.calls, self.names, self.state, self.held = calls, names, state, ""

    def feed(self, text: str) -> Iterator[Part]:
        self.held, earlier = self.held + text, None
        while (self.state, len(self.held)) != earlier:
            earlier = self.state, len(self.held)
            yield from getattr(self, f"_in_{self.state}")()

    def _in_start(self) -> Iterator[Part]:
        if (text := self.held.lstrip()).startswith(THINK):
            self.state, self.held = "reasoning", text.removeprefix(THINK)
        elif not THINK.startswith(text):
            self.state = "lead"
        yield from ()

    def _in_reasoning(self) -> Iterator[Part]:
        thoughts, end, self.held = split_at(self.held, [END_THINK])
        if thoughts:
            yield Text(thoughts, is_reasoning=True)
        if end:
            self.state = "lead"

    def _in_lead(self) -> Iterator[Part]:
        self.held = self.held.lstrip()
        if self.held:
            is_bare_call = self.calls is not None and not self.calls.opening and self.held.startswith("{")
            self.state = "call" if is_bare_call else "content"
        yield from ()

    def _in_content(self) -> Iterator[Part]:
        markers = [self.calls.opening] if self.calls and self.calls.opening else []
        text, opening, self.held = split_at(self.held, markers)
        shown = text.rstrip() if markers else text  # the white space before a call belongs to it
        if shown:
            yield Text(shown)
        if opening:
            self.state = "call"
        else:
            self.held = text[len(shown) :] + self.held

    def _in_call(self) -> Iterator[Part]:
        assert self.calls is not None
        for closing in re.finditer(self.calls.closing, self.held) if self.calls.closing else ():
            if calls := self._calls_in(self.held[: closing.start()]):  # if not, that marker was within a string
                self.state, self.held = "lead", self.held[closing.end() :]
                yield from calls
                return

    def _calls_in(self, text: str) -> list[ToolCall]:
        """None of them, unless it has nothing else."""
        assert self.calls is not None
        calls = []
        with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):
            while text := text.strip("; \n\t\r"):
                call, end = json.JSONDecoder().raw_decode(text)
                name, arguments = call["name"], call.get("arguments", call.get("parameters", {}))
                arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
                if not isinstance(name, str) or not isinstance(arguments, dict):
                    return []
                if not self.calls.opening and name not in self.names:  # it may be an answer in JSON
                    return []
                calls.append(ToolCall(name, json.dumps(arguments, ensure_ascii=False)))
                text = text[end:]
            return calls
        return []

    def finish(self, *, is_cut: bool) -> Iterator[Part]:
        if self.state != "call" or self.calls is None:
            if self.held:
                yield Text(self.held, is_reasoning=self.state == "reasoning")
        elif calls := self._calls_in(split_at(self.held, [self.calls.closing])[0] if self.calls.closing else self.held):
            yield from calls
        elif not (is_cut and (self.calls.opening or any(f'"{name}"' in self.held for name in self.names))):
            yield Text(self.calls.opening + self.held)


class TemplateParser:
    """For a model that has markup of its own."""

    def __init__(self, template: dict[str, Any], *, prompt: str, tools: list[dict[str, Any]]) -> None:
        self.parser, self.has_tools = ResponseParser(template, prefix=prompt, tools=tools), bool(tools)

    def feed(self, text: str) -> Iterator[Part]:
        return self._parts(self.parser.feed(text))

    def finish(self, *, is_cut: bool) -> Iterator[Part]:
        with contextlib.suppress(ValueError):  # it ends within a call
            yield from (own for own in self._parts(self.parser.finalize()[1]) if isinstance(own, Text) or not is_cut)

    def _parts(self, events: list[dict[str, Any]]) -> Iterator[Part]:
        for chunk in response_events_to_chunks(events):
            if isinstance(chunk, str):
                yield Text(str(chunk), is_reasoning=isinstance(chunk, ReasoningText))
            elif self.has_tools:
                yield chunk
