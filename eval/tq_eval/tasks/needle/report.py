"""The table and the plots of a needle run."""

from collections.abc import Iterator

import numpy as np

from ...inputs import paper
from ...report.cautions import tasks_that_rank_nothing
from ...report.comparison import BITS, Comparison, Range, changed_answers, lead
from ...report.looks import Looks, literal
from ...report.plots import Figure, panels_of, quality_against_memory
from ...report.scores import Methods, mean, size_field
from ...report.table import Section
from ...running.runs import Run

_COMMON_WORDS = 4 / 11  # the score of an answer with only "a", "and", "in" and "on"


def _is_the_papers(run: Run) -> bool:
    settings = run.settings
    has_its_range = (settings["lengths"][0], settings["lengths"][-1]) == paper.NEEDLE_LENGTHS
    has_its_data = settings["needles"] is None and settings.get("essays", False) and len(settings["depths"]) >= 10
    return paper.is_its_model(settings["model"]) and has_its_range and has_its_data


def section(run: Run, methods: Methods, against: str) -> Section:
    needles, comparison = (
        run.settings["needles"],
        Comparison(methods, against, field="score", measure=Range.SCORE, form="+.3f"),
    )
    table = [["Method", "Bits", "Recall", f"Against {against}"]]
    table += [
        [*lead(method, rows), f"{mean(rows, 'score'):.3f}", comparison.cell(method)] for method, rows in methods.items()
    ]
    if _is_the_papers(run):
        table[0].append("In the paper")
        for line, method in zip(table[1:], methods, strict=True):
            line.append(str(paper.NEEDLE.get(method, "-")))
    lengths, depths = run.settings["lengths"], run.settings["depths"]
    grid = f"{len(lengths)} lengths from {lengths[0]:,} to {lengths[-1]:,} tokens, by {len(depths)} depths."
    title = "Needle in a haystack" if needles is None else f"One of {needles} needles"
    cautions = tasks_that_rank_nothing(methods, name="the needle", wrong_up_to=_COMMON_WORDS)
    return Section(
        title, [grid, *cautions, BITS, comparison.note], table, changed_answers(methods), comparison.every_pair()
    )


def plots(run: Run, methods: Methods, looks: Looks) -> Iterator[tuple[str, Figure]]:
    yield "heat-maps", _heat_maps(run, methods, looks)
    figure = quality_against_memory(run, methods, looks, field="score", measure=Range.SCORE, label="recall")
    yield "quality-against-memory", figure


def _heat_maps(run: Run, methods: Methods, looks: Looks) -> Figure:
    lengths, depths = run.settings["lengths"], run.settings["depths"]
    columns = min(4, len(methods))
    figure, panels = panels_of(-(-len(methods) // columns), columns, 3.3, 2.7)
    for axes, (method, rows) in zip(panels, methods.items(), strict=False):
        scores = np.full((len(depths), len(lengths)), np.nan)
        for row in rows:
            scores[depths.index(row["depth"]), lengths.index(row["length"])] = row["score"]
        image = axes.imshow(scores, vmin=0, vmax=1, cmap="RdYlBu", aspect="auto")
        name = literal(looks.label(method))
        axes.set_title(f"{name}\n{mean(rows, 'score'):.3f} at {mean(rows, size_field(run)):.2f} bits", fontsize=10)
        axes.set_xticks(range(len(lengths)), [f"{length / 1000:.3g}k" for length in lengths], fontsize=7)
        axes.set_yticks(range(len(depths)), [f"{depth:g}%" for depth in depths], fontsize=7)
    for axes in panels[len(methods) :]:
        axes.set_visible(False)
    figure.colorbar(image, ax=panels, label="recall", shrink=0.6)
    figure.supxlabel("tokens")
    figure.supylabel("depth of the needle")
    return figure
