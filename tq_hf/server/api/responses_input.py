"""A request to /v1/responses, as the chat request that means the same."""

from typing import Any

from .errors import Refusal, unsupported
from .fields import MOST_MESSAGES, ChatRequest, parsed

_OWN_NAMES = {"messages": "input", "response_format": "text", "reasoning_effort": "reasoning"}
_LOGPROBS = "message.output_text.logprobs"
# Codex always lists these beside its functions. The model is free not to call them, and is not shown them.
_UNSHOWN_TOOLS = ("web_search", "namespace", "custom", "image_generation", "tool_search")


def chat_request(body: dict[str, Any]) -> ChatRequest:
    given = {name: value for name, value in body.items() if value is not None}
    for name in sorted(given.keys() & _OWN_NAMES.keys()):
        raise unsupported(name, f"it here, where it is called `{_OWN_NAMES[name]}`")
    if given.get("n", 1) != 1:
        raise unsupported("n", "it here")
    chat: dict[str, Any] = {"logprobs": True} if given.get("top_logprobs") else {}
    for name, convert in _CONVERSIONS.items():
        try:
            chat |= convert(given.pop(name)) if name in given else {}
        except (TypeError, KeyError, AttributeError) as error:
            raise Refusal(name, f"it cannot be read ({type(error).__name__}: {error}).") from None
    if not isinstance(instructions := given.pop("instructions", ""), str):
        raise Refusal("instructions", "it must be a string.")
    if instructions and chat.get("messages"):
        chat["messages"].insert(0, {"role": "system", "content": instructions})
    return parsed(given | chat, ChatRequest)


def renamed(refusal: Refusal) -> Refusal:
    """An error with the name that its field has here."""
    if refusal.field not in _OWN_NAMES:
        return refusal
    return Refusal(_OWN_NAMES[refusal.field], str(refusal).partition(": ")[2], code=refusal.code)


def _input(items: Any) -> dict[str, Any]:
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    if len(items) > MOST_MESSAGES:
        raise Refusal("input", f"it is over the limit of {MOST_MESSAGES} items.")
    if items and all(item.get("type", "").startswith("input_") for item in items):
        items = [{"role": "user", "content": items}]
    messages: list[dict[str, Any]] = []
    for item in items:
        kind = item.get("type") or "message"
        if kind == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": item["output"]})
        elif kind == "message" and item["role"] != "assistant":
            messages.append({"role": item["role"], "content": item["content"]})
        elif kind == "message":
            _turn(messages, lacking="content")["content"] = item["content"]
        elif kind == "reasoning":
            thoughts = "".join(part["text"] for part in item.get("content") or ())
            _turn(messages, lacking="reasoning_content")["reasoning_content"] = thoughts
        elif kind == "function_call":
            call = {"id": item["call_id"], "function": {"name": item["name"], "arguments": item["arguments"]}}
            _turn(messages).setdefault("tool_calls", []).append(call)
        else:
            raise unsupported("input", f"an item of the type {kind!r}")
    return {"messages": messages}


def _turn(messages: list[dict[str, Any]], *, lacking: str = "") -> dict[str, Any]:
    """The assistant's latest message if it can take another part, or else a new one."""
    if not messages or messages[-1]["role"] != "assistant" or lacking in messages[-1]:
        messages.append({"role": "assistant"})
    return messages[-1]


def _tools(tools: list[dict[str, Any]]) -> dict[str, Any]:
    functions = [tool for tool in tools if tool["type"] == "function"]
    for tool in tools:
        if tool["type"] != "function" and not (functions and tool["type"] in _UNSHOWN_TOOLS):
            raise unsupported("tools", f"a tool of the type {tool['type']!r}")
    return {"tools": list(map(_nested, functions))}


def _nested(flat: dict[str, Any], under: str = "function") -> dict[str, Any]:
    inner = {name: value for name, value in flat.items() if name != "type"}
    return flat if under in flat or not inner else {"type": flat["type"], under: inner}


def _text(text: dict[str, Any]) -> dict[str, Any]:
    _require_only("text", text, "format", "verbosity")
    return {"response_format": _nested(text.get("format") or {}, "json_schema"), "verbosity": text.get("verbosity")}


def _reasoning(reasoning: dict[str, Any]) -> dict[str, Any]:
    _require_only("reasoning", reasoning, "effort", "summary")  # it is sent whole, in place of a summary
    return {"reasoning_effort": reasoning.get("effort")}


def _include(names: list[str]) -> dict[str, Any]:
    others = [name for name in names if name != _LOGPROBS]
    return {"include": others} | ({"logprobs": True} if _LOGPROBS in names else {})


def _require_only(field: str, given: dict[str, Any], *names: str) -> None:
    for name, value in given.items():
        if value is not None and name not in names:
            raise unsupported(field, f"its {name}")


_CONVERSIONS: dict[str, Any] = {
    "input": _input,
    "tools": _tools,
    "tool_choice": lambda choice: {"tool_choice": choice if isinstance(choice, str) else _nested(choice)},
    "text": _text,
    "include": _include,
    "reasoning": _reasoning,
}
