"""What the tasks' plots share."""

from typing import Any

from matplotlib.figure import Figure

from ..running.methods import FULL, Name
from ..running.runs import Run
from .comparison import Range, interval_of_mean
from .looks import Looks, literal
from .scores import Methods, mean, size_field


def panels_of(rows: int, columns: int, width: float, height: float) -> tuple[Figure, Any]:
    figure = Figure((width * columns, height * rows), dpi=110, layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False).flatten()


def quality_against_memory(
    run: Run, methods: Methods, looks: Looks, *, field: str, measure: Range, label: str
) -> Figure:
    """A line joins each family of methods. Bars are the 95% intervals of the means, if there are enough samples."""
    figure, (axes,) = panels_of(1, 1, 8, 4.2)
    size = size_field(run)
    points = {method: (mean(rows, size), mean(rows, field)) for method, rows in methods.items() if method != FULL}
    for method, (bits, quality) in points.items():
        look, interval = looks.of_method(method), interval_of_mean(methods[method], field, measure)
        bar = None if interval is None else [[max(0, quality - interval.low)], [max(0, interval.high - quality)]]
        axes.errorbar(bits, quality, yerr=bar, capsize=2, elinewidth=0.7, linestyle="none", **look)
        family = [other for other in points if Name.parse(other).family == Name.parse(method).family]
        if method == family[0]:
            axes.plot(*zip(*sorted(map(points.__getitem__, family)), strict=True), color=look["color"], linewidth=1)
    if measure is not Range.POSITIVE:
        full = literal(f"{looks.label(FULL)}, 16 bits")
        axes.axhline(mean(methods[FULL], field), color="grey", linestyle="--", label=full)
    elif any(quality > 0 for _, quality in points.values()):
        axes.set_yscale("log", nonpositive="mask")
    axes.set(xlabel="bits a value held, exact tokens included", ylabel=label, title=literal(run.settings["model"]))
    axes.grid(alpha=0.3)
    if points:
        figure.legend(loc="outside right center", fontsize=8)
    return figure
