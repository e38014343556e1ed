"""Cells that compare methods, for any task's table."""

import enum
import itertools
from dataclasses import dataclass

from ..inputs.errors import UserError
from ..running.runs import Row
from . import intervals
from .intervals import Interval, Tasks
from .scores import Methods, grouped, mean
from .table import Cell, Table

_NO_DIVERGENCE = 1e-12
BITS = "Bits a value are measured from the bytes held, with exact tokens included and counted at 16 bits."


def lead(method: str, rows: list[Row]) -> list[str]:
    return [method, f"{mean(rows, 'bits'):.2f}"]


class Range(enum.Enum):
    """The range of a measure, with how the interval of two methods is described."""

    SCORE = "of the difference from {against} on the same samples"
    UNBOUNDED = "of the difference from {against} on the same samples, by Student's t"
    POSITIVE = "of the mean, or against a method that has a KL of its own, of the ratio on the same samples"


def by_task(rows: list[Row], field: str) -> Tasks:
    return [[float(row[field]) for row in of_task] for of_task in grouped(rows, "task").values()]


def interval_of_mean(rows: list[Row], field: str, measure: Range) -> Interval | None:
    tasks = by_task(rows, field)
    if intervals.is_too_small(tasks) or (measure is Range.POSITIVE and not mean(rows, field) > _NO_DIVERGENCE):
        return None
    of = {Range.SCORE: intervals.of_score, Range.POSITIVE: intervals.of_positive}.get(measure, intervals.of_unbounded)
    return of(tasks)


@dataclass(frozen=True)
class Comparison:
    methods: Methods
    against: str
    field: str
    measure: Range
    form: str
    factor: int = 1

    def __post_init__(self) -> None:
        if self.against not in self.methods:
            raise UserError(f"--against {self.against}: this run has only {', '.join(self.methods)}.")

    @property
    def note(self) -> str:
        return f"Intervals are 95%, {self.measure.value.format(against=self.against)}."

    def cell(self, method: str, against: str | None = None) -> str:
        against = against or self.against
        scores, reference = (by_task(self.methods[name], self.field) for name in (method, against))
        count = len(self.methods[method])
        if method == against:
            return _without_interval("-", note="")
        if scores == reference:
            return _without_interval("the same on the one sample" if count == 1 else f"the same on all {count}")
        if intervals.is_too_small(scores):
            return _without_interval(f"too few samples ({count})")
        if self.measure is Range.POSITIVE:
            return self._positive_cell(method, against)
        pairs = zip(scores, reference, strict=True)
        differences = [[one - two for one, two in zip(*pair, strict=True)] for pair in pairs]
        of = intervals.of_score_difference if self.measure is Range.SCORE else intervals.of_unbounded
        return self._as_cell(of(differences), "difference")

    def _positive_cell(self, method: str, against: str) -> str:
        rows, reference = self.methods[method], self.methods[against]
        if (interval := interval_of_mean(rows, self.field, self.measure)) is None:
            return _without_interval("none above rounding")
        if not mean(reference, self.field) > _NO_DIVERGENCE:
            return self._as_cell(interval, "mean")
        low, high = intervals.of_ratio(by_task(rows, self.field), by_task(reference, self.field))
        return Cell(f"{low:.3g}× to {high:.3g}×", low=low, high=high, note="ratio")

    def _as_cell(self, interval: Interval, note: str) -> Cell:
        low, high = (end * self.factor for end in interval)
        return Cell(f"{low:{self.form}} to {high:{self.form}}", low=low, high=high, note=note)

    def every_pair(self) -> Table:
        pairs = [[later, first, self.cell(later, first)] for first, later in itertools.combinations(self.methods, 2)]
        return [["Method", "Against", "Interval"], *pairs]


def _without_interval(text: str, note: str | None = None) -> Cell:
    return Cell(text, low="", high="", note=text if note is None else note)


def unchanged_answers(methods: Methods) -> Table:
    """For each method, how many answers are the full cache's, word for word."""
    table = [["Method", "Samples", "With the full cache's answer"]]
    for method, rows in methods.items():
        same = sum(row["response"] == full["response"] for row, full in zip(rows, methods["full"], strict=True))
        table.append([method, str(len(rows)), str(same)])
    return table


def changed_answers(methods: Methods) -> dict[str, Table]:
    """For each method, the sample on which it lost most to the full cache."""
    table = [["Method", "Sample", "Its answer", "The full cache's"]]
    for method, rows in methods.items():
        row, full = min(zip(rows, methods["full"], strict=True), key=lambda pair: pair[0]["score"] - pair[1]["score"])
        if row["score"] < full["score"]:
            table.append([method, row["sample"], row["response"][:300], full["response"][:300]])
    return {"Largest losses": table} if len(table) > 1 else {}
