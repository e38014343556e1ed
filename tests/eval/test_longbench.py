import functools
import hashlib
import http.server
import json
import shutil
import threading
import zipfile

import datasets
import huggingface_hub.constants
import pytest

from tq_eval.inputs import downloads
from tq_eval.inputs.errors import UserError
from tq_eval.inputs.files import read_records
from tq_eval.running.models import Model
from tq_eval.running.runs import Run
from tq_eval.tasks.longbench.data import load_records
from tq_eval.tasks.longbench.measure import Rules
from tq_eval.tasks.longbench.scores import TASKS, score_row


@pytest.mark.parametrize("task", TASKS)
def test_every_official_row_score_is_matched(data, task):
    rows = list(read_records(data / "longbench-scored" / f"{task}.jsonl", {}))
    assert len(rows) == 60
    assert [score_row(task, row["pred"], row) for row in rows] == pytest.approx(
        [row["score"] for row in rows], abs=1e-6
    )


def test_the_score_command_gives_the_official_averages(data, cli):
    official = json.loads((data / "longbench-scored" / "scores.json").read_text())
    scores = json.loads(cli("score", data / "longbench-scored", "--json"))
    assert scores == {
        task: {name: result[name] for name in ("overall", "buckets")} for task, result in official.items()
    }


def test_real_records_load_with_the_official_lengths(data):
    records = load_records(None, data / "longbench", data / "longbench-config" / "dataset2prompt.json", None)
    assert (records.source, sum(map(len, records.by_task.values()))) == ("plain LongBench", 177)
    lengths = json.loads((data / "longbench-config" / "dataset2maxlen.json").read_text())
    assert all(task.new_tokens == lengths[name] for name, task in TASKS.items())


@pytest.mark.parametrize(
    ("task", "prediction", "gold", "score"),
    [
        ("qasper", "The Cat, sat!", "a cat ran", 0.5),
        ("qasper", "the", "a", 0),
        ("gov_report", "a b. ", "a b", 0.8),
        ("gov_report", "...", "a b", 0),
        ("triviaqa", "\n\nParis\nRome", "paris", 1),
        ("passage_count", "07 or 7", "7", 0.5),
        ("passage_retrieval_en", "Paragraph 12", "Paragraph 12", 1),
        ("lcc", "\n# note\nx = 1", "x = 2", 0.8),
    ],
)
def test_each_metric(task, prediction, gold, score):
    assert score_row(task, prediction, {"answers": [gold]}) == pytest.approx(score, abs=1e-6)


def test_records_as_people_save_them(longbench_folder):
    load = functools.partial(load_records, ["qasper"], longbench_folder, longbench_folder / "prompts.json", None)
    clean, file = load(), longbench_folder / "qasper_e.jsonl"
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n\r\n"))
    file.rename(longbench_folder / "qasper_e.JSONL")
    assert load() == clean
    assert clean.by_task["qasper"][0]["prompt"].endswith("\u2028{input}\nQ: Who?")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"{broken", "not valid JSON"),
        (b'{"context": "", "input": ""}', "'answers' is missing"),
        (b'{"context": "", "input": "", "answers": ["a"], "length": NaN}', "'length' must be"),
        (b"\xe9", "not UTF-8"),
    ],
)
def test_a_bad_record_is_named_by_file_and_line(longbench_folder, refusal, line, message):
    with (longbench_folder / "lcc_e.jsonl").open("ab") as file:
        file.write(line)
    assert f"lcc_e.jsonl:4: {message}" in refusal("longbench", "--data", longbench_folder, "--model", "never loaded")


@pytest.mark.parametrize(
    ("template", "message"), [("{context} {question}", "has the field {question}"), ("{context}", "has no {input}")]
)
def test_a_template_that_would_not_ask_the_question_is_refused(longbench_folder, refusal, template, message):
    (longbench_folder / "prompts.json").write_text(json.dumps({"qasper": template}))
    inputs = ("--data", longbench_folder, "--prompts", longbench_folder / "prompts.json", "--tasks", "qasper")
    assert message in refusal("longbench", *inputs, "--model", "never loaded")


def test_prompts_lose_their_middle_and_get_one_bos(model_folder):
    model, text = Model(str(model_folder)), "Start. " + "the pilot counted the nets " * 200 + "End."
    for protocol, task, is_chat in (
        ("official", "qasper", True),
        ("official", "trec", False),
        ("paper", "qasper", False),
    ):
        tokens = Rules(protocol, 100).prompt(model, task, text)
        assert tokens.count(0) == 1
        assert 95 < len(tokens) < 120
        assert model.decode(tokens).startswith("User: Start." if is_chat else "Start.")
        assert model.decode(tokens).endswith("End. Model:" if is_chat else "End.")
    assert Rules("paper", 100).prediction("\n a b  c\nd") == "a b"
    assert Rules("official", 100).prediction("\n a b  c\nd") == "\n a b  c\nd"


@pytest.fixture
def served(tmp_path, monkeypatch):
    """A local server in place of GitHub, and empty download caches."""
    (tmp_path / "site").mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "site")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(downloads, "GITHUB", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(datasets.config, "DOWNLOADED_DATASETS_PATH", tmp_path / "downloads")
        monkeypatch.setattr(datasets.config, "EXTRACTED_DATASETS_PATH", tmp_path / "extracted")
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        yield tmp_path / "site"
        server.shutdown()


def test_the_default_download_checks_the_hubs_archive_and_caches_it(longbench_folder, served, tmp_path, monkeypatch):
    snapshot = tmp_path / "hub" / "datasets--zai-org--LongBench" / "snapshots" / downloads.LONGBENCH_REVISION
    snapshot.mkdir(parents=True)
    with zipfile.ZipFile(snapshot / "data.zip", "w") as archive:
        for file in longbench_folder.glob("*.jsonl"):
            archive.write(file, f"data/{file.name}")
            archive.writestr(f"data/{file.name.replace('_e.jsonl', '.jsonl')}", "the plain set, which must not be read")
    (served / downloads._PROMPTS).parent.mkdir(parents=True)
    shutil.copy(longbench_folder / "prompts.json", served / downloads._PROMPTS)
    for name, file in (("ARCHIVE", snapshot / "data.zip"), ("PROMPTS", longbench_folder / "prompts.json")):
        with pytest.raises(UserError, match="does not have the published SHA-256"):
            load_records(None, None, None, 2)
        monkeypatch.setattr(downloads, f"{name}_SHA256", hashlib.sha256(file.read_bytes()).hexdigest())
    expected = load_records(None, longbench_folder, longbench_folder / "prompts.json", 2)
    assert load_records(None, None, None, 2) == expected
    (served / downloads._PROMPTS).unlink()
    assert load_records(None, None, None, 2) == expected


def test_the_published_hash_is_that_of_the_real_templates(data):
    real = (data / "longbench-config" / "dataset2prompt.json").read_bytes()
    assert hashlib.sha256(real).hexdigest() == downloads.PROMPTS_SHA256


def test_the_default_haystack_is_the_49_essays_in_name_order(data, served):
    shutil.copytree(data / "paul-graham-essays", served / downloads._ESSAYS, copy_function=shutil.copyfile)
    expected = [file.read_bytes() for file in sorted((data / "paul-graham-essays").iterdir())]
    assert [file.read_bytes() for file in downloads.essays()] == expected


@pytest.mark.parametrize(("command", "way_out"), [("longbench", "--data"), ("needle", "--haystack builtin")])
def test_a_failed_download_names_the_way_out(served, refusal, command, way_out):
    assert way_out in refusal(command)


def test_a_run_exports_predictions_that_score_the_same(model_folder, longbench_folder, tmp_path, cli):
    inputs = ("--data", longbench_folder, "--prompts", longbench_folder / "prompts.json", "--tasks", "lcc,hotpotqa")
    cli("longbench", "--model", model_folder, *inputs, "--limit", 2, "--methods", "kivi:2", "--out", tmp_path)
    rows = [row for row in Run.open(tmp_path / "longbench").rows() if (row["method"], row["task"]) == ("kivi:2", "lcc")]
    scores = json.loads(cli("score", tmp_path / "longbench" / "predictions" / "kivi-2", "--json"))
    assert scores["lcc"]["overall"] == pytest.approx(50 * sum(row["score"] for row in rows))
    assert scores["lcc"]["overall"] > 0
