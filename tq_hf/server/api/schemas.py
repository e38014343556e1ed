"""Rewriting a client's JSON schema into one that a grammar can enforce."""

import json
import re
from collections.abc import Callable
from typing import Any

Schema = dict[str, Any]

_CHECKED_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_ASK_FOR_NOTHING: dict[str, list[Any]] = {"uniqueItems": [False], "propertyNames": [True, {}, {"type": "string"}]}
_LOOKS_AROUND = re.compile(r"\(\?<?[=!]|\\[1-9bB]")
_SAYS_MORE_OF_PROPERTIES = {"additionalProperties", "patternProperties", "minProperties", "anyOf", "oneOf", "$ref"}
# Keywords whose value is a schema or a list of them, and those whose value has schemas by name.
_NESTING = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_NAMING = ("properties", "patternProperties", "$defs", "definitions")


def _rewritten(schema: Any, change: Callable[[Schema], Schema], nesting: tuple[str, ...] = _NESTING) -> Any:
    """The schema with the change made to it, and to every schema within it."""
    if isinstance(schema, list):
        return [_rewritten(member, change, nesting) for member in schema]
    if not isinstance(schema, dict):
        return schema
    inner = {keyword: _rewritten(schema[keyword], change, nesting) for keyword in nesting if keyword in schema}
    for keyword in _NAMING:
        if isinstance(named := schema.get(keyword), dict):
            inner[keyword] = {name: _rewritten(member, change, nesting) for name, member in named.items()}
    return change(schema | inner)


def without_annotations(schema: Schema) -> Schema:
    """The schema without the keywords that rule out no value, such as pydantic's `"format": "path"`."""

    def rules_out_values(keyword: str, value: Any) -> bool:
        return value in _CHECKED_FORMATS if keyword == "format" else value not in _ASK_FOR_NOTHING.get(keyword, ())

    return _rewritten(schema, lambda part: {key: value for key, value in part.items() if rules_out_values(key, value)})


def without_lookarounds(schema: Schema) -> Schema:
    """The schema without the patterns that no grammar's lexer can follow, as in zod's for an email address."""

    def change(part: Schema) -> Schema:
        is_too_hard = _LOOKS_AROUND.search(str(part.get("pattern", "")))
        return {keyword: value for keyword, value in part.items() if not (is_too_hard and keyword == "pattern")}

    return _rewritten(schema, change)


def closed(schema: Schema) -> Schema:
    """The schema with objects that take no property which they do not name. Whatever fits it fits the original too."""

    def change(part: Schema) -> Schema:
        named, required = part.get("properties"), part.get("required", [])
        if not isinstance(named, dict) or not isinstance(required, list) or part.keys() & _SAYS_MORE_OF_PROPERTIES:
            return part
        return part | {"additionalProperties": not all(isinstance(name, str) and name in named for name in required)}

    has_parts = '"allOf"' in json.dumps(schema)  # each of which names only some of the properties
    return schema if has_parts else _rewritten(schema, change, nesting=("items",))


def types_of(schema: Any, root: Schema, *, depth: int = 8) -> set[str]:
    """The JSON types that a part of the root schema names, through its references and unions."""
    if not isinstance(schema, dict) or not depth:
        return set()
    named = schema.get("type")
    types = {name for name in (named if isinstance(named, list) else [named]) if isinstance(name, str)}
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if isinstance(values, list):
        types |= set(map(type_of, values))
    parts = [part for keyword in ("anyOf", "oneOf", "allOf") for part in _list_or_nothing(schema.get(keyword))[:16]]
    if isinstance(reference := schema.get("$ref"), str):
        target: Any = root
        for name in reference.split("/")[1:]:
            target = target.get(name.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
        parts.append(target)
    return types.union(*(types_of(part, root, depth=depth - 1 - (len(parts) > 1)) for part in parts))


def _list_or_nothing(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def type_of(value: Any) -> str:
    names = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
    return names.get(type(value), "null")
