"""The table and the plot of a LongBench run."""

from collections.abc import Iterator

from ...inputs import paper
from ...report.cautions import tasks_that_rank_nothing
from ...report.comparison import BITS, Comparison, Range, changed_answers, lead, unchanged_answers
from ...report.looks import Looks
from ...report.plots import Figure, quality_against_memory
from ...report.scores import Methods, grouped, mean
from ...report.table import Section
from ...running.runs import Row, Run
from .data import OFFICIAL_SET
from .scores import TASKS


def _is_the_papers(run: Run) -> bool:
    settings = run.settings
    has_its_data = settings["source"] == OFFICIAL_SET and sum(settings["tasks"].values()) == paper.LONGBENCH_RECORDS
    has_its_rules = (settings["protocol"], settings["max_length"]) == ("paper", paper.LONGBENCH_MAX_LENGTH)
    return paper.is_its_model(settings["model"]) and has_its_data and has_its_rules


def section(run: Run, methods: Methods, against: str) -> Section:
    def percent(rows: list[Row]) -> str:
        return f"{100 * mean(rows, 'score'):.2f}" if rows else "-"

    compared = _is_the_papers(run)
    comparison = Comparison(methods, against, field="score", measure=Range.SCORE, form="+.2f", factor=100)
    table = [["Method", "Bits", *paper.CATEGORIES, "Average", f"Against {against}"]]
    for method, rows in methods.items():
        parts = [[row for row in rows if TASKS[row["task"]].category == name] for name in paper.CATEGORIES]
        table.append([*lead(method, rows), *map(percent, parts), percent(rows), comparison.cell(method)])
        if compared and method in paper.LONGBENCH:
            table.append([f"{method}, in the paper", *(f"{figure:.2f}" for figure in paper.LONGBENCH[method]), "-"])
    tasks, by_task = [["Task", "Records", *methods]], grouped(methods["full"], "task")
    for task, records in by_task.items():
        tasks.append([task, str(len(records)), *(percent(grouped(rows, "task")[task]) for rows in methods.values())])
    notes = [
        f"{len(methods['full'])} records of {run.settings['source']} in {len(by_task)} tasks; the full LongBench-E has "
        f"3,668 in 13. Protocol: {run.settings['protocol']}. The average is the mean of the tasks.",
        *tasks_that_rank_nothing(methods),
        BITS,
        comparison.note,
    ]
    details = {"By task": tasks, "Unchanged answers": unchanged_answers(methods)} | changed_answers(methods)
    return Section("LongBench", notes, table, details, comparison.every_pair())


def plots(run: Run, methods: Methods, looks: Looks) -> Iterator[tuple[str, Figure]]:
    label = "mean score of the tasks"
    yield (
        "quality-against-memory",
        quality_against_memory(run, methods, looks, field="score", measure=Range.SCORE, label=label),
    )
