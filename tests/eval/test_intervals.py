"""That intervals stay in range, and cover the truth about 95 times in 100."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tq_eval.report import intervals
from tq_eval.report.comparison import Comparison, Range

SCORES = st.sampled_from([0.0, 1.0]) | st.floats(0, 1)


def tasks_of(values):
    return st.lists(st.lists(values, min_size=1, max_size=9), min_size=1, max_size=4).filter(
        lambda tasks: not intervals.is_too_small(tasks)
    )


@settings(max_examples=100, deadline=None, derandomize=True)
@given(tasks_of(SCORES), tasks_of(st.floats(-1, 1) | SCORES), tasks_of(st.floats(1e-12, 1e3)))
def test_no_interval_leaves_its_range_or_its_mean(scores, differences, divergences):
    for of, tasks, lowest, highest in (
        (intervals.of_score, scores, 0, 1),
        (intervals.of_score_difference, differences, -1, 1),
        (intervals.of_positive, divergences, 1e-300, 1e300),
    ):
        (low, high), mean = of(tasks), np.mean([np.mean(task) for task in tasks])
        assert lowest <= low <= high <= highest
        assert low - 1e-9 <= mean <= high + 1e-9


def flips(chance, size):
    return chance.choice([-1.0, 0.0, 1.0], size, p=[0.25, 0.7, 0.05])


def unlike_texts(chance, size):
    levels = np.geomspace(1, 10, size[0])[:, None]
    return chance.lognormal(0, 0.5, size) * levels / levels.mean()


CASES = {  # the interval, a sample of a size, and the truth
    "recall": (intervals.of_score, lambda chance, size: chance.binomial(1, 0.7, size), 0.7),
    "changed recall": (intervals.of_score_difference, flips, -0.2),
    "changed F1": (intervals.of_score_difference, lambda chance, size: flips(chance, size) * chance.random(size), -0.1),
    "KL": (intervals.of_positive, lambda chance, size: chance.lognormal(-6, 0.5, size), np.exp(-6 + 0.125)),
    "KL of unlike texts": (intervals.of_positive, unlike_texts, np.exp(0.125)),
    "unbounded": (intervals.of_unbounded, lambda chance, size: chance.normal(3, 2, size), 3),
}


@pytest.mark.parametrize("size", [(1, 6), (3, 2), (1, 8), (11, 2), (1, 110)], ids=str)  # tasks, and samples of each
@pytest.mark.parametrize("case", CASES)
def test_coverage(case, size):
    (of, draw, truth), chance = CASES[case], np.random.default_rng(0)
    found = [of(draw(chance, size).astype(float).tolist()) for _ in range(1500)]
    coverage = np.mean([low <= truth <= high for low, high in found])
    assert coverage >= 0.91
    assert coverage <= 0.985 or np.prod(size) < 30  # a few bounded scores cannot rule out a rare, large change


def test_tasks_weigh_equally():
    noise = np.random.default_rng(0).normal(size=400)
    low, high = intervals.of_unbounded([(noise[:100] + 2).tolist(), noise[100:].tolist()])
    assert low < 1 < high
    assert high - low == pytest.approx(1.96 * (1 / 100 + 1 / 300) ** 0.5, rel=0.15)


@pytest.mark.parametrize(
    ("measure", "scores", "other", "cell"),
    [
        (Range.SCORE, [0.5, 1, 0], [0.5, 1, 0], "the same on all 3"),
        (Range.SCORE, [0, 1, 0], [1, 1, 0], "too few samples (3)"),
        (Range.SCORE, [0] * 6, [1] * 6, "-1 to -0.28"),
        (Range.POSITIVE, [1e-4] * 5 + [1], [0] * 6, "0.013 to 2.2"),
        (Range.POSITIVE, [1, 2, 3, 4, 5], [2, 4, 6, 8, 10], "0.5× to 0.5×"),
        (Range.POSITIVE, [-1e-17] * 5, [0] * 5, "none above rounding"),
    ],
)
def test_cells(measure, scores, other, cell):
    methods = {"own": [{"x": x} for x in scores], "full": [{"x": x} for x in other]}
    assert Comparison(methods, "full", field="x", measure=measure, form=".2g").cell("own") == cell
