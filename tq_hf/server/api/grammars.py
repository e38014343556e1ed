"""`response_format`, `tool_choice` and strict tools, as a grammar in llguidance's dialect of Lark.

A grammar allows every token that spells a valid answer, in any layout, and also one that runs past the answer's end.
Otherwise a model that cannot close a string its own way would go on writing in it.
"""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from . import schemas
from .dialects import END_THINK, THINK, CallFormat
from .errors import Refusal
from .fields import Function, ResponseFormat

MOST_SCHEMA_CHARACTERS = 500_000
_GAP = r"[\x20\x0A\x0D\x09]{1,40}"  # bounded, or a model may pad for ever
_LAYOUT = {"whitespace_pattern": _GAP, "json_allow_general_unicode_escapes": True}
_ANY_TOKENIZATION = '%llguidance {"no_forcing": true}'  # or text that must follow has only one
_ANY_TEXT = "/(?s:.*)/"
_ANY_OBJECT = {"type": "object"}
Spelling = Callable[[str], str | None]  # of a marker that llguidance takes for a special token


class Constraint(NamedTuple):
    field: str  # that asked for it
    grammars: list[str]  # if there are several, each is laxer than the one before
    opening: str = ""  # with which the prompt ends, so that the model need not write it


def of_format(response_format: ResponseFormat) -> Constraint:
    grammars = [_grammar("GAP? answer GAP?", f"answer: {answer}") for answer in _answers(response_format)]
    return Constraint("response_format", grammars)


def of_forced_call(calls: CallFormat, functions: list[Function], spelling: Spelling) -> Constraint:
    """One call, after which the answer ends."""
    opening = (calls.opening and f"{calls.opening}\n") + '{"name":'
    ending = f"GAP? ({_marker(calls.closing, spelling)} GAP?)?" if calls.closing else 'GAP? (";" GAP?)?'
    if len(functions) > 1:
        return Constraint("tools", [_grammar(f"GAP? named {ending}", *_call_rules(calls, functions))], opening)
    opening += f' {_quoted(functions[0].name)}, "{calls.arguments}":'
    (arguments,) = _arguments(functions)
    return Constraint("tools", [_grammar(f'GAP? arguments GAP? "}}" {ending}', f"arguments: {arguments}")], opening)


def of_optional_calls(
    calls: CallFormat, functions: list[Function], response_format: ResponseFormat, spelling: Spelling
) -> Constraint:
    """Each call of a strict tool fits its schema. Without a call, the answer has the format."""
    opening, closing = _marker(calls.opening, spelling), _marker(calls.closing, spelling)
    thinking = "".join(f" | {marker}" for marker in map(spelling, (THINK, END_THINK)) if marker)
    marked, python_tag = f"{opening} GAP? call GAP? {closing}", spelling("<|python_tag|>")
    bare = f'{f"{python_tag}? " if python_tag else ""}call GAP? (";" GAP? (call GAP?)?)*'
    only_calls = f"({marked} GAP?)+" if calls.opening else bare
    rules = ['call: "{" GAP? "\\"name\\"" GAP? ":" GAP? named', *_call_rules(calls, functions)]
    if response_format.type != "text":
        start = f"GAP? ({only_calls} | answer GAP?)"
        return Constraint(
            "tools", [_grammar(start, f"answer: {answer}", *rules) for answer in _answers(response_format)]
        )
    if not calls.opening:
        start = f"GAP? ({only_calls} | /[^{{\\s](?s:.*)/)"
    elif spelling(calls.opening):
        start = f"(TEXT{thinking} | {marked})*\nTEXT: /(?s:.+)/"
    else:
        start = f"(head GAP? call GAP? {closing})* TEXT\nhead[lazy]: TEXT {opening}\nTEXT: {_ANY_TEXT}"
    return Constraint("tools", [_grammar(start, *rules)])


def _grammar(start: str, *rules: str) -> str:
    return "\n".join([_ANY_TOKENIZATION, f"start: {start}", *rules, f"GAP: /{_GAP}/"])


def _quoted(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _marker(marker: str, spelling: Spelling) -> str:
    return spelling(marker) or _quoted(marker)


def _call_rules(calls: CallFormat, functions: list[Function]) -> list[str]:
    """The grammar's rules for a tool call. `named` is a call from its name on.

    It is in JSON's own lexemes: the lexer does not go back, so a longer one would shut out an answer that begins alike.
    """
    between = f'GAP? "," GAP? {_quoted(_quoted(calls.arguments))} GAP? ":" GAP?'
    choices = [f"{_quoted(_quoted(tool.name))} {between} arguments{nth}" for nth, tool in enumerate(functions)]
    rules = [f"arguments{nth}: {arguments}" for nth, arguments in enumerate(_arguments(functions))]
    return [f'named: ({" | ".join(choices)}) GAP? "}}"', *rules]


def _arguments(functions: list[Function]) -> list[str]:
    """A tool that is not strict takes any object, as it does where there is no grammar."""
    _require_modest("tools", [function.parameters for function in functions if function.strict])
    return [_json(_strict_schema(function) if function.strict else _ANY_OBJECT) for function in functions]


def _strict_schema(function: Function) -> dict[str, Any]:
    return schemas.closed(_ANY_OBJECT | (function.parameters or {"properties": {}}))


def _answers(response_format: ResponseFormat) -> list[str]:
    """A schema that is not strict is enforced as far as it can be."""
    if response_format.json_schema is None:
        return [_json(_ANY_OBJECT)]
    schema = response_format.json_schema.definition
    _require_modest("response_format", [schema])
    if response_format.json_schema.strict:
        return [_json(schemas.closed(schema))]
    any_value = _ANY_OBJECT if schema.get("type") == "object" else {}
    return [_json(schemas.without_lookarounds(schema), lenient=True), _json(any_value)]


def _json(schema: dict[str, Any], **options: Any) -> str:
    return f"%json {_quoted(schemas.without_annotations(schema) | {'x-guidance': _LAYOUT | options})}"


def _require_modest(field: str, enforced: list[Any]) -> None:
    if sum(len(_quoted(schema)) for schema in enforced) > MOST_SCHEMA_CHARACTERS:
        raise Refusal(field, f"the schemas to enforce are over the limit of {MOST_SCHEMA_CHARACTERS:,} characters.")
