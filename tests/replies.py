"""The server's API with no model behind it: from a request to a job, and from given text to a reply."""

import asyncio
import json
from types import SimpleNamespace

from transformers import AutoConfig, GenerationConfig
from transformers.cli.serving.utils import Modality

from servers import byte_tokenizer
from tq_hf.server.api import fields, gate
from tq_hf.server.api.completions import ChatReply
from tq_hf.server.api.preparing import Preparer
from tq_hf.server.jobs import Capacity


def template_with(call, *, tools="{{ tools | tojson }}", check=""):
    """It shows the tools, and writes each call `c` of a message `m` as given."""
    calls = "{% for c in m.tool_calls or [] %}{% set c = c.function %}" + call + "{% endfor %}"
    return tools + "{% for m in messages %}" + check + "{{ m.role }}:\n{{ m.content }}" + calls + "<|end|>{% endfor %}"


_XML_ELEMENTS = (
    "{% for key, value in c.arguments.items() %}<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}"
)
XML_TEMPLATE = template_with("<tool_call>\n<function={{ c.name }}>\n" + _XML_ELEMENTS + "</function>\n</tool_call>")
GEMMA4_TEMPLATE = template_with('<|tool_call>call:{{ c.name }}{port:<|"|>{{ c.arguments.port }}<|"|>}<tool_call|>')


def preparer_of(tokenizer, model_type="llama", modality=Modality.LLM):
    """The tokenizer may be a processor."""
    engine = SimpleNamespace(processor=tokenizer, modality=modality, model_config=AutoConfig.for_model(model_type))
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
    engine.generation_config = GenerationConfig(eos_token_id=tokenizer.eos_token_id)
    gate._client.set(("", None))
    return Preparer(engine, Capacity(None, len(tokenizer)), max_model_len=None, variables={})


def preparer(dialect="hermes", modality=Modality.LLM):
    markers = {"hermes tokens": ("<tool_call>", "</tool_call>", "<think>", "</think>")}.get(dialect, ())
    tokenizer, model_type = byte_tokenizer(*markers), "llama"
    if dialect == "llama":
        tokenizer.add_special_tokens({"additional_special_tokens": ["<|python_tag|>"]})
        tokenizer.chat_template = tokenizer.chat_template.replace("<tool_call>", "<|start_header_id|>")
    elif dialect == "xml":
        tokenizer.chat_template, model_type = XML_TEMPLATE, "qwen3_moe"
    elif dialect == "gemma4":
        tokenizer.chat_template, model_type = GEMMA4_TEMPLATE, "gemma4"
    else:
        tokenizer.chat_template += "<think>" if dialect == "thinking" else "{# <think> #}"
    return preparer_of(tokenizer, model_type, modality)


def prepared(preparer, **body):
    return preparer.chat(fields.parsed({"messages": [{"role": "user", "content": "Go"}]} | body, fields.ChatRequest))


def saying(preparer, tokens):
    """Its model gives these tokens, and then ends."""

    async def send(method, args, streamer):
        for token in [*tokens, preparer.prompter.tokenizer.eos_token_id][: args[0].max_new_tokens]:
            streamer.put_token(token)

    preparer.engine._send_request = send
    return preparer


def reply(dialect, text, **body):
    """The reasoning, content, calls and finish reason, if the model writes this text."""
    api = preparer(dialect)
    answer = prepared(saying(api, api.engine.processor(text).input_ids), **body)
    (choice,) = asyncio.run(ChatReply(answer, model="m", includes_usage=False).whole())["choices"]
    message = choice["message"]
    functions = [call["function"] for call in message.get("tool_calls", ())]
    calls = [(function["name"], json.loads(function["arguments"])) for function in functions]
    return message.get("reasoning_content"), message["content"], calls, choice["finish_reason"]
