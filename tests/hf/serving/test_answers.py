"""From a request to a job, and from given tokens to a reply, with no model."""

import json

import pytest
import torch
from transformers.cli.serving.utils import Modality

from replies import prepared, preparer, reply
from tq_hf.server.api import gate, responses_input
from tq_hf.server.api.errors import Refusal
from tq_hf.server.sampling import Sampler, Sampling, Spread, prepare_scores

PORT = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": PORT}}]
STRICT = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
CALL = '{"name": "tide", "arguments": {"port": "Oslo"}}'
MARKED, OSLO = f"<tool_call>\n{CALL}\n</tool_call>", ("tide", {"port": "Oslo"})
LLAMA_CALL = CALL.replace("arguments", "parameters")


@pytest.mark.parametrize("dialect", ["hermes", "hermes tokens"])
@pytest.mark.parametrize(
    ("text", "body", "expected"),
    [
        (f"<think>Hm.</think>\n\nI look.\n{MARKED}\n{MARKED}", {}, ("Hm.", "I look.", [OSLO] * 2, "tool_calls")),
        (f"{MARKED}{MARKED}", {"parallel_tool_calls": False}, (None, None, [OSLO], "tool_calls")),
        (f"<tool_call>{CALL}", {}, (None, None, [OSLO], "tool_calls")),
        (MARKED.replace("Oslo", "</tool_call>"), {}, (None, None, [("tide", {"port": "</tool_call>"})], "tool_calls")),
        ("<tool_call>oops</tool_call> a < b ", {}, (None, "<tool_call>oops</tool_call> a < b ", [], "stop")),
        (f"So. {MARKED}", {"stop": "Oslo"}, (None, "So.", [], "stop")),
        (f"So. {MARKED}", {"max_tokens": 30}, (None, "So.", [], "length")),
        (MARKED, {"tool_choice": "none"}, (None, MARKED, [], "stop")),
        (' {"port": "Oslo"}}', {"tool_choice": "required"}, (None, None, [OSLO], "tool_calls")),
        ("né <think> <tool", {}, (None, "né <think> <tool", [], "stop")),
    ],
)
def test_hermes_calls(dialect, text, body, expected):
    assert reply(dialect, text, tools=TOOLS, **body) == expected


@pytest.mark.parametrize(
    ("dialect", "text", "body", "expected"),
    [
        ("llama", f"<|python_tag|>{LLAMA_CALL}; {LLAMA_CALL}", {}, (None, None, [OSLO] * 2, "tool_calls")),
        ("llama", '{"name": "Ada"}', {}, (None, '{"name": "Ada"}', [], "stop")),
        ("llama", f"Use {LLAMA_CALL}", {}, (None, f"Use {LLAMA_CALL}", [], "stop")),
        ("llama", LLAMA_CALL, {"max_tokens": 30}, (None, "", [], "length")),
        ("thinking", "Hm.</think>Yes", {}, ("Hm.", "Yes", [], "stop")),
        ("thinking", f"Hm. {MARKED}\n", {}, ("Hm. ", None, [OSLO], "tool_calls")),
        ("thinking", f"Or {MARKED}?</think>No", {}, (f"Or {MARKED}?", "No", [], "stop")),
        ("thinking", f"Or {MARKED} or", {"max_tokens": 76}, (f"Or {MARKED} or"[:76], "", [], "length")),
        ("gemma4", 'So<|tool_call>call:tide{port:<|"|>Oslo<|"|>}<tool_call|>', {}, (None, "So", [OSLO], "tool_calls")),
        ("thinking", "{}", {"response_format": {"type": "json_object"}}, (None, "{}", [], "stop")),
        (
            "xml",
            "<tool_call><function=tide><parameter=port>Oslo</parameter></function></tool_call>",
            {},
            (None, None, [OSLO], "tool_calls"),
        ),
        ("xml", "So<tool_call><function=tide><parameter=port>Oslo", {"stop": "slo"}, (None, "So", [], "stop")),
    ],
)
def test_other_dialects(dialect, text, body, expected):
    assert reply(dialect, text, tools=TOOLS, **body) == expected


@pytest.mark.parametrize("dialect", ["hermes", "hermes tokens", "llama"])
def test_a_strict_tool_leaves_the_model_free_except_within_a_call(dialect):
    preparing, call = preparer(dialect), LLAMA_CALL if dialect == "llama" else MARKED

    def allows(text, **body):
        matcher = preparing.matchers.of(prepared(preparing, tools=STRICT, **body).job.grammar)
        return matcher.consume_tokens(preparing.engine.processor(text).input_ids) and matcher.is_accepting()

    assert allows("No tool: {a < b}.")
    assert allows(call)
    assert allows(f"<|python_tag|>{call}" if dialect == "llama" else f"<think>Hm</think>So:\n{call}\n{call}")
    assert not any(allows(call.replace(old, new)) for old, new in [("tide", "wind"), ('"Oslo"', "5"), ("port", "town")])
    as_json = {"response_format": {"type": "json_object"}}
    assert (allows(call, **as_json), allows('{"name": "Ada"}', **as_json), allows("Yes", **as_json)) == (
        True,
        True,
        False,
    )


def test_an_agents_history_reaches_the_template():
    preparing, text = preparer(), {"type": "input_text", "text": "Go"}
    history = [
        {"type": "message", "role": "developer", "content": [text, text]},
        {"role": "user", "content": "Tide?"},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]},
        {"type": "message", "role": "assistant", "id": "1", "content": [{"type": "output_text", "text": "I look."}]},
        {"type": "function_call", "call_id": "c", "name": "tide", "arguments": '{"port": "Oslo"}'},
        {"type": "function_call_output", "call_id": "c", "output": "High"},
    ]
    tools = [{"type": "function", **TOOLS[0]["function"]}, {"type": "web_search", "external_web_access": False}]
    codex = {"store": False, "include": ["reasoning.encrypted_content"], "reasoning": {"summary": "auto"}}
    request = responses_input.chat_request({"instructions": "Be brief", "input": history, "tools": tools} | codex)
    assert preparing.engine.processor.decode(preparing.chat(request).job.prompt) == (
        f"Use <tool_call> for {json.dumps(TOOLS)}system: Be brief\n\nGo\nGo<|end|>user: Tide?<|end|>"
        f"assistant: I look.{MARKED}<|end|>tool: High<|end|>assistant: "
    )


@pytest.mark.parametrize("url", ["http://localhost:1/cat.png", "/etc/hostname"])
def test_no_address_or_file_is_fetched_for_a_client(url):
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
    with pytest.raises(Refusal, match="fetches no address"):
        prepared(preparer(modality=Modality.VLM), messages=messages)


def test_a_huge_prompt_is_refused_from_its_first_slice():
    with pytest.raises(Refusal, match=r"has over 13\d\d\d\d tokens") as refused:
        prepared(preparer(), messages=[{"role": "user", "content": "cat " * 2_000_000}])
    assert refused.value.code == "context_length_exceeded"


def test_only_brackets_outside_strings_count_towards_the_limits():
    gate._require_modest(json.dumps({'\\"[' * 100 + "\\": ["[," * 2_000_000]}).encode())
    for body, limit in ((b"[" * 65, "64 levels"), (b'["\\\\",' + b"[]," * 700_000, "2,000,000")):
        with pytest.raises(Refusal, match=limit):
            gate._require_modest(body)


def choices(sampling, scores, count, prompt=(0,), beside=0):
    sampler, tokens = Sampler(sampling, prompt, end_tokens=[0]), list(prompt)
    others = [Sampler(Sampling(sampling.spread), prompt, [0])] * beside
    for _ in range(count):
        sampler.begin_token(tokens[-1])
        tokens.append(int(prepare_scores([*others, sampler], torch.tensor([scores] * (beside + 1)))[-1].argmax()))
    return tokens[len(prompt) :]


@pytest.mark.parametrize(
    ("spread", "weights"),
    [
        (Spread(1.0), [8, 4, 2, 1]),
        (Spread(0.5), [64, 16, 4, 1]),
        (Spread(1.0, top_k=2), [2, 1, 0, 0]),
        (Spread(1.0, top_p=0.85), [4, 2, 1, 0]),
        (Spread(1.0, min_p=0.3), [2, 1, 0, 0]),
    ],
)
def test_tokens_are_drawn_with_their_probabilities(spread, weights):
    scores = torch.tensor([8.0, 4, 2, 1]).log().repeat(4000, 1)
    drawn = prepare_scores([Sampler(Sampling(spread), [0], [])] * 4000, scores).argmax(1).bincount(minlength=4)
    assert (drawn / 4000).tolist() == pytest.approx([weight / sum(weights) for weight in weights], abs=0.025)


def test_a_seed_is_one_requests_own():
    def drawn(seed, beside):
        return choices(Sampling(Spread(1.0), seed=seed), [0.0] * 50, 20, beside=beside)

    assert drawn(1, beside=0) == drawn(1, beside=3) != drawn(2, beside=0)
    assert drawn(None, beside=0) != drawn(None, beside=0)


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        (Sampling(frequency_penalty=0.6), [0, 0, 1, 0, 1, 2]),
        (Sampling(presence_penalty=2), [0, 1, 2, 0, 0, 0]),
        (Sampling(repetition_penalty=2.2), [1, 0, 0, 0, 0, 0]),
        (Sampling(logit_bias=((2, 5.0),)), [2] * 6),
        (Sampling(min_tokens=2), [1, 1, 0, 0, 0, 0]),
    ],
)
def test_penalties_and_biases(sampling, expected):
    assert choices(sampling, [3.0, 2.0, 1.3], 6) == expected
