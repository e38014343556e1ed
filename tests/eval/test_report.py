"""Intervals, and what the report makes of a result folder."""

import csv
import json
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest

from helpers import FIXTURES
from tq_eval.inputs import paper
from tq_eval.report.comparison import unchanged_answers
from tq_eval.report.looks import Looks


@pytest.fixture
def results(tmp_path):
    return shutil.copytree(FIXTURES / "results-v1", tmp_path / "results")


def test_the_papers_averages_are_means_of_13_tasks():
    for _, *categories, average in paper.LONGBENCH.values():
        assert np.average(categories, weights=[2, 2, 2, 3, 2, 2]) == pytest.approx(average, abs=0.011)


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


HOSTILE = r"\input{x} 100% $a_b^c$ & #1 ~ [2] é ß þ 東 😀 -- <b> \\"


@pytest.fixture
def labelled(cli, results):
    shard = results / "needle" / "samples-0.jsonl"
    rows = [json.loads(line) for line in shard.read_text().splitlines()]
    rows = [row | {"response": HOSTILE * 9, "score": float(row["method"] == "full")} for row in rows]
    shard.write_text("".join(json.dumps(row) + "\n" for row in rows))
    cli("report", results, "--label", rows[-1]["method"], r"[Ours] \def $5 & $6")
    return results


def test_figures_are_also_pdf_tables_also_latex_and_pairs_only_csv(labelled, refusal):
    assert {file.stem for file in labelled.glob("*.png")} == {file.stem for file in labelled.glob("*.pdf")} != set()
    assert r"{[}Ours{]} \textbackslash{}def \$5 \& \$6 &" in (labelled / "needle.tex").read_text()
    assert r"\textbackslash{}input\{x\} 100\%" in (labelled / "needle-largest-losses.tex").read_text()
    assert "[Ours]" in (labelled / "needle-pairs.csv").read_text()
    assert "Every pair" not in (labelled / "report.md").read_text()
    assert "the report has only" in refusal("report", labelled, "--label", "turboquant:9", "Ours")


@pytest.mark.skipif(shutil.which("pdflatex") is None, reason="pdflatex is not installed")
def test_the_latex_compiles(labelled):
    done = subprocess.run(["pdflatex", "-halt-on-error", "report.tex"], cwd=labelled, capture_output=True, check=False)
    assert done.returncode == 0, done.stdout[-1500:]


def test_answers_count_as_unchanged_by_their_words_and_not_by_their_scores():
    def rows(*responses):
        return [{"sample": str(nth), "response": text, "score": 1.0} for nth, text in enumerate(responses)]

    table = unchanged_answers({"full": rows("a", "b", "c"), "one": rows("a", "b", "C"), "two": rows("b", "a", "c")})
    assert table[1:] == [["full", "3", "3"], ["one", "3", "2"], ["two", "3", "1"]]


def test_a_method_keeps_its_colour_whatever_is_beside_it():
    few, many = (
        Looks(["kivi:2"], {}),
        Looks(["fp8", "own:A", "own:B", "kivi:2", "kivi:4", "turboquant:4"], {"kivi": "KIVI"}),
    )
    assert few.of_method("kivi:2")["color"] == many.of_method("kivi:2")["color"] == many.of_method("kivi:4")["color"]
    assert len({many.of_method(method)["color"] for method in ("fp8", "own:A", "own:B", "kivi:2", "turboquant:4")}) == 5
    assert many.label("kivi:4") == "KIVI, 4"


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
    papers = {"model": paper.MODEL, "source": "LongBench-E", "protocol": "paper", "tasks": counts}
    papers["max_length"] = paper.LONGBENCH_MAX_LENGTH

    def is_shown(**change):
        file.write_text(json.dumps(run | {"settings": run["settings"] | papers | change}))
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
