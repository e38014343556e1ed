"""That the benchmark runs and measures the right things. No test here looks at a speed."""

import json
from xml.etree import ElementTree

import pytest
import torch

from helpers import run_python
from tq_eval.bench.meters import peak_bytes, require_close


def test_the_benchmark_runs_without_any_extra(tmp_path):
    script = """
import sys
sys.modules.update(dict.fromkeys(["accelerate", "datasets", "faiss", "matplotlib", "optimum", "rouge"]))
from tq_eval.cli import main
main(["bench", "--quick", "--out", sys.argv[1]])
"""
    run_python("-c", script, tmp_path)
    results = {
        (row["case"], row["contender"]): row for row in json.loads((tmp_path / "bench.json").read_text())["results"]
    }
    assert set(results["layer step, 1 × 2,000", "ours, 2.5 bits"]["ratios"]) == {"DynamicCache", "best dense"}
    assert results["layer peak memory, 1 × 2,000", "ours, 4 bits"]["ratios"]["DynamicCache"] > 2
    assert len(ElementTree.parse(tmp_path / "bench.svg").findall("{*}path")) == len(results)


def test_the_peak_counts_what_is_held_and_what_is_passing_but_not_the_preparation():
    def ones(megabytes):
        return torch.ones(megabytes * 250_000, device="cuda" if torch.cuda.is_available() else "cpu")

    peak = peak_bytes(lambda: ones(50)[:1_000_000].clone(), lambda held: ones(6).sum())
    assert peak == pytest.approx(10e6, rel=0.05)


@pytest.mark.parametrize("wrong", [1.1, torch.nan])
def test_a_wrong_kernel_is_not_timed(wrong):
    with pytest.raises(AssertionError, match="will not be timed"):
        require_close("kernel", torch.full((4,), wrong), torch.ones(4), 0.02)
