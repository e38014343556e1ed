"""A researcher's own caches in the harness."""

import sys

import pytest
import torch

from helpers import ROOT, llama_config, tiny_model
from tq_eval.inputs import prose
from tq_eval.running.methods import make_cache
from tq_eval.running.prefill import prefilled
from tq_eval.running.runs import Run

TWINS = ("own_caches:Plain", "own_caches:Counting", "streaming:64")


@pytest.fixture(autouse=True)
def _importable(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", [*sys.path, str(ROOT / "tests" / "eval"), str(ROOT / "examples")])
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text").write_text(prose.log(20))


def figures(folder, *fields):
    rows = Run.open(folder).rows()
    return {
        first["method"]: [[row[name] for name in fields] for row in rows if row["method"] == first["method"]]
        for first in rows
    }


def test_a_cache_that_evicts_silently_scores_as_its_twin_that_counts(model_folder, cli, tmp_path):
    common = ("--model", model_folder, "--methods", *TWINS)
    cli("fidelity", *common, "--text", "text", "--passages", 2, "--prefill", 300, "--score", 8)
    plain, counting, built_in = map(figures(tmp_path / "results" / "fidelity", "kl", "bits").get, TWINS)
    assert plain == counting
    assert plain[0] == pytest.approx(built_in[0], rel=1e-3)
    assert plain[0][1] == 16 * 64 / 308
    cli("needle", *common, "--haystack", "builtin", "--lengths", 400, "--depths", 50)
    plain, counting, built_in = map(figures(tmp_path / "results" / "needle", "response", "bits").get, TWINS)
    assert plain == counting == built_in


def test_padding_is_refused_for_a_cache_that_evicts_silently(model_folder, refusal):
    shape = ("--passages", 1, "--prefill", 300, "--score", 2, "--padding", 3)
    assert "drops tokens" in refusal(
        "fidelity", "--model", model_folder, "--text", "text", "--methods", TWINS[0], *shape
    )


def test_one_method_gets_queries_options_exact_ends_the_seed_and_the_shared_prefill():
    model, tokens, forwards = tiny_model(), torch.randint(128, (2, 200)), []
    model.register_forward_hook(lambda *arguments: forwards.append(1))
    methods = ["full", "own_caches:Noisy:bits=2:sinks=4:window=16"]
    full, noisy = next(prefilled(model, methods, 7, tokens)).readings.values()
    assert (len(forwards), noisy.cache.seed) == (1, 7)
    assert noisy.bits() == (20 * 16 + 180 * 2) / 200
    token = torch.randn(2, 2, 1, 64)
    held, exact = (reading.cache.update(token, token, 0)[0] for reading in (noisy, full))
    held = held.step.tokens[0]
    assert (held == exact).all((0, 1, 3)).tolist() == [True] * 4 + [False] * 180 + [True] * 17


def test_mistakes_in_a_method_are_named(model_folder, refusal):
    command = (
        "needle",
        "--model",
        model_folder,
        "--haystack",
        "builtin",
        "--lengths",
        400,
        "--depths",
        50,
        "--methods",
    )
    assert "has no option 'width'" in refusal(*command, "own_caches:Noisy:width=2")
    assert "needs a `compress` method" in refusal(*command, "own_caches:BaselineCache")
    assert "Broken.compress must return" in refusal(*command, "own_caches:Broken")
    assert make_cache("own_caches:Noisy:seed=3", llama_config(), seed=7).seed == 3


def test_the_examples_command_runs(model_folder, cli):
    example = (ROOT / "examples" / "own_method.py").read_text()
    command = example[example.index("tq-eval") :].partition('"""')[0].replace("\\", " ").split()[1:]
    table = cli(*command, "--model", model_folder, "--lengths", 400, "--depths", 50)
    assert len(example.splitlines()) < 30
    assert all(name in table for name in ("SmallKeys", "turboquant:2.5", "kivi:2", "snapkv:0.25"))


def test_runs_at_several_lengths_get_one_curve(model_folder, cli, tmp_path):
    for length in (200, 400):
        shape = ("--passages", 1, "--prefill", length, "--score", 2, "--out", f"runs/{length}")
        cli("fidelity", "--model", model_folder, "--text", "text", "--methods", "fp8", *shape)
    cli("report", "runs")
    assert "(fidelity-against-length-1.png)" in (tmp_path / "runs" / "report.md").read_text()
