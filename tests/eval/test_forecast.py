"""`tq-eval reproduce --dry-run`."""

import re

import pytest
import transformers

from helpers import ROOT
from tq_eval.inputs import downloads
from tq_eval.running.models import Model


def figures(text, title):
    line = re.search(f"^{title}(.*)", text, re.MULTILINE)[1]
    return [float(number.replace(",", "")) for number in re.findall(r"\b\d[\d,]*(?:\.\d+)?", line)]


@pytest.fixture
def dry_run(cli, monkeypatch, tmp_path):
    for name in ("essays", "longbench_records", "longbench_prompts"):
        monkeypatch.setattr(downloads, name, None)
    for name in ("network", "tokenizer"):
        monkeypatch.setattr(Model, name, None)
    yield lambda *flags: cli("reproduce", "--dry-run", "--out", tmp_path / "out", *flags)
    assert not (tmp_path / "out").exists()


def test_the_papers_run_is_sized_with_nothing_loaded(dry_run, monkeypatch):
    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", None)
    whole = dry_run()
    assert figures(whole, "samples:") == [(110 + 3668) * 14, 110 + 3668, 14]
    assert 16 + 13.6 < figures(whole, "peak memory:")[0] < 80  # the weights, and the longest prompt's full cache
    fewer = dry_run(*re.search(r"--methods \S+", whole)[0].split())
    assert figures(fewer, "samples:")[2] == 6
    *hours, least_saved, most_saved = figures(whole, "That takes")
    assert figures(fewer, "time:")[:2] == hours
    assert figures(whole, "time:")[:2] == pytest.approx([hours[0] + least_saved, hours[1] + most_saved], abs=0.11)


def test_the_built_in_sizes_are_those_of_the_real_config(dry_run, data):
    from_its_config = dry_run("--model", data / "model-configs" / "Llama-3.1-8B-Instruct")
    assert from_its_config.partition("\n")[2] == dry_run().partition("\n")[2]


def test_a_prompt_is_read_again_only_if_its_methods_do_not_fit_together(dry_run):
    def prefilled(length, methods):
        text = dry_run("--lengths", length, "--depths", 50, "--tasks", "trec", "--limit", 1, "--methods", methods)
        assert figures(text, "to generate:") == [(2 + methods.count(",")) * (30 + 64)]
        return figures(text, "to prefill:")[0] - 2500 * 1.4

    as_large_as_full = "snapkv:1,pyramidkv:1,streaming:1"
    assert prefilled(50_000, as_large_as_full) == 50_000
    assert prefilled(120_000, as_large_as_full) == 2 * 120_000
    assert prefilled(120_000, "kivi:2,kivi:4") == 120_000


def test_it_counts_the_gain_of_decoding_together_and_the_share_that_some_hours_allow(dry_run):
    text = dry_run("--hours", 4)
    (least, most, *_), (least_alone, most_alone) = figures(text, "time:"), figures(text, "one by one:")
    assert 2 * least < least_alone < 14 * least
    assert 2 * most < most_alone < 14 * most
    assert figures(text, "in the time:") == pytest.approx([400 / most, min(100, 400 / least)], abs=1)


def test_the_manual_gives_the_dry_runs_figures(dry_run):
    text, manual = dry_run(), " ".join((ROOT / "docs" / "evaluation.md").read_text().split())
    assert f"{figures(text, 'peak memory:')[0]} GB" in manual
    assert "{} to {} hours".format(*figures(text, "time:")) in manual


def test_a_users_own_records_are_counted(dry_run, refusal, longbench_folder):
    flags = ("--data", longbench_folder, "--lengths", 1000, "--depths", 50)
    assert figures(dry_run(*flags, "--prompts", longbench_folder / "prompts.json"), "samples:")[1] == 1 + 13 * 3
    assert "--data needs --prompts" in refusal("reproduce", "--dry-run", *flags)
