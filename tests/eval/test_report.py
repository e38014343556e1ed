"""Intervals, and what the report makes of a result folder."""

import csv
import json
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest

from helpers import FIXTURES
from tq_eval.inputs import paper
from tq_eval.report.scores import paired_interval


@pytest.fixture
def results(tmp_path):
    return shutil.copytree(FIXTURES / "results-v1", tmp_path / "results")


def test_the_papers_averages_are_means_of_13_tasks():
    for _, *categories, average in paper.LONGBENCH.values():
        assert np.average(categories, weights=[2, 2, 2, 3, 2, 2]) == pytest.approx(average, abs=0.011)


def test_intervals_are_paired_and_weigh_tasks_equally():
    noise = np.random.default_rng(0).normal(size=(2, 400))
    full = [{"task": "small" if nth < 100 else "large", "x": 100 * base} for nth, base in enumerate(noise[0])]
    own = [
        row | {"x": row["x"] + change + 2 * (row["task"] == "small")}
        for row, change in zip(full, noise[1], strict=True)
    ]
    low, high = paired_interval(own, full, "x")
    assert low < 1 < high
    assert high - low == pytest.approx(1.96 * (1 / 100 + 1 / 300) ** 0.5, rel=0.15)


def test_two_records_a_task_give_an_interval_of_the_right_width():
    own = [{"task": nth // 2, "x": x} for nth, x in enumerate(np.random.default_rng(0).normal(size=800))]
    low, high = paired_interval(own, [row | {"x": 0.0} for row in own], "x")
    assert high - low == pytest.approx(2 * 1.96 / 800**0.5, rel=0.1)


def test_a_version_1_folder_opens_and_model_output_stays_text(cli, results):
    hostile = "<script>alert(1)</script> | ![x](http://x) \x1b[2J $a$"
    shard = results / "needle" / "samples-0.jsonl"
    rows = [json.loads(line) for line in shard.read_text().splitlines()]
    rows = [row | {"response": hostile, "score": float(row["method"] == "full")} for row in rows]
    shard.write_text("".join(json.dumps(row) + "\n" for row in rows))
    cli("report", results)

    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda *tag: tags.append(tag), texts.append
    parser.feed((results / "report.html").read_text())
    assert hostile in texts
    assert [tag for tag, _ in tags].count("h2") == 6
    assert all(dict(fields)["src"].startswith("data:image/png") for tag, fields in tags if tag in ("img", "script"))
    markdown = (results / "report.md").read_text()
    assert r"&lt;script&gt;alert(1)&lt;/script&gt; \| !\[x\](http\://x) \\x1b\[2J \$a\$" in markdown


def test_few_or_equal_samples_give_no_narrow_interval():
    def interval(scores, **options):
        return paired_interval([{"x": x} for x in scores], [{"x": 0.0}] * len(scores), "x", **options)

    assert interval([1.0, 3.0]) == pytest.approx((2 - 12.706, 2 + 12.706), abs=0.01)
    assert interval([0.0] * 30, is_bounded=True) == pytest.approx((-3 / 30, 3 / 30), abs=0.01)  # the rule of three
    assert interval([0.5, 0.5]) is None
    assert interval([1.0], is_bounded=True) is None


def test_csv_holds_every_sample_and_no_formula(cli, results):
    shard = results / "needle" / "samples-0.jsonl"
    rows = [json.loads(line) | {"response": '=1+1,"a";b'} for line in shard.read_text().splitlines()]
    shard.write_text("".join(json.dumps(row) + "\n" for row in rows))
    cli("report", results)
    with (results / "needle-samples.csv").open(encoding="utf-8-sig", newline="") as file:
        assert [row["response"] for row in csv.DictReader(file)] == ["'" + rows[0]["response"]] * len(rows)


def test_the_papers_rows_stand_only_beside_its_own_setting(cli, results):
    file = results / "longbench" / "run.json"
    run = json.loads(file.read_text())
    first, *others = run["settings"]["tasks"]
    counts = {first: paper.LONGBENCH_RECORDS - len(others)} | dict.fromkeys(others, 1)
    own = {"model": paper.MODEL, "source": "LongBench-E", "protocol": "paper", "tasks": counts}
    own["max_length"] = paper.LONGBENCH_MAX_LENGTH

    def is_shown(**change):
        file.write_text(json.dumps(run | {"settings": run["settings"] | own | change}))
        cli("report", file.parent)
        return "| full, in the paper | 16.00 | 45.29 |" in (file.parent / "report.md").read_text()

    assert is_shown()
    assert not is_shown(protocol="official")
    assert not is_shown(source="plain LongBench")
    assert not is_shown(max_length=4000)


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("samples-0.jsonl", b"full", b"f\xffull", "samples-0.jsonl:1: not UTF-8"),
        ("samples-0.jsonl", b'"score"', b'"other"', "missing or malformed field ('score')"),
        ("run.json", b'"expected"', b'"other"', "'expected' is missing"),
        ("run.json", b'"depths"', b'"other"', "missing or malformed field ('depths')"),
    ],
)
def test_a_damaged_folder_is_one_line(refusal, results, file, old, new, message):
    path = results / "needle" / file
    path.write_bytes(path.read_bytes().replace(old, new))
    assert message in refusal("report", results)
