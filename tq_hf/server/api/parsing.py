"""From an answer's text, as it comes, to its reasoning, content and tool calls."""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from transformers.cli.serving.utils import ReasoningText, ToolCall, response_events_to_chunks
from transformers.utils.chat_parsing import ResponseParser

from .calls import calls_in
from .dialects import END_THINK, THINK, CallFormat
from .schemas import Schema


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
    held = next((start for start in starts if any(marker.startswith(text[start:]) for marker in markers)), len(text))
    return text[:held], None, text[held:]


class MarkerParser:
    """Splits an answer at its markers.

    It is in one of the states "start", "reasoning", "lead" (before any content), "content" and "call".
    """

    def __init__(self, calls: CallFormat | None, tools: Mapping[str, Schema], *, state: str) -> None:
        self.calls, self.tools, self.state, self.held = calls, tools, state, ""
        self._openings = [calls.opening] if calls and calls.opening else []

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
        """A call is held back. It was only a thought if the reasoning ends, and is meant if the answer does."""
        thoughts, marker, self.held = split_at(self.held, [END_THINK, *self._openings * (END_THINK not in self.held)])
        if thoughts:
            yield Text(thoughts, is_reasoning=True)
        if marker == END_THINK:
            self.state = "lead"
        elif marker:
            self.held = marker + self.held

    def _in_lead(self) -> Iterator[Part]:
        self.held = self.held.lstrip()
        if self.held:
            is_bare_call = self.calls is not None and not self.calls.opening and self.held.startswith("{")
            self.state = "call" if is_bare_call else "content"
        yield from ()

    def _in_content(self) -> Iterator[Part]:
        text, opening, self.held = split_at(self.held, self._openings)
        shown = text.rstrip() if self._openings else text  # the white space before a call belongs to it
        if shown:
            yield Text(shown)
        if opening:
            self.state = "call"
        else:
            self.held = text[len(shown) :] + self.held

    def _in_call(self) -> Iterator[Part]:
        assert self.calls is not None
        if not self.calls.closing:
            return
        for closing in re.finditer(self.calls.closing, self.held):
            if calls := calls_in(self.held[: closing.start()], self.calls, self.tools):  # or it was within a string
                self.state, self.held = "lead", self.held[closing.end() :]
                yield from calls
                return

    def finish(self, *, is_cut: bool) -> Iterator[Part]:
        if self.state == "reasoning" and self._openings and not is_cut:
            rest = MarkerParser(self.calls, self.tools, state="lead")
            parts = [*rest.feed(self.held), *rest.finish(is_cut=False)]
            if any(isinstance(part, ToolCall) for part in parts):
                yield from (part._replace(is_reasoning=True) if isinstance(part, Text) else part for part in parts)
                return
        if self.state != "call" or self.calls is None:
            if self.held:
                yield Text(self.held, is_reasoning=self.state == "reasoning")
            return
        written = split_at(self.held, [self.calls.closing])[0] if self.calls.closing else self.held
        if calls := calls_in(written, self.calls, self.tools):
            yield from calls
        elif not (is_cut and (self.calls.opening or any(f'"{name}"' in self.held for name in self.tools))):
            yield Text(self.calls.opening + self.held)


class TemplateParser:
    """Splits an answer for a model that has markup of its own."""

    def __init__(self, template: dict[str, Any], *, prompt: str, tools: list[dict[str, Any]]) -> None:
        self.parser, self.has_tools = ResponseParser(template, prefix=prompt, tools=tools), bool(tools)

    def feed(self, text: str) -> Iterator[Part]:
        return self._parts(self.parser.feed(text))

    def finish(self, *, is_cut: bool) -> Iterator[Part]:
        with contextlib.suppress(ValueError):  # it ends within a call
            yield from (part for part in self._parts(self.parser.finalize()[1]) if isinstance(part, Text) or not is_cut)

    def _parts(self, events: list[dict[str, Any]]) -> Iterator[Part]:
        for chunk in response_events_to_chunks(events):
            if isinstance(chunk, str):
                yield Text(str(chunk), is_reasoning=isinstance(chunk, ReasoningText))
            elif self.has_tools:
                yield chunk
