"""The table and the plot of a run of lm-evaluation-harness's tasks."""

from collections.abc import Iterator

from ...report.cautions import tasks_that_rank_nothing
from ...report.comparison import BITS, Comparison, Range, changed_answers, lead
from ...report.looks import Looks
from ...report.plots import Figure, quality_against_memory
from ...report.scores import Methods, grouped, mean
from ...report.table import Section, count_of
from ...running.runs import Run


def _range_of(methods: Methods) -> Range:
    is_bounded = all(0 <= row["score"] <= 1 for rows in methods.values() for row in rows)
    return Range.SCORE if is_bounded else Range.UNBOUNDED


def section(run: Run, methods: Methods, against: str) -> Section:
    comparison = Comparison(methods, against, field="score", measure=_range_of(methods), form="+.3f")
    tasks = grouped(methods["full"], "task")
    table = [["Method", "Bits", "Packed", *tasks, "Average", f"Against {against}"]]
    for method, rows in methods.items():
        packed = count_of(sum(row["packed"] for row in rows), len(rows))
        scores = [f"{mean(part, 'score'):.3f}" for part in (*grouped(rows, "task").values(), rows)]
        table.append([*lead(method, rows), packed, *scores, comparison.cell(method)])
    metrics = [
        ["Task", "Documents", "Metric"],
        *([task, str(len(rows)), rows[0]["metric"]] for task, rows in tasks.items()),
    ]
    packed_note = "Packed counts the documents whose score read a compressed token; the others say nothing of a method."
    details = {"Metrics": metrics} | changed_answers(methods)
    notes = [*tasks_that_rank_nothing(methods), packed_note, BITS, comparison.note]
    return Section("lm-evaluation-harness", notes, table, details, comparison.every_pair())


def plots(run: Run, methods: Methods, looks: Looks) -> Iterator[tuple[str, Figure]]:
    measure, label = _range_of(methods), "mean score of the tasks"
    yield (
        "quality-against-memory",
        quality_against_memory(run, methods, looks, field="score", measure=measure, label=label),
    )
