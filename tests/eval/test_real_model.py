"""The demo and the examples, on models that are downloaded on first use."""

import re
import runpy
from statistics import fmean

import pytest

from helpers import ROOT
from tq_eval.inputs import prose
from tq_eval.inputs.paper import SMALL_MODEL
from tq_eval.running.costs import STOCK, Way
from tq_eval.running.models import Model
from tq_eval.running.runs import Run
from tq_eval.tasks.demo.measure import agreement_in_words, answer_of


@pytest.mark.slow
def test_the_demo_finds_the_planted_fact_in_a_third_of_the_bytes(cli):
    printed = cli("demo")
    compressed = printed.partition("TurboQuantCache, bits=4")[2]
    assert "marigold" in compressed.lower()
    assert re.search(r"back end: (numba|triton) \(fused\) in 30 of 30 layers", compressed)
    assert 3 < float(re.search(r"is (\S+) times the size", compressed)[1]) < 4
    whole, chunked, ours = (int(rise.replace(",", "")) for rise in re.findall(r"added ([\d,]+) MB", printed))
    assert ours < min(whole, chunked) / 2
    same, places = map(int, re.search(r"same token at (\d+) of (\d+)", compressed).groups())
    assert places >= same >= 0.9 * places > 5


def test_the_demo_compares_predictions_along_the_full_caches_answer(model_folder):
    prompt = list(range(2, 400))
    full = answer_of(str(model_folder), prompt, STOCK)
    coarse = answer_of(str(model_folder), prompt, Way(options={"bits": 2}), full.tokens)
    assert coarse.tokens != full.tokens
    same = (full.logits.argmax(1) == coarse.logits.argmax(1)).sum()
    assert len(full.tokens) / 2 < same < len(full.tokens)
    assert f"same token at {same} of {len(full.tokens)} places" in agreement_in_words(full.logits, coarse.logits)


def test_the_demo_refuses_bad_bits_and_a_prompt_that_does_not_fit(refusal, model_folder, tmp_path):
    assert "from 2 to 8" in refusal("demo", "--model", model_folder, "--bits", 9)
    (tmp_path / "prompt").write_text(prose.log(30))
    assert "Shorten it" in refusal("demo", "--model", model_folder, "--prompt-file", tmp_path / "prompt")


@pytest.mark.parametrize(
    ("example", "expected"),
    [
        ("quickstart", r"blue vase.*fused"),
        pytest.param("compiled", r"blue vase.*old clock.*fused", marks=pytest.mark.slow),
        pytest.param("chat", r"my dog called\?\n[^>]*Biscuit", marks=pytest.mark.slow),
        ("prefix_reuse", r"Ingrid.*Tamber"),
        ("batches", r"4821\n9377"),
        pytest.param("agent_memory", r"Osaka, the nurse repaired a bicycle.* for 6\d of 64", marks=pytest.mark.slow),
    ],
)
def test_examples(example, expected, capsys):
    runpy.run_path(str(ROOT / "examples" / f"{example}.py"))
    assert re.search(expected, capsys.readouterr().out, re.DOTALL)


def test_a_run_records_the_models_commit():
    assert re.fullmatch("[0-9a-f]{40}", Model(SMALL_MODEL).identity["revision"])


def test_a_chatml_model_finds_the_needle(cli, tmp_path):
    cli(
        "needle",
        "--haystack",
        "builtin",
        "--lengths",
        500,
        "--depths",
        40,
        "--methods",
        "turboquant",
        "--out",
        tmp_path,
    )
    assert [row["score"] for row in Run.open(tmp_path / "needle").rows()] == [1, 1]


@pytest.mark.slow
def test_the_small_model_can_answer_the_quick_questions(cli, tmp_path):
    cli("reproduce", "--quick", "--lengths", 400, "--depths", 40, "--methods", "full", "--out", tmp_path)
    scores = [row["score"] for row in Run.open(tmp_path / "longbench").rows()]
    assert len(scores) == 4
    assert min(scores) > 0


def test_kl_on_real_text_stays_under_its_ceiling(cli, tmp_path):
    ceilings = {"turboquant:4": 0.003, "turboquant:2.5": 0.035}
    shape = ("--passages", 2, "--prefill", 830, "--score", 64)
    cli("fidelity", "--text", ROOT / "LICENSE", *shape, "--methods", *ceilings, "--out", tmp_path)
    rows = Run.open(tmp_path / "fidelity").rows()
    for method, ceiling in ceilings.items():
        assert 0 < fmean(row["kl"] for row in rows if row["method"] == method) < ceiling
