"""`response_format`, `tool_choice` and strict tools, as a grammar in llguidance's dialect of Lark."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from .dialects import END_THINK, THINK, CallFormat
from .fields import Function, ResponseFormat

_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}  # or a model may pad for ever
_SAYS_MORE_OF_PROPERTIES = {"additionalProperties", "patternProperties", "minProperties", "anyOf", "oneOf", "$ref"}
_ANY_TEXT = "/(?s:.*)/"
Spelling = Callable[[str], str | None]  # of a marker that llguidance takes for a special token


class Constraint(NamedTuple):
    field: str  # that asked for it
    grammar: str
    opening: str = ""  # with which the prompt ends, so that the model need not write it


def of_format(response_format: ResponseFormat) -> Constraint:
    return Constraint("response_format", f'start: " "? answer\nanswer: {_answer(response_format)}')


def of_forced_call(calls: CallFormat, functions: list[Function]) -> Constraint:
    """One call, after which the answer ends."""
    opening = (calls.opening and f"{calls.opening}\n") + '{"name":'
    if len(functions) > 1:
        return Constraint("tools", f"start: call\n{_call_rules(calls, functions, lead=[' '])}", opening)
    opening += f' {json.dumps(functions[0].name)}, "{calls.arguments}":'
    return Constraint("tools", f'start: " "? arguments "}}"\narguments: {_arguments(functions[0])}', opening)


def of_optional_calls(
    calls: CallFormat, functions: list[Function], response_format: ResponseFormat, spelling: Spelling
) -> Constraint:
    """Each call fits its schema. Without a call, the answer has the format."""
    opening, closing = (spelling(own) or json.dumps(own) for own in (calls.opening, calls.closing))
    thinking = "".join(f" | {own}" for own in map(spelling, (THINK, END_THINK)) if own)
    marked = f'{opening} "\\n"? call "\\n"? {closing}'
    python_tag = spelling("<|python_tag|>")
    whole = f'{marked} ("\\n"? {marked})*' if calls.opening else f"{(python_tag and python_tag + '?') or ''} call"
    if response_format.type != "text":
        start = f"{whole} | answer\nanswer: {_answer(response_format)}"
    elif not calls.opening:
        start = f"{whole} | /\\s*[^{{\\s](?s:.*)/"
    elif spelling(calls.opening):
        start = f"(TEXT{thinking} | {marked})*\nTEXT: /(?s:.+)/"
    else:
        start = f'(head "\\n"? call "\\n"? {closing})* TEXT\nhead[lazy]: TEXT {opening}\nTEXT: {_ANY_TEXT}'
    rules = _call_rules(calls, functions, lead=["{", '"name"', ": "])
    return Constraint("tools", f"start: {start}\n{rules}")


def _call_rules(calls: CallFormat, functions: list[Function], *, lead: list[str]) -> str:
    """In JSON's own lexemes: the lexer does not go back, so a longer one would shut out an answer that begins alike."""
    heads = [
        " ".join(map(json.dumps, [*lead, json.dumps(own.name), ", ", json.dumps(calls.arguments), ": "]))
        for own in functions
    ]
    choices = " | ".join(f'{head} arguments{number} "}}"' for number, head in enumerate(heads))
    return "\n".join([f"call: {choices}", *(f"arguments{n}: {_arguments(own)}" for n, own in enumerate(functions))])


def _arguments(function: Function) -> str:
    return _json({"type": "object"} | (function.parameters or {"properties": {}}), is_closed=True)


def _answer(response_format: ResponseFormat) -> str:
    schema = response_format.json_schema
    return _json({"type": "object"}) if schema is None else _json(schema.definition, is_closed=schema.strict)


def _json(schema: dict[str, Any], *, is_closed: bool = False) -> str:
    if is_closed and '"allOf"' not in json.dumps(schema):  # whose parts each name some of the properties
        schema = _closed(schema)
    return f"%json {json.dumps(schema | {'x-guidance': _LAYOUT})}"


def _closed(schema: Any) -> Any:
    """Its objects take no property that they do not name. Whatever fits this fits the schema too."""
    if not isinstance(schema, dict):
        return schema
    closed = dict(schema)
    for keyword in ("properties", "$defs", "definitions"):
        if isinstance(schema.get(keyword), dict):
            closed[keyword] = {name: _closed(own) for name, own in schema[keyword].items()}
    if "items" in schema:
        closed["items"] = _closed(schema["items"])
    named, required = schema.get("properties"), schema.get("required", [])
    if isinstance(named, dict) and isinstance(required, list) and not schema.keys() & _SAYS_MORE_OF_PROPERTIES:
        closed["additionalProperties"] = not all(isinstance(name, str) and name in named for name in required)
    return closed
