"""What the tasks' plots share."""

from typing import Any

from matplotlib.figure import Figure

from ..running.methods import FULL, Name
from ..running.runs import Run
from .scores import Methods, mean, paired_interval

MARKERS = "osD^vP*X<>"


def literal(text: str) -> str:
    return text.replace("$", r"\$")  # two of them would open a formula


def panels_of(rows: int, columns: int, width: float, height: float) -> tuple[Figure, Any]:
    figure = Figure((width * columns, height * rows), dpi=110, layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False).flatten()


def quality_against_memory(run: Run, methods: Methods, field: str, label: str) -> Figure:
    """A curve for each family of methods. Bars are the 95% intervals of the difference from the full cache."""
    figure, (axes,) = panels_of(1, 1, 9, 4.8)
    families: dict[str, list[str]] = {}
    for method in sorted(methods.keys() - {FULL}, key=lambda method: mean(methods[method], "bits")):
        families.setdefault(Name.parse(method).family, []).append(method)
    for nth, family in enumerate(dict.fromkeys(Name.parse(method).family for method in methods if method != FULL)):
        own = [methods[method] for method in families[family]]
        intervals = [paired_interval(rows, methods[FULL], field, field == "score") or (0, 0) for rows in own]
        axes.errorbar(
            [mean(rows, "bits") for rows in own],
            [mean(rows, field) for rows in own],
            yerr=[(high - low) / 2 for low, high in intervals],
            marker=MARKERS[(nth + nth // len(MARKERS)) % len(MARKERS)],  # colours repeat after ten
            capsize=2,
            elinewidth=0.7,
            label=literal(family),
        )
    if field == "score":
        axes.axhline(mean(methods[FULL], field), color="grey", linestyle="--", label="full, 16 bits")
    elif positive := [quality for rows in methods.values() if (quality := mean(rows, field)) > 0]:
        axes.set_yscale("log")
        axes.set_ylim(min(positive) / 3, max(positive) * 3)
    axes.set(xlabel="bits a value held, exact tokens included", ylabel=label, title=literal(run.settings["model"]))
    axes.grid(alpha=0.3)
    if families:
        figure.legend(loc="outside right center", fontsize=8)
    return figure
