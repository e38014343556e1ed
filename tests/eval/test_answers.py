"""Models that think, models whose weights are quantized, and tasks that rank nothing."""

import json
import shutil

import pytest
import torch
import transformers

from tq_eval.report.cautions import tasks_that_rank_nothing
from tq_eval.running.answering import Continuation, Stopping
from tq_eval.running.models import Model
from tq_eval.running.runs import Run
from tq_eval.running.weights import weight_bytes

SWITCHED = "{{ messages[0].content }}{% if enable_thinking is false %} briefly{% endif %}"


@pytest.mark.parametrize(
    ("template", "plain", "thinking"),
    [(SWITCHED, "Hi briefly", "Hi"), ("{{ messages[0].content }}<think>", "Hi<think>\n</think>\n\n", "Hi<think>")],
)
def test_a_template_thinks_only_when_asked(model_folder, template, plain, thinking):
    model = Model(str(model_folder))
    model.tokenizer.chat_template = template
    assert model.decode(model.encode_chat("Hi")) == plain
    assert model.decode(model.with_thinking(True).encode_chat("Hi")) == thinking


def test_a_thought_is_no_part_of_the_answer_and_does_not_use_its_tokens(model_folder):
    model = Model(str(model_folder), thinks=True)
    answer = model.encode("the nets and the lamps were counted twice", special=False)
    spoken = [*model.encode("<think>one\ntwo\nthree</think>\n\n", special=False), *answer, model.newline]
    continuation = Continuation(model, Stopping(len(answer) + 1, {model.newline}), may_think=True)
    for token in spoken:
        assert not continuation.has_ended
        continuation.choose(torch.eye(500)[[token]])
    assert (continuation.has_ended, continuation.is_cut_off) == (True, False)
    assert model.decode(continuation.tokens) == "the nets and the lamps were counted twice\n"


def test_a_folder_from_before_the_flag_resumes_with_its_own_prompts(model_folder, longbench_folder, cli, tmp_path):
    folder = shutil.copytree(model_folder, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(SWITCHED)
    inputs = ("--data", longbench_folder, "--prompts", longbench_folder / "prompts.json", "--tasks", "hotpotqa")
    common = ("longbench", "--model", folder, *inputs, "--methods", "kivi:2", "--out")
    cli(*common, tmp_path / "plain")
    cli(*common, tmp_path / "old", "--thinking")
    old = tmp_path / "old" / "longbench"
    expected = Run.open(old).rows()
    assert expected != Run.open(tmp_path / "plain" / "longbench").rows()
    record = json.loads((old / "run.json").read_text())
    del record["settings"]["thinking"], record["settings"]["ratio"]
    (old / "run.json").write_text(json.dumps(record))
    (old / "samples-0.jsonl").write_text("".join((old / "samples-0.jsonl").read_text().splitlines(True)[:2]))
    cli(*common, old.parent)
    assert [row["response"] for row in Run.open(old).rows()] == [row["response"] for row in expected]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"response": " "}, "empty"),
        ({"cut_off": True}, "cut off at the limit"),
        ({"response": "<think>Well", "cut_off": True}, "Pass --thinking"),
        ({"score": 0.0}, "all wrong"),
    ],
)
def test_a_task_on_which_the_full_cache_fails_is_flagged(fields, cause):
    sound = {"task": "trec", "response": "Place", "score": 1.0, "cut_off": False}
    (line,) = tasks_that_rank_nothing({"full": [sound, *[sound | {"task": "lcc"} | fields] * 2]})
    assert "lcc" in line
    assert cause in line


def test_a_checkpoint_with_quantized_weights_runs_and_is_sized(model_folder, tokenizer, cli, tmp_path):
    settings = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    network = transformers.AutoModelForCausalLM.from_pretrained(model_folder, quantization_config=settings)
    network.save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    grid = ("--haystack", "builtin", "--lengths", 600, "--depths", 50, "--out", tmp_path)
    cli("needle", "--model", tmp_path / "model", *grid, "--ratio", 0.5, "--methods", "turboquant,kivi,snapkv")
    assert [row["prompt_bits"] <= 8 for row in Run.open(tmp_path / "needle").rows()] == [False, True, True, True]
    stored = (tmp_path / "model" / "model.safetensors").stat().st_size
    assert weight_bytes(Model(str(tmp_path / "model")).config, torch.float32) == pytest.approx(stored, rel=0.1)
