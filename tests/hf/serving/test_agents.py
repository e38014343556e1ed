"""tq-serve as a team's agents use it, on a random model whose tokens are bytes."""

import contextlib
import http.client
import json
import random
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from prometheus_client.parser import text_string_to_metric_families

from helpers import llama_config, tiny_model
from schemas import random_schema
from servers import byte_tokenizer, running_server

KEY, OTHER_KEY = "tide-secret", "wind-secret"
FLAG = {"type": "object", "properties": {"high": {"type": "boolean"}}, "required": ["high"]}
FUNCTIONS = [{"name": name, "parameters": FLAG} for name in ("tide", "wind")]
MODES = {"batched": [], "in turn": ["--no-continuous-batching"], "two API servers": ["--api-server-count", "2"]}


@contextlib.contextmanager
def started(folder, mode):
    tokenizer = byte_tokenizer("<tool_call>", "</tool_call>")
    if not (folder / "model").exists():
        tokenizer.save_pretrained(folder / "model")
        config = llama_config(vocab_size=len(tokenizer) + 5, eos_token_id=tokenizer.eos_token_id)
        tiny_model(config).save_pretrained(folder / "model")
    flags = [
        "--api-key",
        KEY,
        "--api-key",
        OTHER_KEY,
        "--cache-memory",
        "20MB",
        "--prefix-folder",
        str(folder / "kept"),
    ]
    with running_server([*flags, "--enable-log-requests", *MODES[mode]], str(folder / "model"), folder, KEY) as server:
        yield server
        assert "secret" not in server.log.read_text()
        assert "Traceback" not in server.log.read_text()


@pytest.fixture(scope="module", params=["batched", pytest.param("in turn", marks=pytest.mark.slow)])
def server(request, tmp_path_factory):
    with started(tmp_path_factory.mktemp("server"), request.param) as running:
        yield running


def send(server, path, body=None, key=KEY, **options):
    with contextlib.closing(http.client.HTTPConnection("localhost", server.client.base_url.port)) as connection:
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers, **options)
        response = connection.getresponse()
        return response.status, response.read().decode()


def events(server, path, body):
    _, text = send(server, path, body | {"stream": True})
    return [line.removeprefix("data: ") for line in text.split("\n") if line.startswith("data: ")]


def test_agents(server):
    """One test, so that one worker starts one server."""
    for check in (keys_and_limits, schemas, chat_calls, responses, seeds, reuse_and_metrics):
        check(server)


def keys_and_limits(server):
    hello = {"prompt": "Hello", "max_tokens": 1}
    for path, body in (("/v1/completions", hello), ("/v1/models", None), ("/metrics", None), ("/reset", {})):
        assert [send(server, path, body, key)[0] for key in (None, "tide", KEY + "s")] == [401] * 3
    assert (send(server, "/health", key=None)[0], send(server, "/v1/completions", hello, OTHER_KEY)[0]) == (200, 200)
    assert send(server, "/reset", {})[0] == send(server, "/load_model", {"model": "other"})[0] == 404
    for body, status, limit in (
        (b" " * (33 << 20), 413, "33,554,432 bytes"),
        ([b" " * (1 << 20)] * 33, 413, "33,554,432 bytes"),  # in chunks, with no length
        (b"[" * 1000, 400, "64 levels"),
        ({"prompt": "cat " * 2_000_000}, 400, "context_length_exceeded"),
    ):
        own_status, text = send(server, "/v1/completions", body)
        assert (own_status, limit in text) == (status, True)


def schemas(server):
    def answer(seed):
        schema = random_schema(random.Random(seed))
        shape = {"type": "json_schema", "json_schema": {"name": "s", "strict": True, "schema": schema}}
        reply = server.ask(f"Seed {seed}", 2000, response_format=shape, extra_body={"temperature": 1, "seed": seed})
        jsonschema.validate(json.loads(reply.choices[0].message.content), schema)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(answer, range(16)))
    unknown = {"type": "json_schema", "json_schema": {"name": "s", "schema": {"type": "array", "uniqueItems": True}}}
    with pytest.raises(openai.BadRequestError, match=r"response_format.*uniqueItems"):
        server.ask("Go", 9, response_format=unknown, stream=True)


def chat_calls(server):
    body = {
        "messages": [{"role": "user", "content": "Go"}],
        "tools": [{"type": "function", "function": own} for own in FUNCTIONS],
    }
    for choice, names in (
        ("required", {"tide", "wind"}),
        ({"type": "function", "function": {"name": "wind"}}, {"wind"}),
    ):
        whole = ChatCompletion.model_validate_json(
            send(server, "/v1/chat/completions", body | {"tool_choice": choice})[1]
        )
        (call,) = whole.choices[0].message.tool_calls
        assert (call.function.name in names, whole.choices[0].finish_reason) == (True, "tool_calls")
        jsonschema.validate(json.loads(call.function.arguments), FLAG)
        streamed = body | {"tool_choice": choice, "stream_options": {"include_usage": True}}
        *chunks, done = events(server, "/v1/chat/completions", streamed)
        _, called, ended, counted = map(ChatCompletionChunk.model_validate_json, chunks)
        assert called.choices[0].delta.tool_calls[0].function.model_dump() == call.function.model_dump()
        assert (ended.choices[0].finish_reason, done) == ("tool_calls", "[DONE]")
        assert counted.usage.completion_tokens == whole.usage.completion_tokens


def responses(server):
    tools = [{"type": "function", "strict": True} | own for own in FUNCTIONS]
    as_json = {"format": {"type": "json_schema", "name": "s", "strict": True, "schema": FLAG}}
    for body, kind, status in (
        ({"max_output_tokens": 9, "ignore_eos": True}, "message", "incomplete"),
        ({"text": as_json}, "message", "completed"),
        ({"tools": tools, "tool_choice": {"type": "function", "name": "tide"}}, "function_call", "completed"),
    ):
        body |= {"input": "Go", "model": server.model}
        whole = Response.model_validate_json(send(server, "/v1/responses", body)[1])
        assert ([item.type for item in whole.output], whole.status) == ([kind], status)
        own = list(map(pydantic.TypeAdapter(ResponseStreamEvent).validate_json, events(server, "/v1/responses", body)))
        assert [event.sequence_number for event in own] == list(range(len(own)))
        assert (own[-1].type, own[-1].response.output_text) == (f"response.{status}", whole.output_text)
        assert "".join(event.delta for event in own if event.type == "response.output_text.delta") == whole.output_text
    with server.client.responses.stream(model=server.model, input="Go", text=as_json) as stream:
        jsonschema.validate(json.loads(stream.get_final_response().output_text), FLAG)


def seeds(server):
    def answer(seed):
        options = {"temperature": 1, "seed": seed, "presence_penalty": 0.5, "ignore_eos": True}
        return server.ask("Go", 30, extra_body=options).choices[0].message.content

    alone = [answer(1), answer(2)]
    with ThreadPoolExecutor(6) as pool:
        together = list(pool.map(answer, [1, None, 2, 1, None, 2]))
    assert together[0::3] + together[2::3] == [alone[0]] * 2 + [alone[1]] * 2
    assert len(set(together)) == 4


def cached_tokens(server, key=KEY):
    return json.loads(send(server, "/v1/completions", {"prompt": "tide " * 120, "max_tokens": 1}, key)[1])["usage"][
        "prompt_tokens_details"
    ]["cached_tokens"]


def reuse_and_metrics(server):
    def metrics():
        families = text_string_to_metric_families(send(server, "/metrics")[1])
        return {sample.name: sample.value for family in families for sample in family.samples}

    before, (cold, warm, other) = metrics(), [cached_tokens(server, key) for key in (KEY, KEY, OTHER_KEY)]
    assert (cold, warm >= 512, other) == (0, True, 0)
    after = metrics()
    names = ("tq_prompt_tokens_total", "tq_cached_tokens_total", "tq_time_to_first_token_seconds_count")
    assert [after[name] - before[name] for name in names] == [1800, warm, 3]
    assert after["tq_requests_waiting"] == 0 <= after["tq_pool_usage_ratio"] <= 1


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_a_restarted_server_finds_its_prefixes(tmp_path, mode):
    found = []
    for _ in range(2):
        with started(tmp_path, mode) as server:
            assert send(server, "/v1/models", key=None)[0] == 401
            found.append(cached_tokens(server))
    assert found[0] == 0
    assert found[1] >= 512
