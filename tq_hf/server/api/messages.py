"""A request's messages, as a chat template can take them."""

import json
from typing import Any

from transformers.cli.serving.utils import BaseHandler, Modality

from .dialects import END_THINK, HERMES, THINK, XML, Dialect, as_content
from .errors import Refusal, unsupported
from .fields import Message
from .quoting import Quoter

_TEXT_PARTS = ("text", "input_text", "output_text")
_MODELS_OWN_MARKUP = (THINK, END_THINK, HERMES.opening, HERMES.closing)  # clients send it back in its messages


class MessageWriter:
    def __init__(self, dialect: Dialect, modality: Modality, quoter: Quoter) -> None:
        self.dialect, self.modality, self.quoter = dialect, modality, quoter

    def messages(self, given: list[Message], tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Many templates know no developer, and read one system message and no other. The tools are quoted already."""
        messages: list[dict[str, Any]] = []
        for message in map(self._message, given):
            if message["role"] == "system" and [earlier["role"] for earlier in messages[:2]] == ["system"]:
                messages[0]["content"] += self._as_content("\n\n") + message["content"]
            else:
                messages.append(message)
        if tools and not self.dialect.shows_tools:
            listing = "You may call these tools:\n" + "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
            if messages[0]["role"] == "system":
                messages[0]["content"] += self._as_content(f"\n\n{listing}")
            else:
                messages.insert(0, {"role": "system", "content": self._as_content(listing)})
        return messages if self.dialect.takes_several_calls else self._with_one_call_each(messages)

    def _message(self, given: Message) -> dict[str, Any]:
        message = given.model_dump(exclude_defaults=True, exclude={"content"})
        for call in message.get("tool_calls", ()):
            call["type"], call["function"]["arguments"] = "function", _arguments(call["function"]["arguments"])
        message = self.quoter.quoted(message) | {"content": self._content(given)}
        if message["role"] == "developer" and "developer" not in self.dialect.chat_template:
            message["role"] = "system"
        if self.dialect.calls is not None and not self.dialect.shows_calls and self.dialect.takes_several_calls:
            written = [self._written(call["function"]) for call in message.pop("tool_calls", ())]  # as for SmolLM3
            message["content"] += self._as_content(("" if self.dialect.calls.opening else "; ").join(written))
        return message

    def _written(self, function: dict[str, Any]) -> str:
        """A call, as the model would write it."""
        calls, name, arguments = self.dialect.calls, function["name"], function["arguments"]
        assert calls is not None
        if calls is XML:
            values = {key: value if isinstance(value, str) else json.dumps(value) for key, value in arguments.items()}
            elements = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
            body = f"<function={name}>\n{elements}</function>"
        else:
            body = json.dumps({"name": name, calls.arguments: arguments}, ensure_ascii=False)
        return f"{calls.opening}\n{body}\n{calls.closing}".strip()

    def _with_one_call_each(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """A message with several calls becomes a message for each, followed by that call's result."""
        written: list[dict[str, Any]] = []
        results: list[dict[str, Any]] = []  # that follow the message at hand
        for message in reversed(messages):
            if message["role"] == "tool":
                results.insert(0, message)
                continue
            turn: list[dict[str, Any]] = []
            for call in message.get("tool_calls", ()):
                lead = {"role": "assistant", "content": self._as_content("")} if turn else message
                turn.append(lead | {"tool_calls": [call]})
                if answers := [result for result in results if result.get("tool_call_id") in (call.get("id"), None)]:
                    turn.append(results.pop(results.index(answers[0])))
            written += reversed([*(turn or [message]), *results])
            results = []
        return results + written[::-1]

    def _as_content(self, text: str) -> Any:
        return as_content(text, self.modality)

    def _content(self, message: Message) -> Any:
        live = _MODELS_OWN_MARKUP if message.role == "assistant" else ()
        if isinstance(message.content, str):
            return self._as_content(self.quoter.quoted_text(message.content, live=live))
        if all(part["type"] in _TEXT_PARTS for part in message.content):
            text = "\n".join(part["text"] for part in message.content)
            return self._as_content(self.quoter.quoted_text(text, live=live))
        given = {"role": message.role, "content": message.content}
        parts = BaseHandler.get_processor_inputs_from_messages([given], self.modality)[0]["content"]
        if isinstance(parts, str) or len(parts) < len(message.content):
            kinds = sorted({str(part["type"]) for part in message.content} - set(_TEXT_PARTS))
            raise unsupported("messages", f"{' or '.join(kinds)} with this model")
        if not all(part.get("url", "data:").startswith("data:") for part in parts):
            raise Refusal("messages", "this server fetches no address or file for a client. Send a `data:` URL.")
        return [
            part | {"text": self.quoter.quoted_text(part["text"], live=live)} if "text" in part else part
            for part in parts
        ]


def _arguments(given: Any) -> Any:
    """Templates take a mapping."""
    try:
        return json.loads(given or "{}") if isinstance(given, str) else given
    except ValueError as error:
        raise Refusal("messages", f"a tool call's arguments are not JSON ({error}).") from None
