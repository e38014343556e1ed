"""From a request's messages or text to the model's inputs."""

import inspect
from typing import Any

import torch
from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase
from transformers.cli.serving.utils import Modality

from .dialects import Dialect
from .errors import Refusal, unsupported
from .fields import ChatRequest
from .messages import MessageWriter
from .quoting import Quoter

_SLICE = 1 << 17  # characters that are tokenized at a time, to see whether a long text can fit
_MALFORMED = (TypeError, KeyError, AttributeError, IndexError, UnicodeError, TemplateError)
_NOT_VARIABLES = {*inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters, "processor_kwargs"}


class Prompter:
    """Inputs are what `generate` takes. The prompt must be shorter than `longest`."""

    def __init__(self, engine: Any, dialect: Dialect, variables: dict[str, Any], *, longest: int, limit: str) -> None:
        self.processor, self.modality, self.dialect = engine.processor, engine.modality, dialect
        self.tokenizer = getattr(self.processor, "tokenizer", self.processor)
        self.variables, self.longest, self.limit = variables, longest, limit
        self.quoter = Quoter(self.processor, dialect.chat_template)
        self.writer = MessageWriter(dialect, self.modality, self.quoter)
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
        try:
            tools = self.quoter.quoted(tools)
            options = {"add_generation_prompt": True, "tools": tools or None} | self._variables(request)
            messages = self.writer.messages(request.messages, tools)
            text = self.processor.apply_chat_template(messages, tokenize=False, **options)
            self._require_room_for("messages", text)
            if not all(tool["function"]["name"] in text for tool in tools):
                raise unsupported("tools", "it with this model's template, which would not show them to the model")
            if any(
                part["type"] == "video"
                for message in messages
                if isinstance(message["content"], list)
                for part in message["content"]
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
        return inputs | {name: torch.cat([inputs[name], added], 1) for name, added in more.items() if name in inputs}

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
        return self.variables | asked | self.quoter.quoted(request.chat_template_kwargs)


def _unreadable(field: str, error: Exception) -> Refusal:
    return Refusal(field, f"the prompt cannot be read ({type(error).__name__}: {error}).")
