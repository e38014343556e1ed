"""The runner of `make gpu-check`."""

import sys

import pytest

import gpu_check
from helpers import ROOT, run_python
from tq_eval.bench.command import PARTS as TIMINGS


def python(script):
    return [sys.executable, "-c", script]


def test_a_part_that_overruns_is_stopped_and_keeps_what_it_wrote(tmp_path):
    commands = [python("import time; print('so far'); time.sleep(600)"), python("print('never')")]
    assert gpu_check.run_part(commands, tmp_path / "log", limit_seconds=3) == "stopped"
    assert (tmp_path / "log").read_text() == "so far\n"


def test_a_failure_is_reported_and_the_rest_still_runs(tmp_path):
    assert gpu_check.run_part([python("exit(1)"), python("print('timed')")], tmp_path / "log", 60) == "failed"
    assert (tmp_path / "log").read_text() == "timed\n"


def test_every_timing_is_in_one_part():
    assert sorted(timing for part in gpu_check.PARTS.values() for timing in part.timings) == sorted(TIMINGS)


@pytest.mark.slow
def test_every_gpu_test_is_in_one_part(monkeypatch):
    def collected(*arguments):
        return [
            line for line in run_python("-m", "pytest", "--collect-only", "-q", *arguments).split("\n") if "::" in line
        ]

    monkeypatch.chdir(ROOT)
    in_parts = [test for part in gpu_check.PARTS.values() if part.tests for test in collected(*part.tests)]
    assert sorted(in_parts) == sorted(collected("tests/kernels", "tests/hf", "-k", "triton or gpu"))
