"""lm-evaluation-harness's tasks, from local task files."""

import json

import pytest
import torch

from tq_eval import prose
from tq_eval.models import Model
from tq_eval.runs import Run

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
    for name, own in KINDS.items():
        task = {"task": name, "dataset_path": "json", "dataset_kwargs": source, "test_split": "test"}
        (tmp_path / f"{name}.yaml").write_text(json.dumps(task | {"doc_to_text": "{{text}}"} | own))
    return ("lm-eval", "--model", model_folder, "--include-path", tmp_path, "--out", tmp_path / "out")


def test_every_kind_of_request_reads_packed_tokens_and_reaches_the_report(harness, model_folder, cli, tmp_path):
    cli(*harness, "--tasks", *KINDS, "--methods", "turboquant:2")
    rows = {(row["method"], row["sample"]): row for row in Run.open(tmp_path / "out" / "lm-eval").rows()}
    for kind in KINDS:
        assert [rows["turboquant:2", f"{kind}/00000{nth}"]["packed"] for nth in (0, 1)] == [True, False]
    for sample in ("choose/000000", "read/000000"):
        assert rows["turboquant:2", sample]["response"] != rows["full", sample]["response"]

    model = Model(str(model_folder))
    tokens = torch.tensor([model.encode(TEXTS[0])])
    in_one_pass = -model.network(tokens, labels=tokens).loss.item() * (tokens.shape[1] - 1)
    assert float(rows["full", "read/000000"]["response"]) == pytest.approx(in_one_pass, rel=1e-4)

    cli("report", tmp_path / "out")
    assert "| 3 of 6 |" in (tmp_path / "out" / "report.md").read_text()


def test_an_unknown_task_is_one_line(harness, refusal):
    assert "has no task 'absent'" in refusal(*harness, "--tasks", "absent")
