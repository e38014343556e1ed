"""tq-serve on a tiny model, as OpenAI's clients use it and misuse it."""

import json
import random
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from helpers import digit_tokenizer, llama_config, tiny_model
from servers import running_server
from tq_hf.server.command import main

PROMPT = "5 6 7 8"
MESSAGES = [{"role": "user", "content": PROMPT}]
CHAT = {"messages": MESSAGES}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
TOOL = {"type": "function", "function": {"name": "f"}}
MISTAKES = [  # the path, the body, and what the error names
    ("chat/completions", {}, "messages"),
    ("chat/completions", {"messages": []}, "messages"),
    ("chat/completions", {"messages": [{"content": "5"}]}, "role"),
    ("chat/completions", {"messages": [{"role": "user", "content": [{"text": "5"}]}]}, "cannot be read"),
    ("chat/completions", {"messages": [{"role": "user", "content": [IMAGE]}]}, "image_url with this model"),
    ("chat/completions", {"messages": MESSAGES * 10_001}, "at most 10000"),
    ("chat/completions", CHAT | {"colour": 1}, "colour"),
    ("chat/completions", CHAT | {"temperature": -1}, "temperature"),
    ("chat/completions", CHAT | {"top_p": "high"}, "top_p"),
    ("chat/completions", CHAT | {"max_tokens": 0}, "max_tokens"),
    ("chat/completions", CHAT | {"stop": [""]}, "stop"),
    ("chat/completions", CHAT | {"cache_salt": 7}, "cache_salt"),
    ("chat/completions", CHAT | {"cache_salt": "s" * 1025}, "cache_salt"),
    ("chat/completions", CHAT | {"n": 257}, "256"),
    ("chat/completions", CHAT | {"top_logprobs": 2}, "needs `logprobs`"),
    ("chat/completions", CHAT | {"logprobs": True, "top_logprobs": 21}, "20"),
    ("chat/completions", CHAT | {"stop": list(map(str, range(65)))}, "at most 64"),
    ("chat/completions", CHAT | {"stop": "s" * 1025}, "at most 1024"),
    ("responses", {"input": PROMPT, "n": 2}, "`n`"),
    ("chat/completions", CHAT | {"logit_bias": {"128": 1}}, "logit_bias"),
    ("chat/completions", CHAT | {"frequency_penalty": 3}, "frequency_penalty"),
    ("chat/completions", CHAT | {"tools": [TOOL]}, "cannot parse"),
    ("chat/completions", CHAT | {"tool_choice": "required"}, "tool_choice"),
    ("chat/completions", CHAT | {"response_format": {"type": "json_object"}}, "response_format"),
    ("chat/completions", CHAT | {"reasoning_effort": "high"}, "reasoning_effort"),
    ("chat/completions", CHAT | {"chat_template_kwargs": {"chat_template": "5"}}, "its chat_template"),
    ("chat/completions", CHAT | {"generation_config": '{"top_k": -3}'}, "top_k"),
    ("chat/completions", CHAT | {"generation_config": '{"num_beams": 3}'}, "num_beams"),
    ("completions", {"prompt": ""}, "no tokens"),
    ("completions", {"prompt": "\ud800"}, "cannot be read"),
    ("completions", {"prompt": PROMPT, "logprobs": 21}, "20"),
    ("completions", {"prompt": "5 " * 600}, "at most 512"),
    ("completions", {"prompt": ["5"] * 129, "n": 2}, "limit of 256"),
    ("completions", {"prompt": [5, 128]}, "ids go from 0 to 127"),
    ("completions", {"prompt": PROMPT, "suffix": "9"}, "suffix"),
    ("responses", {"input": 5}, "`input`"),
    ("responses", {}, "`input`"),
    ("responses", {"input": "5 " * 600}, "`input`: the prompt has 600"),
    ("responses", {"input": PROMPT, "previous_response_id": "resp_1"}, "previous_response_id"),
    ("responses", {"input": PROMPT, "text": {"format": {"type": "yaml"}}}, "`text`"),
    ("responses", {"input": PROMPT, "tools": [{"type": "web_search"}]}, "web_search"),
    ("responses", {"input": [{"type": "item_reference", "id": "1"}]}, "item_reference"),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("model"), digit_tokenizer()
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    tokenizer.save_pretrained(folder)
    tiny_model(llama_config(max_position_embeddings=512)).save_pretrained(folder)
    return folder


def post(server, path, body):
    request = urllib.request.Request(f"{server.client.base_url}{path}", body, {"Content-Type": "application/json"})
    with pytest.raises(urllib.error.HTTPError) as refused:
        urllib.request.urlopen(request, timeout=60)
    return refused.value.code, json.loads(refused.value.read())["error"]


def make_mistake(server, path, body, named, stream):
    status, error = post(server, path, json.dumps(body | {"stream": stream}).encode())
    assert (status, error["type"], named in error["message"]) == (400, "invalid_request_error", True), (body, error)


def complete(server, prompt=PROMPT, **options):
    return server.client.completions.create(model=server.model, prompt=prompt, **{"max_tokens": 12} | options)


def test_clients_good_and_bad(folder, tmp_path):
    """One server for all of it, since starting one takes long."""
    with running_server(["--bits", "8", "--cb-num-blocks", "4"], str(folder), tmp_path) as server:
        for mistake in MISTAKES:
            make_mistake(server, *mistake, stream=False)
            make_mistake(server, *mistake, stream=True)
        assert post(server, "completions", b"{")[0] == 400
        status, error = post(server, "completions", b'{"prompt": "5", "model": "other"}')
        assert (status, error["code"]) == (404, "model_not_found")
        check_sampling(server)
        check_stops(server)
        ending = complete(server, "5 " * 500, max_tokens=100)
        assert (ending.choices[0].finish_reason, ending.usage.completion_tokens) == ("length", 12)
        check_mixed_traffic(server)


def check_sampling(server):
    model = tiny_model(llama_config(max_position_embeddings=512))
    greedy = "".join(f" {token}" for token in model.generate(torch.tensor([[5, 6, 7, 8]]), max_new_tokens=12)[0, 4:])
    neutral = {"n": 1, "frequency_penalty": 0, "logit_bias": {}}
    for options in ({}, {"temperature": 0} | neutral, {"temperature": 1e-30}, {"temperature": 2, "top_p": 1e-6}):
        assert complete(server, **options).choices[0].text == greedy
    for options in ({"temperature": 1}, {"top_p": 0.9}):
        assert len({complete(server, **options).choices[0].text for _ in range(2)}) == 2


def check_stops(server):
    whole = complete(server).choices[0].text
    stop = whole[8:14]  # it spans tokens
    expected = whole[: whole.index(stop)]
    (choice,) = complete(server, stop=stop, max_tokens=400).choices
    assert (choice.text, choice.finish_reason) == (expected, "stop")
    expected = expected.lstrip()  # a message does not continue its prompt's text
    chat = {"model": server.model, "messages": MESSAGES, "stop": ["never", stop], "max_tokens": 12}
    assert server.client.chat.completions.create(**chat).choices[0].message.content == expected
    chunks = [chunk.choices[0] for chunk in server.client.chat.completions.create(**chat, stream=True)]
    assert ("".join(chunk.delta.content or "" for chunk in chunks), chunks[-1].finish_reason) == (expected, "stop")
    assert complete(server, stop=whole[-2:] + "x").choices[0].text == whole  # what was held back still comes


def check_mixed_traffic(server):
    prompts = [
        " ".join(str(random.Random(seed).choice(range(place % 99 + 2))) for place in range(150)) for seed in range(3)
    ]
    expected = [complete(server, prompt, max_tokens=4).choices[0].text for prompt in prompts]

    def client(number):
        if number % 3 == 0:
            make_mistake(server, *MISTAKES[number // 3 % len(MISTAKES)], stream=number % 2 == 0)
        elif number % 5 == 0:
            with complete(server, "9 " * (100 + number), max_tokens=400, stream=True, temperature=1) as stream:
                next(stream)  # and hang up
        else:
            assert complete(server, prompts[number % 3], max_tokens=4).choices[0].text == expected[number % 3]

    def memory_after_a_round():
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(client, range(200)))
        root = psutil.Process(server.process.pid)
        return sum(process.memory_info().rss for process in (root, *root.children()))

    first = memory_after_a_round()
    assert memory_after_a_round() < first + (20 << 20)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--bits", "1"], "bits must be a number from 2 to 8"),
        (["--bits", "few"], "--bits"),
        (["--skip-layers", "0", "7", "--bits", "4"], "skip_layers must be an integer from -1 to 0"),
        (["--api-key", " "], "not empty"),
        (["--cache-memory", "some"], "--cache-memory must be"),
        (["--cache-memory", "1GB", "--cb-num-blocks", "4"], "Leave out --cb-num-blocks"),
        (["--prefix-folder-size", "1GB"], "needs a --prefix-folder"),
        (["--port", "high"], "--port"),
        (["--colour"], "--colour"),
        (["--compile", "--no-continuous-batching"], "--compile is not a flag that works with a compressed cache"),
        (["--decision-config=labels.json"], "--decision-config is not"),
        (["--cb-num-blocks", "4", "--no-continuous-batching"], "cannot be given with --no-continuous-batching"),
        (["--max-model-len", "9999"], "context is 512"),
        pytest.param(["--attn-implementation", "sdap"], "sdap", marks=pytest.mark.slow),  # by the model's process
    ],
)
def test_a_refusal_at_start_up_is_one_line(folder, flags, cause):
    with pytest.raises(SystemExit, match=f"^tq-serve: .*{cause}.*$"):
        main([*flags, str(folder)])
