"""Means over a run's samples, and their uncertainty."""

import math
from collections import defaultdict
from statistics import fmean, variance

from scipy.stats import t as student

from ..running.runs import Row, Run

Methods = dict[str, list[Row]]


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


def paired_interval(
    rows: list[Row], reference: list[Row], field: str, is_bounded: bool = False
) -> tuple[float, float] | None:
    """A 95% interval of the difference in `mean`, by Student's t with Welch's rule for several tasks.

    When all differences are equal, their spread says nothing. Scores from 0 to 1 then get the share of samples that
    could differ and still go unseen. Anything else gets no interval, nor does a single sample.
    """
    differences = [row | {field: row[field] - other[field]} for row, other in zip(rows, reference, strict=True)]
    if len(differences) < 2:
        return None
    tasks = [[row[field] for row in own] for own in grouped(differences, "task").values()]
    # A task with one record shows no spread of its own, so it borrows that of all records.
    overall = [row[field] for row in differences]
    spreads = [own if len(own) > 1 else overall for own in tasks]
    parts = [variance(spread) / len(own) / len(tasks) ** 2 for own, spread in zip(tasks, spreads, strict=True)]
    if sum(parts) > 1e-30:
        freedom = sum(parts) ** 2 / sum(
            part**2 / (len(spread) - 1) for part, spread in zip(parts, spreads, strict=True)
        )
        half = float(student.ppf(0.975, min(freedom, len(overall) - 1))) * math.sqrt(sum(parts))
    elif is_bounded:
        half = 1 - 0.05 ** (1 / len(overall))
    else:
        return None
    return mean(differences, field) - half, mean(differences, field) + half
