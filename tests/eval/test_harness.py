"""lm-evaluation-harness's tasks, from local task files."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks.ruler.common_utils import get_tokenizer
from tokenizers.processors import TemplateProcessing

from helpers import digit_tokenizer, llama_config, tiny_model
from tq_eval.inputs import prose
from tq_eval.inputs.errors import UserError
from tq_eval.running.models import Model
from tq_eval.running.runs import Run
from tq_eval.tasks.lm_eval.measure import _tokenizers_loaded_as_asked
from tq_eval.tasks.lm_eval.requests import Asker, require_supported

KINDS = {
    "choose": {"output_type": "multiple_choice", "doc_to_choice": ["the nets", "a lamp"], "doc_to_target": 0},
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "nets",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 4},
    },
    "read": {"output_type": "loglikelihood_rolling", "doc_to_target": "{{text}}"},
}
TEXTS = [prose.log(4), "The pilot counted"]


@pytest.fixture
def harness(model_folder, tmp_path):
    (tmp_path / "texts.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    source = {"data_files": {"test": str(tmp_path / "texts.jsonl")}, "cache_dir": str(tmp_path / "cache")}
    for name, fields in KINDS.items():
        task = {"task": name, "dataset_path": "json", "dataset_kwargs": source, "test_split": "test"}
        (tmp_path / f"{name}.yaml").write_text(json.dumps(task | {"doc_to_text": "{{text}}"} | fields))
    return ("lm-eval", "--model", model_folder, "--include-path", tmp_path, "--out", tmp_path / "out")


def test_every_kind_of_request_reads_packed_tokens_and_reaches_the_report(harness, model_folder, cli, tmp_path):
    cli(*harness, "--tasks", *KINDS, "--methods", "turboquant:2")
    rows = {(row["method"], row["sample"]): row for row in Run.open(tmp_path / "out" / "lm-eval").rows()}
    for kind in KINDS:
        assert [rows["turboquant:2", f"{kind}/00000{nth}"]["packed"] for nth in (0, 1)] == [True, False]
    for sample in ("choose/000000", "read/000000"):
        assert rows["turboquant:2", sample]["response"] != rows["full", sample]["response"]

    model = Model(str(model_folder))
    tokens = torch.tensor([[model.tokenizer.bos_token_id, *model.encode(TEXTS[0])]])
    in_one_pass = -model.network(tokens, labels=tokens).loss.item() * (tokens.shape[1] - 1)
    assert float(rows["full", "read/000000"]["response"]) == pytest.approx(in_one_pass, rel=1e-4)

    cli("report", tmp_path / "out")
    assert "| 3 of 6 |" in (tmp_path / "out" / "report.md").read_text()


def test_an_unknown_task_is_one_line(harness, refusal):
    assert "has no task 'absent'" in refusal(*harness, "--tasks", "absent")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"repeats": 3}, "repeats each request"),
        ({"generation_kwargs": {"do_sample": True, "temperature": 0.7}}, "samples its answers"),
        ({"generation_kwargs": {"num_beams": 2}}, "sets num_beams"),
    ],
)
def test_a_task_that_wants_more_than_one_greedy_answer_is_refused(fields, cause):
    request = SimpleNamespace(request_type="generate_until", repeats=fields.get("repeats", 1))
    request.args = ("text", fields.get("generation_kwargs", {}))
    with pytest.raises(UserError, match=cause):
        require_supported("task", request)


GENERATION_OPTIONS = [
    {},
    {"until": "9"},
    {"until": ["", "1 "], "temperature": 0.0, "top_p": 0.5},
    {"do_sample": False, "temperature": 0.9},
    {"max_new_tokens": 5, "max_gen_toks": None},
    {"max_length": 30},
    {"repetition_penalty": 3.0},
    {"no_repeat_ngram_size": 1},
    {"min_new_tokens": 9, "eos_token_id": list(range(64))},
    {"eos_token_id": list(range(64))},
]


@pytest.mark.parametrize("start", ["none", "declared", "added"])
def test_the_full_cache_answers_as_the_harnesss_own_model_does(tmp_path, start):
    tokenizer, network = digit_tokenizer(), tiny_model(llama_config(max_position_embeddings=40))
    tokenizer.add_special_tokens({"eos_token": "127"} | ({} if start == "none" else {"bos_token": "126"}))
    if start == "added":
        tokenizer._tokenizer.post_processor = TemplateProcessing("126 $A", special_tokens=[("126", 126)])
        network.generation_config.repetition_penalty = 1.5
    tokenizer.save_pretrained(tmp_path)
    network.save_pretrained(tmp_path)
    theirs, ours = HFLM(str(tmp_path), device="cpu"), Asker(Model(str(tmp_path)), seed=0)
    short, long = (" ".join(str(3 + token * 7 % 90) for token in range(count)) for count in (9, 95))
    requests = {
        "loglikelihood_rolling": [(short,), (long,), (f"126 {short}",), ("",)],
        "loglikelihood": [(short, " 4 5"), (f"{short} ", "4"), (long, " 4 5"), ("", short), ("", f"126 {short}")],
        "generate_until": [
            (text, {"max_gen_toks": 12} | options) for options in GENERATION_OPTIONS for text in (short, f"126 {long}")
        ],
    }
    for kind, all_arguments in requests.items():
        for arguments in all_arguments:
            request = Instance(kind, {}, arguments, 0)
            (expected,) = getattr(theirs, kind)([request], disable_tqdm=True)
            value = ours.responses(request, ["full"])["full"].value
            assert value == (expected if kind == "generate_until" else pytest.approx(expected, abs=1e-3)), arguments


@pytest.mark.parametrize("is_trusted", [False, True])
def test_a_tokenizers_own_code_runs_only_if_the_user_asks(model_folder, tmp_path, monkeypatch, is_trusted):
    folder, witness = shutil.copytree(model_folder, tmp_path / "model"), tmp_path / "ran"
    (folder / "own.py").write_text(
        f"from transformers import PreTrainedTokenizerFast\nopen({str(witness)!r}, 'w').close()\n"
        "class Own(PreTrainedTokenizerFast): pass"
    )
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings["auto_map"] = {"AutoTokenizer": [None, "own.Own"]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    with _tokenizers_loaded_as_asked(Model(str(folder), trust_remote_code=is_trusted)):
        get_tokenizer(str(folder))
    assert witness.exists() == is_trusted
