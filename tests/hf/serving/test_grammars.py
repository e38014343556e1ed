"""A grammar shuts out no way to write a valid answer, and only a strict schema can get a request refused."""

import functools
import json
import random

import pytest
from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from replies import prepared, preparer, preparer_of
from tq_eval.inputs.paper import SMALL_MODEL
from tq_hf.server.api.errors import Refusal

PROPERTIES = {
    "city": {"type": "string"},
    "days": {"type": "array", "items": {"type": "number"}},
    "größe": {"enum": [None, "é"]},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["city"]}
LAYOUTS = [{}, {"separators": (",", ":")}, {"indent": 2}, {"indent": "\t"}]
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": SCHEMA, "strict": True}} for name in ("tide", "tides")
]
FORMAT = {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA, "strict": True}}
TEMPLATES = {
    "granite": None,
    "hermes in text": "{{ tools | tojson }}<tool_call>",
    "llama": "{{ tools | tojson }}<|start_header_id|>",
}


@functools.cache
def api_of(dialect):
    tokenizer = AutoTokenizer.from_pretrained("ibm-granite/granite-4.0-350m" if dialect == "granite" else SMALL_MODEL)
    tokenizer.chat_template = TEMPLATES[dialect] or tokenizer.chat_template
    return preparer_of(tokenizer), tokenizer.get_vocab()


def any_tokenization(text, vocabulary, chance):
    """Each token is the longest that fits, which is the likeliest to straddle two parts, or else any that does."""
    letters, tokens = "".join(bytes_to_unicode()[byte] for byte in text.encode()), []
    while letters:
        fitting = [letters[:length] for length in range(1, 20) if letters[:length] in vocabulary]
        is_marker = fitting[-1].endswith("tool_call>")  # which a model never spells out if it has a token for it
        piece = fitting[-1] if is_marker or chance.random() < 0.7 else chance.choice(fitting)
        tokens.append(vocabulary[piece])
        letters = letters[len(piece) :]
    return tokens


def allows(api, grammar, tokens):
    matcher = api.matchers.of(grammar)
    for token in [*tokens, api.matchers.end_tokens[0]]:
        if not matcher.compute_logit_bias()[token]:
            return False
        matcher.consume_token(token)
    return True


@pytest.mark.parametrize("dialect", TEMPLATES)
@pytest.mark.parametrize("asked", ["format", "one tool", "required", "auto", "auto with a format"])
def test_every_tokenization_of_a_valid_answer_is_allowed(dialect, asked):
    (api, vocabulary), chance = api_of(dialect), random.Random(0)
    body = {"tools": TOOLS[: 1 if asked == "one tool" else 2] * (asked != "format")}
    body |= {"response_format": FORMAT} if "format" in asked else {}
    body |= {"tool_choice": "required"} if asked in ("one tool", "required") else {}
    answer = prepared(api, **body)
    opening = (
        api.engine.processor.decode(answer.job.prompt).rpartition('{"name":')[2] if "tool_choice" in body else None
    )
    for _ in range(25):
        value = {"city": chance.choice(["Oslo", 'a "b"}', "São Paulo.", ""]), "days": [1, -2.5][: chance.randrange(3)]}
        value |= {"größe": "é"} if (is_plain := chance.random() < 0.5) else {}
        text = json.dumps(value, ensure_ascii=not is_plain, **chance.choice(LAYOUTS))
        if asked != "format" and not (asked == "auto with a format" and chance.random() < 0.5):
            text = f'{{"name": "tide", "{api.dialect.calls.arguments}": {text}}}'
            text = text if dialect == "llama" else f"<tool_call>\n{text}\n</tool_call>"
        text += chance.choice(["", "\n", "\n\n"])
        text = text if opening is None else text.partition('{"name":' + opening)[2]
        assert allows(api, answer.job.grammar, any_tokenization(text, vocabulary, chance)), text
        wrong = text.replace('"city"', '"town"')
        assert not allows(api, answer.job.grammar, any_tokenization(wrong, vocabulary, chance)), wrong


def holding(value):
    return {"type": "object", "properties": {"x": value}, "required": ["x"]}


def allowed(text, **body):
    api = preparer()
    return allows(api, prepared(api, **body).job.grammar, api.engine.processor(text).input_ids)


def shaped(value, *, strict):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": holding(value), "strict": strict}}}


@pytest.mark.parametrize(
    ("value", "right"),
    [
        ({"type": "string", "format": "path"}, '"a"'),
        ({"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "boolean"}}, "{}"),
        ({"anyOf": [{"type": "array", "uniqueItems": False}, {"type": "string", "format": "uuid4"}]}, "[]"),
        ({"type": "object", "properties": {"format": {"type": "string"}}}, '{"format": "a"}'),
    ],
)
def test_keywords_that_ask_for_nothing_are_served_also_when_strict(value, right):
    assert [allowed(f'{{"x": {given}}}', **shaped(value, strict=True)) for given in (right, "5")] == [True, False]


@pytest.mark.parametrize(
    ("value", "right"),
    [
        ({"type": "array", "uniqueItems": True}, "[]"),
        ({"type": "string", "pattern": "^(?!\\.)[a-z]+$"}, '"a"'),
        ({"oneOf": [{"type": "string"}, {"type": "string", "maxLength": 1}]}, '"ab"'),
    ],
)
def test_what_cannot_be_enforced_is_refused_only_when_strict(value, right):
    assert [allowed(f'{{"x": {given}}}', **shaped(value, strict=False)) for given in (right, "5")] == [True, False]
    with pytest.raises(Refusal, match="cannot be enforced"):
        prepared(preparer(), **shaped(value, strict=True))


def test_a_tool_that_is_not_strict_is_not_enforced():
    loose = {"type": "function", "function": {"name": "tag", "parameters": holding({"$ref": "#/nowhere"})}}
    assert allowed('<tool_call>{"name": "tag", "arguments": {"y": 1}}</tool_call>', tools=[*TOOLS, loose])
    assert allowed(' {"y": 1}}', tools=[loose], tool_choice="required")


def test_the_limit_on_schemas_counts_their_own_characters():
    prepared(preparer(), **shaped({"type": "string", "description": "潮" * 400_000}, strict=True))
    with pytest.raises(Refusal, match="500,000 characters"):
        prepared(preparer(), **shaped({"type": "string", "description": "潮" * 500_000}, strict=False))
