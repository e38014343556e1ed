"""What a long wait says."""

import logging
import threading
import time

import torch

from helpers import filled
from tq_kernels import progress, self_check
from tq_kernels.once import Once


def test_a_long_wait_says_how_far_it_is_and_a_short_one_nothing(caplog, monkeypatch):
    with progress.reporting(lambda: "quick"):
        pass
    monkeypatch.setattr(progress, "FIRST_PAUSE", 0.001)
    steps, reached_second = iter(range(1, 1000)), threading.Event()

    def activity():
        if (step := next(steps)) == 2:
            reached_second.set()
        return f"step {step}"

    with progress.reporting(activity):
        assert reached_second.wait(60)
    assert [message.partition(" (")[0] for message in caplog.messages[:2]] == ["tq-hf: step 1", "tq-hf: step 2"]
    assert {record.levelno for record in caplog.records} == {logging.WARNING}  # which shows with no logging set up


def test_slow_compiling_names_its_part(caplog, monkeypatch):
    def until_reported(*arguments, **options):
        said, deadline = len(caplog.messages), time.monotonic() + 60
        while len(caplog.messages) == said and time.monotonic() < deadline:
            time.sleep(0.001)

    monkeypatch.setattr(progress, "FIRST_PAUSE", 0.001)
    monkeypatch.setattr(self_check, "_failures", Once())
    monkeypatch.setattr(self_check, "_try_storing", until_reported)
    monkeypatch.setattr(self_check, "_try_attending", until_reported)
    filled(*torch.randn(2, 1, 2, 1, 64))
    assert "numba kernels for packing, part 1 of 2" in caplog.messages[0]
    assert "numba kernels for attention, part 2 of 2" in caplog.messages[-1]
