"""`--ratio` and `--hours`."""

import csv
import time
from collections import Counter

import pytest
import torch

from helpers import llama_config, tiny_model
from tq_eval.inputs import prose
from tq_eval.running import schedule
from tq_eval.running.prefill import prefilled
from tq_eval.running.runs import Run

SIZED = ["turboquant", "paper", "paper-prod", "paper-script", "snapkv", "pyramidkv", "streaming"]


@pytest.mark.parametrize(("tokens", "ratio"), [(1290, 0.3), (3000, 0.25)])
def test_a_ratio_gives_the_most_that_keeps_within_it(tokens, ratio):
    model = tiny_model(llama_config(layers=4, heads=4, group=1))
    (filled,) = prefilled(model, SIZED, 0, torch.randint(128, (1, tokens)), ratio=ratio)
    shares = {method: reading.bits() / 16 for method, reading in filled.readings.items()}
    assert all(0.9 * ratio <= share <= ratio for share in shares.values()), shares


def test_a_method_that_cannot_reach_a_ratio_is_marked_and_a_named_size_stays(model_folder, cli, tmp_path):
    grid = ("--haystack", "builtin", "--lengths", 900, "--depths", 50, "--out", tmp_path)
    table = cli("needle", "--model", model_folder, *grid, "--ratio", 0.15, "--methods", "kivi,snapkv,streaming:0.5")
    rows = {row["method"]: row for row in Run.open(tmp_path / "needle").rows()}
    assert (rows["kivi"]["sized_as"], rows["streaming:0.5"]["sized_as"]) == ("kivi:2", "streaming:0.5")
    assert f"{rows['kivi']['prompt_bits']:.2f}*" in table
    assert "kivi is above it on 1 of 1" in table
    assert "snapkv is" not in table


def test_any_first_cells_of_a_grid_are_balanced():
    cells = schedule.across_grid(range(11), range(10))
    assert len(set(cells)) == 110
    for count in (10, 22, 37, 60):
        for axis, size in enumerate((11, 10)):
            seen = Counter(cell[axis] for cell in cells[:count])
            assert max(seen.values()) - min(seen[place] for place in range(size)) <= 2


def test_any_first_records_cover_the_tasks_and_their_lengths():
    tasks = [[(task, length) for length in range(count)] for task, count in enumerate([100] * 12 + [3])]
    order = schedule.in_rounds(tasks)
    assert sorted(order) == [record for task in tasks for record in task]
    assert len({task for task, _ in order[:13]}) == 13
    for count in (13, 39, 100):
        lengths = [length for task, length in order[:count] if task < 12]
        assert sum(lengths) / len(lengths) == pytest.approx(50, abs=5)


def test_the_deadline_stops_a_prompt_that_is_under_way_and_leaves_models_usable():
    model, token, forwards = tiny_model(), torch.ones((1, 1), dtype=torch.long), []

    def endless_prompt():
        while True:
            forwards.append(model(token).logits.shape)
            if len(forwards) > 100_000:
                yield

    schedule.work_through([endless_prompt()], time.monotonic() + 0.2)
    assert len(forwards) < 100_000
    assert model(token).logits.shape == (1, 1, 128)


def test_a_run_that_is_out_of_time_reports_its_share_and_goes_on(
    model_folder, longbench_folder, cli, tmp_path, monkeypatch
):
    inputs = ("--data", longbench_folder, "--prompts", longbench_folder / "prompts.json", "--tasks", "hotpotqa,trec")
    common = ("longbench", "--model", model_folder, *inputs, "--methods", "kivi:2", "--out")
    cli(*common, tmp_path / "whole")
    whole, stopped = Run.open(tmp_path / "whole" / "longbench"), tmp_path / "stopped" / "longbench"

    class HourAPrompt:
        @staticmethod
        def monotonic():
            return 3600 * sum(len(file.read_text().splitlines()) for file in stopped.glob("samples-*")) / 2

    monkeypatch.setattr(schedule, "time", HourAPrompt)
    assert "2 of 6 samples (33%)" in cli(*common, stopped.parent, "--hours", 1.5)
    assert {row["task"] for row in Run.open(stopped).rows()} == {"hotpotqa", "trec"}
    assert "Unfinished" not in cli(*common, stopped.parent, "--hours", 9)
    assert Run.open(stopped).rows() == whole.rows()


def test_a_csv_file_has_numbers_in_its_numeric_columns(model_folder, cli, tmp_path):
    (tmp_path / "text").write_text(prose.log(60))
    shape = ("--text", tmp_path / "text", "--passages", 6, "--prefill", 300, "--score", 4, "--out", tmp_path)
    cli("fidelity", "--model", model_folder, *shape, "--ratio", 0.15, "--methods", "kivi,snapkv")
    cli("report", tmp_path)
    for name in ("fidelity.csv", "fidelity-pairs.csv"):
        with (tmp_path / name).open(encoding="utf-8-sig", newline="") as file:
            rows = list(csv.DictReader(file))
        numeric = [title for title in rows[0] if title not in ("Method", "Against") and not title.endswith("note")]
        numbers = [{title: float(row[title]) for title in numeric if row[title]} for row in rows]
        lows = [(row, title) for row in numbers for title in row if title.endswith(", low")]
        assert lows
        assert all(row[title] <= row[title.replace(", low", ", high")] for row, title in lows)
