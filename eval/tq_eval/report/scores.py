"""Means over a run's samples."""

from collections import defaultdict
from statistics import fmean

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
    shared = {
        sample
        for sample, of_sample in grouped(rows, "sample").items()
        if len(of_sample) == len(run.settings["methods"])
    }
    return grouped([row for row in rows if row["sample"] in shared], "method")


def mean(rows: list[Row], field: str) -> float:
    """A field's mean. Where rows have tasks, each task counts equally."""
    return fmean(fmean(row[field] for row in of_task) for of_task in grouped(rows, "task").values())


def size_field(run: Run) -> str:
    """The field of a sample by which this run's methods are compared in size."""
    return "prompt_bits" if run.settings.get("ratio") else "bits"
