"""Means over a run's samples, and their uncertainty."""

from collections import defaultdict
from statistics import fmean

import numpy as np

from ..runs import Row, Run

_RESAMPLES = 4000


def grouped(rows: list[Row], field: str) -> dict[str, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[row.get(field, "")].append(row)
    return dict(groups)


def by_method(run: Run) -> dict[str, list[Row]]:
    """The samples that every method has finished, in the same order for each."""
    rows = run.rows()
    shared = {sample for sample, own in grouped(rows, "sample").items() if len(own) == len(run.settings["methods"])}
    return grouped([row for row in rows if row["sample"] in shared], "method")


def mean(rows: list[Row], field: str) -> float:
    """Where rows have tasks, each task counts equally."""
    return fmean(fmean(row[field] for row in own) for own in grouped(rows, "task").values())


def paired_interval(rows: list[Row], reference: list[Row], field: str) -> tuple[float, float]:
    """A 95% bootstrap interval of the difference in `mean`, resampling whole pairs within each task."""
    differences = [row | {field: row[field] - other[field]} for row, other in zip(rows, reference, strict=True)]
    rng = np.random.default_rng(0)
    # Drawing all n of a task's n samples would understate its variance by (n - 1) / n.
    means = [
        rng.choice([row[field] for row in own], (_RESAMPLES, max(1, len(own) - 1))).mean(1)
        for own in grouped(differences, "task").values()
    ]
    low, high = np.percentile(np.mean(means, 0), (2.5, 97.5))
    return float(low), float(high)
