"""How a model writes its reasoning and its tool calls."""

from typing import Any, NamedTuple

from transformers.cli.serving.utils import get_response_template

THINK, END_THINK = "<think>", "</think>"


class CallFormat(NamedTuple):
    """A JSON object with a name and arguments, between two markers or as the whole answer."""

    opening: str
    closing: str
    arguments: str  # their key


HERMES = CallFormat("<tool_call>", "</tool_call>", "arguments")
LLAMA = CallFormat("", "", "parameters")


class Dialect(NamedTuple):
    chat_template: str
    calls: CallFormat | None
    thinks: bool  # between THINK and END_THINK
    other_markup: dict[str, Any] | None  # a response template, for transformers' own parser

    @classmethod
    def of(cls, processor: Any, config: Any) -> "Dialect":
        templates = processor.chat_template or ""
        template = "".join(templates.values()) if isinstance(templates, dict) else templates
        markup = get_response_template(processor, config)
        fields = {} if markup is None else markup["fields"]
        calls = fields.get("tool_calls", {})
        thinks = THINK in template or any(field.get("open") == THINK for field in fields.values())
        is_hermes = HERMES.opening in template and "<function=" not in template and "<arg_key>" not in template
        if (calls.get("close"), calls.get("content")) == (HERMES.closing, "json") or (is_hermes and not calls):
            return cls(template, HERMES, thinks, None)
        vocabulary = getattr(processor, "tokenizer", processor).get_added_vocab()
        if "<|start_header_id|>" in template and ("tools" in template or "<|python_tag|>" in vocabulary):
            return cls(template, LLAMA, thinks, None)
        return cls(template, None, thinks, markup)

    @property
    def parses_calls(self) -> bool:
        return self.calls is not None or "tool_calls" in (self.other_markup or {}).get("fields", ())
