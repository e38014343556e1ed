"""Reading the tool calls in what a model wrote between a call's markers."""

import contextlib
import json
import re
from collections.abc import Mapping
from typing import Any

from transformers.cli.serving.utils import ToolCall

from .dialects import XML, CallFormat
from .schemas import Schema, type_of, types_of

_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>\s*(.*)</function>\s*", re.DOTALL)
# One newline on each side of a value is markup. A closing tag within a value is followed by more of the value.
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>\s*(?=<parameter=|\Z)", re.DOTALL)
_PYTHONS_CONSTANTS = {"True": "true", "False": "false", "None": "null"}  # as some templates render values


def calls_in(text: str, calls: CallFormat, tools: Mapping[str, Schema]) -> list[ToolCall]:
    """The tool calls in a text that has nothing else. tools: each one's parameters, by its name."""
    with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):
        found = [_xml_call(text, tools)] if calls is XML else _json_calls(text)
        if calls.opening or all(name in tools for name, _ in found):  # without markers, it may be an answer in JSON
            return [ToolCall(name, json.dumps(arguments, ensure_ascii=False)) for name, arguments in found]
    return []


def _json_calls(text: str) -> list[tuple[str, dict[str, Any]]]:
    found = []
    while text := text.strip("; \n\t\r"):
        call, end = json.JSONDecoder(strict=False).raw_decode(text)
        name, arguments = call["name"], call.get("arguments", call.get("parameters", {}))
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if not isinstance(name, str) or not isinstance(arguments, dict):
            raise ValueError("not a call")
        found.append((name, arguments))
        text = text[end:]
    return found


def _xml_call(text: str, tools: Mapping[str, Schema]) -> tuple[str, dict[str, Any]]:
    if (function := _FUNCTION.fullmatch(text)) is None:
        raise ValueError("not a call")
    name, elements = function.groups()
    schema, arguments, place = tools.get(name, {}), {}, 0
    properties = schema.get("properties")
    while place < len(elements):
        if (parameter := _PARAMETER.match(elements, place)) is None:
            raise ValueError("not a call")
        (key, written), place = parameter.groups(), parameter.end()
        types = types_of(properties.get(key), schema) if isinstance(properties, dict) else set()
        arguments[key] = _value(written, types)
    return name, arguments


def _value(written: str, types: set[str]) -> Any:
    """XML does not say what type a value has, so the schema does. Where a string will do, a number stays one."""
    try:
        value = json.loads(_PYTHONS_CONSTANTS.get(written.strip(), written), parse_constant=int)
    except ValueError:
        return written
    if isinstance(value, str):
        return written
    if "string" in types:
        return value if type_of(value) in types - {"integer", "number"} else written
    return value
