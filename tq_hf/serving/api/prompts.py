"""From a request's messages or text to the model's inputs."""

import inspect
import json
from typing import Any

import torch
from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase
from transformers.cli.serving.utils import BaseHandler, Modality

from .dialects import HERMES, Dialect
from .errors import Refusal, unsupported
from .fields import ChatRequest, Message

_SLICE = 1 << 17  # characters that are tokenized at a time, to see whether a long text can fit
_TEXT_PARTS = ("text", "input_text", "output_text")
_MALFORMED = (TypeError, KeyError, AttributeError, IndexError, UnicodeError, TemplateError)
_NOT_VARIABLES = {*inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters, "processor_kwargs"}


class Prompter:
    """Inputs are what `generate` takes. The prompt must be shorter than `longest`."""

    def __init__(self, engine: Any, dialect: Dialect, variables: dict[str, Any], *, longest: int, limit: str) -> None:
        self.processor, self.modality, self.dialect = engine.processor, engine.modality, dialect
        self.tokenizer = getattr(self.processor, "tokenizer", self.processor)
        self.variables, self.longest, self.limit = variables, longest, limit
        self.tokenizer("")  # its first call changes its settings, which threads cannot do at once

    def of_text(self, prompt: str | list[int]) -> dict[str, Any]:
        try:
            if isinstance(prompt, str):
                self._require_room_for("prompt", prompt)
                prompt = self.tokenizer(prompt, verbose=False).input_ids
        except _MALFORMED as error:
            raise _unreadable("prompt", error) from None
        self.require_room("prompt", len(prompt))
        tokens = torch.tensor([prompt])
        return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}

    def of_chat(self, request: ChatRequest, tools: list[dict[str, Any]]) -> tuple[dict[str, Any], str]:
        """The inputs, and their text."""
        options = {"add_generation_prompt": True, "tools": tools or None} | self._variables(request)
        try:
            messages = self._messages(request.messages)
            text = self.processor.apply_chat_template(messages, tokenize=False, **options)
            self._require_room_for("messages", text)
            if any(
                part["type"] == "video"
                for own in messages
                if isinstance(own["content"], list)
                for part in own["content"]
            ):
                options = {"num_frames": 32, "load_audio_from_video": self.modality == Modality.MULTIMODAL} | options
            inputs = self.processor.apply_chat_template(
                messages, tokenize=True, return_dict=True, return_tensors="pt", **options
            )
        except _MALFORMED as error:
            raise _unreadable("messages", error) from None
        return dict(inputs), text

    def continued(self, inputs: dict[str, Any], text: str) -> dict[str, Any]:
        added = torch.tensor([self.tokenizer(text, add_special_tokens=False).input_ids], dtype=torch.long)
        more = {"input_ids": added, "attention_mask": torch.ones_like(added)}
        more |= {name: torch.zeros_like(added) for name in inputs if name.endswith("token_type_ids")}
        return inputs | {name: torch.cat([inputs[name], own], 1) for name, own in more.items() if name in inputs}

    def require_room(self, field: str, tokens: int, *, at_least: bool = False) -> None:
        if not tokens and not at_least:
            raise Refusal(field, "the prompt has no tokens.")
        if tokens >= self.longest:
            problem = f"the prompt has {'over ' * at_least}{tokens} tokens, but {self.limit} at most {self.longest}"
            raise Refusal(field, f"{problem}, prompt and answer.", code="context_length_exceeded")

    def _require_room_for(self, field: str, text: str) -> None:
        """Tokenizing megabytes takes many seconds, so it stops once the text is known to be too long."""
        tokens = 0
        for start in range(0, len(text) - _SLICE, _SLICE):
            counted = len(self.tokenizer(text[start : start + _SLICE], verbose=False).input_ids)
            tokens += counted - 16  # a cut may add a few
            self.require_room(field, tokens, at_least=True)

    def _variables(self, request: ChatRequest) -> dict[str, Any]:
        for name in sorted(request.chat_template_kwargs.keys() & _NOT_VARIABLES - {"documents"}):
            raise unsupported("chat_template_kwargs", f"its {name}")
        effort, template = request.reasoning_effort, self.dialect.chat_template
        asked: dict[str, Any] = {}
        if effort is not None and "reasoning_effort" in template:
            asked["reasoning_effort"] = effort
        elif effort is not None and "enable_thinking" in template:
            asked["enable_thinking"] = effort not in ("none", "minimal")
        elif effort not in (None, "none") or (effort and self.dialect.thinks):
            raise unsupported("reasoning_effort", "it with this model")
        return self.variables | asked | request.chat_template_kwargs

    def _messages(self, given: list[Message]) -> list[dict[str, Any]]:
        """Many templates know no developer, and read one system message and no other."""
        messages: list[dict[str, Any]] = []
        for message in given:
            own = message.model_dump(exclude_defaults=True) | {"content": self._content(message)}
            if own["role"] == "developer" and "developer" not in self.dialect.chat_template:
                own["role"] = "system"
            for call in own.get("tool_calls", ()):
                call["type"], call["function"]["arguments"] = "function", _arguments(call["function"]["arguments"])
            if self.dialect.calls is HERMES and "tool_calls" not in self.dialect.chat_template:  # as SmolLM3's
                calls = [json.dumps(call["function"], ensure_ascii=False) for call in own.pop("tool_calls", ())]
                own["content"] += self._as_content("".join(f"{HERMES.opening}\n{c}\n{HERMES.closing}" for c in calls))
            if own["role"] == "system" and [earlier["role"] for earlier in messages[:2]] == ["system"]:
                messages[0]["content"] += self._as_content("\n\n") + own["content"]
            else:
                messages.append(own)
        return messages

    def _as_content(self, text: str) -> Any:
        return text if self.modality == Modality.LLM else [{"type": "text", "text": text}] * bool(text)

    def _content(self, message: Message) -> Any:
        if isinstance(message.content, str):
            return self._as_content(message.content)
        if all(part["type"] in _TEXT_PARTS for part in message.content):
            return self._as_content("\n".join(part["text"] for part in message.content))
        given = {"role": message.role, "content": message.content}
        parts = BaseHandler.get_processor_inputs_from_messages([given], self.modality)[0]["content"]
        if isinstance(parts, str) or len(parts) < len(message.content):
            kinds = sorted({str(part["type"]) for part in message.content} - set(_TEXT_PARTS))
            raise unsupported("messages", f"{' or '.join(kinds)} with this model")
        if not all(part.get("url", "data:").startswith("data:") for part in parts):
            raise Refusal("messages", "this server fetches no address or file for a client. Send a `data:` URL.")
        return parts


def _arguments(given: Any) -> Any:
    """Templates take a mapping."""
    try:
        return json.loads(given or "{}") if isinstance(given, str) else given
    except ValueError as error:
        raise Refusal("messages", f"a tool call's arguments are not JSON ({error}).") from None


def _unreadable(field: str, error: Exception) -> Refusal:
    return Refusal(field, f"the prompt cannot be read ({type(error).__name__}: {error}).")
