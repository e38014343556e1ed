"""How a model writes its reasoning and its tool calls, as its chat template shows when it renders some."""

import contextlib
import itertools
import re
from typing import Any, NamedTuple

from transformers.cli.serving.utils import Modality, ToolCall, get_response_template, response_events_to_chunks
from transformers.utils.chat_parsing import ResponseParser

THINK, END_THINK = "<think>", "</think>"


class CallFormat(NamedTuple):
    """A call between two markers, or as the whole answer."""

    opening: str
    closing: str
    arguments: str | None  # their key in a JSON object with a name. None if they are XML elements


HERMES = CallFormat("<tool_call>", "</tool_call>", "arguments")
LLAMA = CallFormat("", "", "parameters")
XML = CallFormat("<tool_call>", "</tool_call>", None)

_NAME, _DESCRIPTION, _VALUES = "find_tide", "Finds the sample tide.", ("Hammerfest", "Valparaiso")
_SCHEMA = {"type": "object", "properties": {"port": {"type": "string", "description": "A port."}}, "required": ["port"]}
_TOOL = {"type": "function", "function": {"name": _NAME, "description": _DESCRIPTION, "parameters": _SCHEMA}}
_RENDERED_CALLS = {
    HERMES: rf'<tool_call>\s*{{\s*"name":\s*"{_NAME}",\s*"arguments":',
    XML: rf"<tool_call>\s*<function={_NAME}>",
    LLAMA: rf'(<\|end_header_id\|>|<\|python_tag\|>)\s*{{\s*"name":\s*"{_NAME}",\s*"parameters":',
}


class Dialect(NamedTuple):
    chat_template: str
    calls: CallFormat | None
    thinks: bool  # between THINK and END_THINK
    other_markup: dict[str, Any] | None  # a response template, for transformers' own parser
    parses_calls: bool
    shows_tools: bool  # whether the template does
    shows_calls: bool
    takes_several_calls: bool  # in one message

    @classmethod
    def of(cls, processor: Any, config: Any, modality: Modality) -> "Dialect":
        templates = processor.chat_template or ""
        template = "".join(templates.values()) if isinstance(templates, dict) else templates
        markup, tokenizer = get_response_template(processor, config), getattr(processor, "tokenizer", processor)
        question, one_call, two_calls = (_rendered(processor, modality, calls=count) for count in range(3))
        shows_calls = _VALUES[0] in one_call
        if shows_calls:
            calls = next((kind for kind, form in _RENDERED_CALLS.items() if re.search(form, one_call)), None)
        else:
            calls = _named_in(template + question, tokenizer)
        if calls is not None or markup is None:
            parses_calls = calls is not None
        elif shows_calls:
            parses_calls = _parses_its_call(markup, one_call, after=question)
        else:
            parses_calls = _DESCRIPTION in question and "tool_calls" in markup["fields"]
        fields = {} if markup is None else markup["fields"]
        is_misnamed = not parses_calls and fields.get("tool_calls", {}).get("close") == HERMES.closing  # by its type
        refuses_two_calls = _VALUES[1] not in two_calls if shows_calls else bool(one_call) and not two_calls
        return cls(
            chat_template=template,
            calls=calls,
            thinks=THINK in template or any(field.get("open") == THINK for field in fields.values()),
            other_markup=None if calls is not None or is_misnamed else markup,
            parses_calls=parses_calls,
            shows_tools=_DESCRIPTION in question,
            shows_calls=shows_calls,
            takes_several_calls=not refuses_two_calls,
        )


def as_content(text: str, modality: Modality) -> Any:
    return text if modality == Modality.LLM else [{"type": "text", "text": text}] * bool(text)


def _rendered(processor: Any, modality: Modality, *, calls: int) -> str:
    """A question with a tool, and an answer with so many calls. It is empty if the template refuses them."""
    messages: list[dict[str, Any]] = [{"role": "user", "content": as_content("When is high water?", modality)}]
    made = [
        {"id": f"abcdefgh{nth}", "type": "function", "function": {"name": _NAME, "arguments": {"port": _VALUES[nth]}}}
        for nth in range(calls)
    ]
    if made:
        messages.append({"role": "assistant", "content": as_content("", modality), "tool_calls": made})
    with contextlib.suppress(Exception):  # a template can raise anything
        return processor.apply_chat_template(messages, tools=[_TOOL], tokenize=False, add_generation_prompt=not made)
    return ""


def _named_in(instructions: str, tokenizer: Any) -> CallFormat | None:
    """For a template that renders no call, the format that it tells the model to use."""
    if HERMES.opening in instructions and "<arg_key>" not in instructions:
        return XML if "<function=" in instructions else HERMES
    has_tools = "tools" in instructions or "<|python_tag|>" in tokenizer.get_added_vocab()
    return LLAMA if "<|start_header_id|>" in instructions and has_tools else None


def _parses_its_call(markup: dict[str, Any], rendered: str, *, after: str) -> bool:
    """Whether this response template reads back the call that the chat template wrote."""
    pairs = zip(rendered.splitlines(keepends=True), after.splitlines(keepends=True), strict=False)
    answer = rendered[sum(len(line) for line, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)) :]
    with contextlib.suppress(ValueError, KeyError, TypeError):
        parser = ResponseParser(markup, prefix="", tools=[_TOOL])
        chunks = response_events_to_chunks([*parser.feed(answer), *parser.finalize()[1]])
        return any(isinstance(chunk, ToolCall) and _VALUES[0] in chunk.arguments for chunk in chunks)
    return False
