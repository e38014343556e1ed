"""Each task's table."""

import math
from collections.abc import Callable

from .. import paper
from ..errors import UserError
from ..runs import Row, Run
from ..tasks.longbench_scores import TASKS
from .scores import by_method, grouped, mean, paired_interval
from .table import Section, Table

Methods = dict[str, list[Row]]
_BITS = "Bits a value are measured from the bytes held, with exact tokens included and counted at 16 bits."
_INTERVAL = "Intervals are 95%, from a bootstrap over samples paired with the full cache's."
_LOWER_BOUND, _UPPER_BOUND = 1.0, math.sqrt(3) * math.pi / 2


def bounds(bits: int) -> tuple[float, float]:
    """The paper's bounds on the MSE of a unit vector. For d × the inner-product error, the upper one is 2π higher."""
    return _LOWER_BOUND / 4**bits, _UPPER_BOUND / 4**bits


def _against_full(methods: Methods, method: str, field: str, form: str, factor: int = 1) -> str:
    if method == "full":
        return "-"
    low, high = paired_interval(methods[method], methods["full"], field)
    return f"{low * factor:{form}} to {high * factor:{form}}"


def _lead(method: str, rows: list[Row]) -> list[str]:
    return [method, f"{mean(rows, 'bits'):.2f}"]


def _changed_answers(methods: Methods) -> dict[str, Table]:
    """For each method, the sample on which it lost most to the full cache."""
    table = [["Method", "Sample", "Its answer", "The full cache's"]]
    for method, rows in methods.items():
        own, full = min(zip(rows, methods["full"], strict=True), key=lambda pair: pair[0]["score"] - pair[1]["score"])
        if own["score"] < full["score"]:
            table.append([method, own["sample"], own["response"][:300], full["response"][:300]])
    return {"Largest losses": table} if len(table) > 1 else {}


def _fidelity(run: Run, methods: Methods) -> Section:
    table = [["Method", "Bits", "KL", "KL interval", "Top-1", "Perplexity"]]
    for method, rows in methods.items():
        divergence = [f"{mean(rows, 'kl'):.5f}", _against_full(methods, method, "kl", ".5f")]
        agreement, perplexity = f"{mean(rows, 'top1'):.1%}", f"{math.exp(mean(rows, 'loss')):.2f}"
        table.append([*_lead(method, rows), *divergence, agreement, perplexity])
    shape = "{passages} passages; {prefill} tokens prefilled, then {score} scored one at a time."
    return Section("Fidelity to the full cache", [shape.format(**run.settings), _BITS, _INTERVAL], table)


def _needle(run: Run, methods: Methods) -> Section:
    needles = run.settings["needles"]
    compared = needles is None and paper.is_its_model(run.settings["model"])
    table = [["Method", "Bits", "Recall", "Against full", *["In the paper"] * compared]]
    for method, rows in methods.items():
        published = [str(paper.NEEDLE.get(method.partition(":")[0], "-"))] * compared
        recall = [f"{mean(rows, 'score'):.3f}", _against_full(methods, method, "score", "+.3f")]
        table.append([*_lead(method, rows), *recall, *published])
    lengths, depths = run.settings["lengths"], run.settings["depths"]
    grid = f"{len(lengths)} lengths from {lengths[0]:,} to {lengths[-1]:,} tokens, by {len(depths)} depths."
    title = "Needle in a haystack" if needles is None else f"One of {needles} needles"
    return Section(title, [grid, _BITS, _INTERVAL], table, _changed_answers(methods))


def _longbench(run: Run, methods: Methods) -> Section:
    def percent(rows: list[Row]) -> str:
        return f"{100 * mean(rows, 'score'):.2f}" if rows else "-"

    compared = paper.is_its_model(run.settings["model"])
    table = [["Method", "Bits", *paper.CATEGORIES, "Average", "Against full"]]
    for method, rows in methods.items():
        parts = [[row for row in rows if TASKS[row["task"]].category == name] for name in paper.CATEGORIES]
        interval = _against_full(methods, method, "score", "+.2f", 100)
        table.append([*_lead(method, rows), *map(percent, parts), percent(rows), interval])
        if compared and method in paper.LONGBENCH:
            table.append([f"{method}, in the paper", *(f"{figure:.2f}" for figure in paper.LONGBENCH[method]), "-"])
    counts = run.settings["tasks"]
    tasks = [["Task", "Records", *methods]]
    for task in grouped(methods["full"], "task"):
        tasks.append([task, str(counts[task]), *(percent(grouped(rows, "task")[task]) for rows in methods.values())])
    notes = [
        f"{sum(counts.values())} records of {run.settings['source']} in {len(counts)} tasks; the full LongBench-E has "
        f"3,668 in 13. Protocol: {run.settings['protocol']}. The average is the mean of the tasks.",
        *(_BITS, _INTERVAL),
    ]
    if min(counts.values()) < 2:
        notes.append("A task with one record adds nothing to an interval, so these are too narrow.")
    return Section("LongBench", notes, table, {"By task": tasks} | _changed_answers(methods))


def _distortion(run: Run, methods: Methods) -> Section:
    table = [
        [
            "Bits",
            "Lower bound",
            "MSE",
            "Upper bound",
            "d × IP error, mse",
            "d × IP error, prod",
            "Gain, mse",
            "Gain, prod",
        ]
    ]
    for plain, product in zip(methods["mse"], methods["prod"], strict=True):
        lowest, highest = bounds(plain["bits"])
        errors = (lowest, plain["mse"], highest, plain["product_error"], product["product_error"])
        gains = (f"{row['gain']:.3f}" for row in (plain, product))
        table.append([str(plain["bits"]), *(f"{error:.4g}" for error in errors), *gains])
    notes = [
        "{count} unit vectors of {dim} dimensions. MSE is that of TurboQuantMSE.".format(**run.settings),
        "The gain is the slope of estimated against true inner products (IP): 1 is unbiased.",
    ]
    return Section("Distortion", notes, table)


def _recall(run: Run, methods: Methods) -> Section:
    ranks = [f"1@{rank}" for rank in run.settings["ranks"]]
    table = [["Index", "Bits", "Bytes a vector", *ranks, "Build, s", "Query in a batch, ms", "Single query, ms"]]
    for row in sorted((row for rows in methods.values() for row in rows), key=lambda row: row["bits"]):
        size, recalls = f"{row['bytes'] / run.settings['count']:.1f}", (f"{recall:.3f}" for recall in row["recall"])
        times = (row["build_seconds"], 1e3 * row["batch_seconds"], 1e3 * row["single_seconds"])
        table.append([row["method"], str(row["bits"]), size, *recalls, *(f"{time:.3g}" for time in times)])
    notes = [
        "{count:,} vectors of {dim} dimensions; {queries:,} seek their nearest neighbour.".format(**run.settings),
        "Codes are of equal size; bytes also count scales, ids, codebooks and rotations.",
        f"FAISS {run.settings['faiss']} and torch both had {run.environment['threads']} threads.",
    ]
    return Section("Nearest-neighbour recall", notes, table)


_SECTIONS: dict[str, Callable[[Run, Methods], Section]] = {
    "fidelity": _fidelity,
    "needle": _needle,
    "multi-needle": _needle,
    "longbench": _longbench,
    "distortion": _distortion,
    "recall": _recall,
}


def section_of(run: Run) -> Section:
    if run.task not in _SECTIONS:
        raise UserError(f"{run.folder} holds the unknown task {run.task!r}. Upgrade tq-hf.")
    methods = by_method(run)
    try:
        section = _SECTIONS[run.task](run, methods) if methods else Section(run.task, [], [["No results yet"]])
    except (KeyError, TypeError) as error:
        raise UserError(f"{run.folder} has a missing or malformed field ({error}).") from None
    if not run.is_complete():
        section.notes.insert(
            0, f"Unfinished: {len(run.rows())} of {run.expected} results. Rerun the command to resume."
        )
    return section
