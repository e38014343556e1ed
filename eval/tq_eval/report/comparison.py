"""Cells that compare methods, for any task's table."""

import itertools
from dataclasses import dataclass

from ..inputs.errors import UserError
from ..running.runs import Row
from .scores import Methods, mean, paired_interval
from .table import Table

BITS = "Bits a value are measured from the bytes held, with exact tokens included and counted at 16 bits."


def lead(method: str, rows: list[Row]) -> list[str]:
    return [method, f"{mean(rows, 'bits'):.2f}"]


@dataclass(frozen=True)
class Comparison:
    methods: Methods
    against: str
    field: str
    form: str
    factor: int = 1
    is_bounded: bool = True

    def __post_init__(self) -> None:
        if self.against not in self.methods:
            raise UserError(f"--against {self.against}: this run has only {', '.join(self.methods)}.")

    @property
    def note(self) -> str:
        return f"Intervals are 95%, of the difference from {self.against} on the same samples, by Student's t."

    def cell(self, method: str, against: str | None = None) -> str:
        against, is_bounded = against or self.against, self.is_bounded and self.field == "score"
        interval = paired_interval(self.methods[method], self.methods[against], self.field, is_bounded)
        if method == against or interval is None:
            return "-"
        return " to ".join(f"{end * self.factor:{self.form}}" for end in interval)

    def every_pair(self) -> dict[str, Table]:
        pairs = [[first, second, self.cell(first, second)] for first, second in itertools.combinations(self.methods, 2)]
        return {"Every pair": [["Method", "Less that of", "Interval"], *pairs]} if len(pairs) > 1 else {}


def changed_answers(methods: Methods) -> dict[str, Table]:
    """For each method, the sample on which it lost most to the full cache."""
    table = [["Method", "Sample", "Its answer", "The full cache's"]]
    for method, rows in methods.items():
        own, full = min(zip(rows, methods["full"], strict=True), key=lambda pair: pair[0]["score"] - pair[1]["score"])
        if own["score"] < full["score"]:
            table.append([method, own["sample"], own["response"][:300], full["response"][:300]])
    return {"Largest losses": table} if len(table) > 1 else {}
