"""The table and the plot of a run of lm-evaluation-harness's tasks."""

from collections.abc import Iterator

from ...report.comparison import BITS, Comparison, changed_answers, lead
from ...report.plots import Figure, quality_against_memory
from ...report.scores import Methods, grouped, mean
from ...report.table import Section
from ...running.runs import Run


def section(run: Run, methods: Methods, against: str) -> Section:
    is_bounded = all(0 <= row["score"] <= 1 for rows in methods.values() for row in rows)
    comparison = Comparison(methods, against, field="score", form="+.3f", is_bounded=is_bounded)
    tasks = grouped(methods["full"], "task")
    table = [["Method", "Bits", "Packed", *tasks, "Average", f"Against {against}"]]
    for method, rows in methods.items():
        packed = f"{sum(row['packed'] for row in rows)} of {len(rows)}"
        scores = [f"{mean(own, 'score'):.3f}" for own in (*grouped(rows, "task").values(), rows)]
        table.append([*lead(method, rows), packed, *scores, comparison.cell(method)])
    metrics = [
        ["Task", "Documents", "Metric"],
        *([task, str(len(rows)), rows[0]["metric"]] for task, rows in tasks.items()),
    ]
    packed_note = "Packed counts the documents whose score read a compressed token; the others say nothing of a method."
    details = {"Metrics": metrics} | changed_answers(methods) | comparison.every_pair()
    return Section("lm-evaluation-harness", [packed_note, BITS, comparison.note], table, details)


def plots(run: Run, methods: Methods) -> Iterator[tuple[str, Figure]]:
    yield "quality-against-memory", quality_against_memory(run, methods, "score", "mean score of the tasks")
