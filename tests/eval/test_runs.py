"""The tasks end to end on a tiny model: resuming, sharding, growing and refusals."""

import random
import shutil
import signal
import subprocess
import sys
import time
from unittest.mock import Mock

import pytest
import torch
import transformers
from huggingface_hub.errors import GatedRepoError

from helpers import child_environment, cudnn_allowances, run_python
from tq_eval.cli import main
from tq_eval.inputs import paper, prose
from tq_eval.report.scores import mean
from tq_eval.running.models import Model
from tq_eval.running.runs import Run
from tq_eval.tasks.fidelity import measure as fidelity
from tq_eval.tasks.needle import measure as needle
from tq_eval.tasks.profile import measure as profiling
from tq_hf import TurboQuantCache


@pytest.fixture
def hunt(model_folder):
    """Arguments of a small needle run; the result folder goes last."""
    grid = ("--lengths", "500", "5000", "--depths", "0,50,100", "--methods", "turboquant:4", "snapkv:0.5")
    return ("needle", "--model", str(model_folder), "--haystack", "builtin", *grid, "--out")


@pytest.mark.slow
def test_sharded_and_killed_runs_equal_a_clean_one(hunt, cli, tmp_path):
    cli(*hunt, tmp_path / "clean")
    clean = Run.open(tmp_path / "clean" / "needle")
    assert (len(clean.rows()), clean.settings["lengths"]) == (18, [500, 1024])

    launch = ("--multi_gpu", "--num_processes", 2, "--main_process_port", 0)  # the flag only means "use torchrun"
    run_python("-m", "accelerate.commands.launch", *launch, "-m", "tq_eval", *hunt, tmp_path / "sharded")
    shards = sorted((tmp_path / "sharded" / "needle").glob("samples-*"))
    assert [len(shard.read_bytes().splitlines()) for shard in shards] == [9, 9]
    assert Run.open(shards[0].parent).rows() == clean.rows()

    shard = tmp_path / "killed" / "needle" / "samples-0.jsonl"
    with subprocess.Popen(
        [sys.executable, "-m", "tq_eval", *hunt, tmp_path / "killed"], env=child_environment()
    ) as child:
        while child.poll() is None and not (shard.exists() and shard.read_bytes().count(b"\n") >= 2):
            time.sleep(0.005)
        child.kill()
    assert child.returncode == -signal.SIGKILL
    shard.write_bytes(shard.read_bytes()[:-20])  # as if the kill came in mid-write
    assert "Unfinished" in (cli("report", shard.parent) and (shard.parent / "report.md").read_text())
    cli(*hunt, tmp_path / "killed")
    assert Run.open(shard.parent).rows() == clean.rows()
    assert len(shard.read_bytes().splitlines()) == 18


def test_other_settings_in_the_same_folder_are_refused(hunt, cli, refusal, tmp_path):
    cli(*hunt, tmp_path, "--depths", 0, "--lengths", 400)
    assert "holds a run with seed=0, not 1" in refusal(*hunt, tmp_path, "--depths", 0, "--lengths", 400, "--seed", 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (("--methods", "turbo:4"), "unknown. Use full, turboquant"),
        (("--methods", "kivi:3"), "2 or 4 bits"),
        (("--methods", "absent:build"), "No module named 'absent'"),
        (("--methods", ".x:f"), "unknown. Use full, turboquant"),
        (("--methods", "kivi:4:sink=4"), "has no option 'sink'"),
        (("--methods", "kivi:4:sinks=-1"), "sinks must be an integer"),
        (("--haystack", "absent.txt"), "absent.txt: no such file"),
        (("--model", "/absent/model"), "Cannot load the model"),
        (("--needles", "100"), "do not fit"),
    ],
)
def test_bad_input_is_one_line_and_starts_nothing(hunt, refusal, tmp_path, change, message):
    assert message in refusal(*hunt, tmp_path / "out", *change)
    assert not (tmp_path / "out").exists()


def test_a_folder_grows_by_a_method_and_runs_only_that(hunt, cli, tmp_path, capsys):
    small = (*hunt, tmp_path, "--depths", 0, "--lengths", 400, "--methods")
    shard = tmp_path / "needle" / "samples-0.jsonl"
    cli(*small, "kivi:2")
    before = shard.read_bytes()
    table = cli(*small, "fp8")
    assert all(method in table for method in ("full", "kivi:2", "fp8"))
    assert shard.read_bytes().removeprefix(before).count(b"\n") == 1
    main(list(map(str, (*small, "fp8"))))
    assert "Nothing is left to run" in capsys.readouterr().err


def test_a_changed_model_or_function_is_noticed(hunt, model_folder, cli, refusal, tmp_path, monkeypatch):
    model = shutil.copytree(model_folder, tmp_path / "model")
    (tmp_path / "inner.py").write_text(
        "from transformers import DynamicCache\ndef build(config): return DynamicCache()"
    )
    (tmp_path / "outer.py").write_text("from inner import build")
    monkeypatch.syspath_prepend(tmp_path)
    small = (*hunt, tmp_path, "--model", model, "--depths", 0, "--lengths", 400, "--methods", "outer:build")
    cli(*small)
    moved = shutil.copytree(model, tmp_path / "moved")
    cli(*(moved if argument == model else argument for argument in small))
    with (tmp_path / "inner.py").open("a") as file:
        file.write("\nSCALE = 2")
    assert "The source or a file of outer:build has changed" in refusal(*small)
    weights = model / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    assert "The model's files have changed" in refusal(*small)


def test_one_model_over_several_gpus_is_refused_under_several_processes(hunt, refusal, tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "--device-map" in refusal(*hunt, tmp_path, "--device-map", "auto")


def test_a_haystack_folder_is_read_whatever_the_case_of_its_names(tmp_path):
    (tmp_path / "a.txt").write_text("First.")
    (tmp_path / "B.TXT").write_text("Second.")
    assert all(word in str(needle.read_haystack(str(tmp_path))) for word in ("First.", "Second."))


def test_the_profile_command_saves_draws_and_compares(model_folder, cli, tmp_path):
    printed = cli("profile", "--model", model_folder, "--out", tmp_path / "tiny.profile", "--bits", 3)
    *_, advice = lines = printed.splitlines()
    first = next(number for number, line in enumerate(lines) if " without " in line)
    without, with_it = (line.split() for line in lines[first : first + 2])
    assert advice.startswith("The smallest cache that reaches it: TurboQuantCache(model, bits=")
    assert min(float(lines[-5].split()[-1]), float(lines[-4].split()[-2])) < 0.005
    assert (without[:2], with_it[0]) == (["3", "without"], "with")
    plain_bits, plain_kl, profiled_bits, profiled_kl = map(float, (without[2], without[-1], with_it[1], with_it[-2]))
    assert 0 < profiled_kl < plain_kl
    assert profiled_bits == pytest.approx(plain_bits, rel=0.1)
    assert (tmp_path / "tiny.profile.png").read_bytes().startswith(b"\x89PNG")
    assert TurboQuantCache(Model(str(model_folder)).config, profile=tmp_path / "tiny.profile").get_seq_length() == 0


def test_scoring_a_page_at_once_equals_scoring_it_token_by_token(model_folder):
    model, method = Model(str(model_folder)), "turboquant:2.5"
    passage = model.encode(prose.log(20))[: profiling.passage_length(400) + 1]
    shape = fidelity.Shape(passages=1, prefill=len(passage) - 129, score=128, batch_size=1)
    *_, (_, _, stepped) = fidelity.measure_passages(model, ["full", method], torch.tensor([passage]), shape, seed=0)
    assert stepped["kl"] > 0
    assert profiling.losses(model, [method], {"log": [passage[:-1]]})[method].kl == pytest.approx(
        stepped["kl"], rel=0.01
    )


def test_a_gated_model_says_how_to_get_in(refusal, monkeypatch):
    def gated(*arguments, **options):
        raise OSError("gated") from GatedRepoError("401", response=Mock(headers={}))

    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", gated)
    assert f"{paper.MODEL} is gated" in refusal("reproduce")


@pytest.mark.parametrize("depth", [0, 44, 100])
def test_the_needle_follows_a_period_at_its_depth(model_folder, depth):
    model, hunt = Model(str(model_folder)), needle.make_hunt(None, depth, None)
    prompt = needle.build_prompt(model, model.encode(prose.log(3), special=False), 2000, hunt)
    before, after = model.decode(prompt).split("<book> ")[1].split(" </book>")[0].split(hunt.needles[0][1])
    assert 1800 < len(prompt) < 2000
    assert 100 * len(before) / len(before + after) == pytest.approx(depth, abs=2)
    assert depth != 44 or before.endswith(".")
    assert (hunt.score(needle.ANSWER.upper()), hunt.score("a sandwich")) == (1, 2 / 11)


def test_only_the_asked_needle_scores(model_folder):
    model, hunt = Model(str(model_folder)), needle.make_hunt(5, 50, random.Random(0))
    text = model.decode(needle.build_prompt(model, model.encode(prose.log(3), special=False), 1000, hunt))
    assert all(text.count(sentence) == 1 for _, sentence in hunt.needles)
    assert [hunt.score(sentence) for _, sentence in hunt.needles] == [1, 0, 0, 0, 0]


def test_fidelity_orders_the_methods_and_takes_a_users_own(model_folder, cli, tmp_path, monkeypatch):
    (tmp_path / "text").write_text(prose.log(20))
    (tmp_path / "mine.py").write_text("import tq_hf\nbuild = tq_hf.TurboQuantCache")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    methods = ["full", "mine:build:bits=8", "turboquant:4", "turboquant:2"]
    shape = ("--passages", 2, "--prefill", 300, "--score", 8, "--chunk", 128, "--padding", 5)
    cli("fidelity", "--model", model_folder, "--text", "text", "--methods", *methods, *shape)
    rows = Run.open(tmp_path / "results" / "fidelity").rows()
    kl, bits = (
        [mean([row for row in rows if row["method"] == one], field) for one in methods] for field in ("kl", "bits")
    )
    assert 0 == kl[0] < kl[1] < kl[2] / 10 < kl[3] / 20
    assert 16 == bits[0] > bits[1] > bits[2] > bits[3]


@pytest.mark.slow
def test_reproduce_runs_on_a_shrunken_llama_3_1(data, tokenizer, cli, tmp_path):
    config = transformers.AutoConfig.from_pretrained(data / "model-configs" / "Llama-3.1-8B-Instruct")
    config.update({"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 64, "vocab_size": 500})
    config.update({"num_attention_heads": 4, "num_key_value_heads": 1, "bos_token_id": 0, "eos_token_id": 1})
    folder = tmp_path / "Llama-3.1-8B-Instruct"
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    inputs = ("--data", data / "longbench", "--prompts", data / "longbench-config" / "dataset2prompt.json")
    sizes = (
        "--tasks",
        "hotpotqa,trec,passage_count",
        "--limit",
        1,
        "--max-length",
        400,
        "--lengths",
        600,
        "--depths",
        50,
    )
    cli("reproduce", "--model", folder, "--haystack", data / "paul-graham-essays", *inputs, *sizes, "--out", tmp_path)
    report = (tmp_path / "report.md").read_text()
    assert "in the paper" not in report
    assert "| paper-script:2.5 |" in report
    assert "Protocol: paper" in report
    assert len(Run.open(tmp_path / "longbench").rows()) == 3 * 14  # tasks by methods


def test_quick_reproduce_needs_no_data(model_folder, cli, tmp_path):
    chosen = ("--methods", "paper:3.5", "--tasks", "passage_count")
    assert "(6 prompts by 2 methods)" in cli(
        "reproduce", "--quick", "--model", model_folder, *chosen, "--out", tmp_path
    )
    assert {row["task"] for row in Run.open(tmp_path / "longbench").rows()} == {"passage_count"}
    assert "generated stand-ins" in (tmp_path / "report.html").read_text()
    assert len(list(tmp_path.glob("*.png"))) == 3


def test_a_template_that_asks_for_the_date_gets_a_fixed_one(model_folder):
    model = Model(str(model_folder))
    model.tokenizer.chat_template = """{{ strftime_now("%d %B") }} {{ strftime_now('%Y') }} {{ messages[0].content }}"""
    assert model.decode(model.encode_chat("Hello")) == "26 July 2024 Hello"


def test_the_harness_never_gives_cudnn_an_attention(model_folder, cli, tmp_path):
    grid = ("--haystack", "builtin", "--lengths", 500, "--depths", 50, "--methods", "pyramidkv:0.25")
    with cudnn_allowances() as allowances:
        cli("needle", "--model", model_folder, *grid, "--out", tmp_path)
    assert set(allowances) == {False}


def test_fidelity_gives_each_text_and_recall_a_column(model_folder, cli, tmp_path):
    for seed, name in enumerate(("ships", "trains")):
        (tmp_path / f"{name}.txt").write_text(prose.log(40, seed))
    shape = ("--passages", 2, "--prefill", 300, "--score", 4, "--methods", "turboquant:4", "--out", tmp_path)
    table = cli("fidelity", "--model", model_folder, "--text", *tmp_path.glob("*.txt"), "--recall", *shape)
    assert all(name in table for name in ("ships", "trains", "recall", "6 passages"))
    rows = Run.open(tmp_path / "fidelity").rows()
    assert len({(row["task"], row["kl"]) for row in rows if row["method"] != "full"}) == 6


def test_long_generation_finds_where_an_answer_departs(model_folder, cli, tmp_path):
    (tmp_path / "text").write_text(prose.log(40))
    shape = ("--passages", 2, "--prefill", 400, "--max-new-tokens", 20, "--out", tmp_path)
    methods = ("streaming:8", "turboquant:2:window=999")  # the second packs nothing
    cli("generation", "--model", model_folder, "--text", tmp_path / "text", "--methods", *methods, *shape)
    rows = Run.open(tmp_path / "generation").rows()
    for full, coarse, exact in zip(rows[:2], rows[2:4], rows[4:], strict=True):
        assert (exact["departure"], exact["response"], exact["kl"] < 1e-9) == (None, full["response"], True)
        assert (coarse["departure"] is None) == (coarse["response"] == full["response"])
        assert coarse["kl"] > 1e-3
        assert full["unfinished"] == (full["tokens"] == 20)
    assert any(row["departure"] is not None for row in rows)
    cli("report", tmp_path)
    assert (tmp_path / "generation-departures.pdf").exists()
