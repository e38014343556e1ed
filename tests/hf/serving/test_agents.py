"""tq-serve as a team's agents use it, on a random model whose tokens are bytes."""

import contextlib
import http.client
import json
import random
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import psutil
import pydantic
import pytest
import torch
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from prometheus_client.parser import text_string_to_metric_families
from transformers import AutoModelForCausalLM
from transformers.convert_slow_tokenizer import bytes_to_unicode

from helpers import llama_config, tiny_model
from schemas import random_schema
from servers import byte_tokenizer, running_server

KEY, OTHER_KEY = "tide-secret", "wind-secret"
FLAG = {"type": "object", "properties": {"high": {"type": "boolean"}}, "required": ["high"]}
FUNCTIONS = [{"name": name, "parameters": FLAG, "strict": True} for name in ("tide", "wind")]
QUOTE = str(byte_tokenizer().convert_tokens_to_ids('"'))
ON_TO_THE_NEXT_KEY = dict.fromkeys(map(str, byte_tokenizer().convert_tokens_to_ids(list('{":1'))), 50)
ON_TO_THE_NEXT_KEY[str(byte_tokenizer().convert_tokens_to_ids(","))] = 70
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


@pytest.fixture(scope="module", params=["batched", "in turn"])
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
    for check in (keys_and_limits, schemas, chat_calls, responses, seeds, reuse_and_metrics, choices, logprobs):
        check(server)


def keys_and_limits(server):
    hello = {"prompt": "Hello", "max_tokens": 1}
    for path, body in (("/v1/completions", hello), ("/v1/models", None), ("/metrics", None), ("/reset", {})):
        assert [send(server, path, body, key)[0] for key in (None, "tide", KEY + "s")] == [401] * 3
    assert (send(server, "/health", key=None)[0], send(server, "/v1/completions", hello, OTHER_KEY)[0]) == (200, 200)
    for path in ("/reset", "/load_model", "/v1/systemone", "/v1/audio/transcriptions", "/docs", "/openapi.json"):
        assert send(server, path, {"model": "other"})[0] == send(server, path)[0] == 404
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

    def shaped(schema, *, strict, **options):
        shape = {"type": "json_schema", "json_schema": {"name": "s", "strict": strict, "schema": schema}}
        return server.ask("Go", 30, response_format=shape, **options)

    with pytest.raises(openai.BadRequestError, match=r"response_format.*uniqueItems"):
        shaped({"type": "array", "uniqueItems": True}, strict=True, stream=True)
    crowded = {"type": "object", "properties": {f"p{nth}": {"type": "integer"} for nth in range(500)}}
    crowded["additionalProperties"] = True
    with pytest.raises(openai.BadRequestError, match="cannot be enforced"):  # which shows only within the answer
        shaped(crowded, strict=True, logit_bias=ON_TO_THE_NEXT_KEY)
    lax = shaped(crowded, strict=False, logit_bias=ON_TO_THE_NEXT_KEY).choices[0]
    assert (lax.message.content[:2], lax.finish_reason) == ('{"', "length")


def chat_calls(server):
    body = {
        "messages": [{"role": "user", "content": "Go"}],
        "tools": [{"type": "function", "function": function} for function in FUNCTIONS],
    }
    for choice, names in (
        ("required", {"tide", "wind"}),
        ({"type": "function", "function": {"name": "wind"}}, {"wind"}),
    ):
        whole = ChatCompletion.model_validate_json(
            send(server, "/v1/chat/completions", body | {"tool_choice": choice, "cache_salt": f"whole {choice}"})[1]
        )
        (call,) = whole.choices[0].message.tool_calls
        assert (call.function.name in names, whole.choices[0].finish_reason) == (True, "tool_calls")
        jsonschema.validate(json.loads(call.function.arguments), FLAG)
        streamed = body | {"tool_choice": choice, "cache_salt": str(choice), "stream_options": {"include_usage": True}}
        *chunks, done = events(server, "/v1/chat/completions", streamed)
        _, called, ended, counted = map(ChatCompletionChunk.model_validate_json, chunks)
        assert called.choices[0].delta.tool_calls[0].function.model_dump() == call.function.model_dump()
        assert (ended.choices[0].finish_reason, done) == ("tool_calls", "[DONE]")
        assert counted.usage.completion_tokens == whole.usage.completion_tokens


def responses(server):
    tools = [{"type": "function"} | function for function in FUNCTIONS]
    as_json = {"format": {"type": "json_schema", "name": "s", "strict": True, "schema": FLAG}}
    for body, kind, status in (
        ({"max_output_tokens": 9, "ignore_eos": True}, "message", "incomplete"),
        ({"text": as_json}, "message", "completed"),
        ({"tools": tools, "tool_choice": {"type": "function", "name": "tide"}}, "function_call", "completed"),
    ):
        body |= {"input": "Go", "model": server.model}
        whole = Response.model_validate_json(send(server, "/v1/responses", body)[1])
        assert ([item.type for item in whole.output], whole.status) == ([kind], status)
        streamed = list(
            map(pydantic.TypeAdapter(ResponseStreamEvent).validate_json, events(server, "/v1/responses", body))
        )
        assert [event.sequence_number for event in streamed] == list(range(len(streamed)))
        assert (streamed[-1].type, streamed[-1].response.output_text) == (f"response.{status}", whole.output_text)
        assert (
            "".join(event.delta for event in streamed if event.type == "response.output_text.delta")
            == whole.output_text
        )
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


def cached_tokens(server, key=KEY, **fields):
    _, text = send(server, "/v1/completions", {"prompt": "tide " * 120, "max_tokens": 1} | fields, key)
    return json.loads(text)["usage"]["prompt_tokens_details"]["cached_tokens"]


def metrics(server):
    families = text_string_to_metric_families(send(server, "/metrics")[1])
    return {sample.name: sample.value for family in families for sample in family.samples}


def reuse_and_metrics(server):
    before, (cold, warm, other) = metrics(server), [cached_tokens(server, key) for key in (KEY, KEY, OTHER_KEY)]
    assert (cold, warm >= 512, other) == (0, True, 0)
    after = metrics(server)
    names = ("tq_prompt_tokens_total", "tq_cached_tokens_total", "tq_time_to_first_token_seconds_count")
    assert [after[name] - before[name] for name in names] == [1800, warm, 3]
    assert after["tq_requests_waiting"] == 0 <= after["tq_pool_usage_ratio"] <= 1
    assert [cached_tokens(server, cache_salt=salt) for salt in ("ebb", "ebb", "flood")] == [0, warm, 0]


def choices(server):
    def texts(prompt, **options):
        options = {"model": server.model, "max_tokens": 6, "extra_body": {"ignore_eos": True}} | options
        whole = server.client.completions.create(prompt=prompt, **options)
        streamed = [""] * len(whole.choices)
        for chunk in server.client.completions.create(prompt=prompt, stream=True, **options):
            streamed[chunk.choices[0].index] += chunk.choices[0].text
        assert [(choice.index, choice.text) for choice in whole.choices] == list(enumerate(streamed))
        return streamed, whole.usage

    alone = [texts(prompt)[0][0] for prompt in ("ebb", "flood")]
    together, usage = texts(["ebb", "flood"], n=2)
    assert together == [alone[0], alone[0], alone[1], alone[1]] != [alone[0]] * 4
    assert (usage.prompt_tokens, usage.completion_tokens) == (8, 24)
    sampled, _ = texts("ebb", n=3, temperature=1, seed=1, max_tokens=20)
    assert (len(set(sampled)), sampled[:1]) == (3, texts("ebb", temperature=1, seed=1, max_tokens=20)[0])
    before = metrics(server)["tq_cached_tokens_total"]
    assert len(server.ask("surf " * 120, 2, n=4).choices) == 4
    assert metrics(server)["tq_cached_tokens_total"] - before >= 3 * 512  # only the first has read the prompt


def logprobs(server):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(server.model), byte_tokenizer("<tool_call>", "</tool_call>")
    noisy = {"temperature": 3, "seed": 0, "presence_penalty": 2, "logit_bias": {QUOTE: 3}, "ignore_eos": True}
    noisy["logit_bias"] |= dict.fromkeys(map(str, range(256, 264)), -100)  # so that each token is a byte
    scored = server.ask("Go", 9, logprobs=True, top_logprobs=3, extra_body=noisy).choices[0].logprobs.content
    prompt = tokenizer("user: Go<|end|>assistant: ").input_ids
    answer = tokenizer.convert_tokens_to_ids([bytes_to_unicode()[token.bytes[0]] for token in scored])
    with torch.no_grad():
        expected = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1].log_softmax(1)
    chosen = pytest.approx(expected[range(9), answer].tolist(), abs=1e-3)
    assert [token.logprob for token in scored] == chosen
    likeliest = torch.tensor([[other.logprob for other in token.top_logprobs] for token in scored])
    assert torch.allclose(likeliest, expected.topk(3).values, atol=1e-3)
    chunks = server.ask("Go", 9, logprobs=True, extra_body=noisy, stream=True)
    assert [token.logprob for chunk in chunks for token in chunk.choices[0].logprobs.content] == chosen
    body = {"model": server.model, "max_tokens": 9, "extra_body": noisy}
    assert (
        server.client.completions.create(prompt=prompt, logprobs=0, **body).choices[0].logprobs.token_logprobs == chosen
    )
    letters = noisy | {"logit_bias": dict.fromkeys(map(str, range(64, 90)), 50), "max_tokens": 9}
    response = server.client.responses.create(input="Go", include=["message.output_text.logprobs"], extra_body=letters)
    assert "".join(token.token for token in response.output[0].content[0].logprobs) == response.output_text != ""


@pytest.mark.slow
def test_a_server_that_is_told_to_stop_does_not_wait_for_a_stream(tmp_path):
    tiny_model(llama_config(vocab_size=257, max_position_embeddings=1 << 20)).save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    with (
        running_server(["--no-continuous-batching"], str(tmp_path), tmp_path) as server,
        server.ask("Go", 1_000_000, stream=True, extra_body={"ignore_eos": True}) as stream,
    ):
        next(stream)
        children = psutil.Process(server.process.pid).children()
        server.process.terminate()
        server.process.wait(60)
    assert not psutil.wait_procs(children, timeout=30)[1]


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
