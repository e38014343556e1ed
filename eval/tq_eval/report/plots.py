"""Each task's plots."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from ..runs import Run
from .scores import by_method, grouped, mean
from .sections import Methods, bounds

_MARKERS = "osD^vP*X<>"
_QUALITY = {
    "fidelity": ("kl", "KL from the full cache (lower is better)"),
    "needle": ("score", "recall"),
    "multi-needle": ("score", "recall"),
    "longbench": ("score", "mean score of the tasks"),
}


def plots_of(run: Run) -> Iterator[tuple[str, Figure]]:
    if not (methods := by_method(run)):
        return
    if run.task.endswith("needle"):
        yield "heat-maps", _heat_maps(run, methods)
    if run.task in _QUALITY:
        yield "quality-against-memory", _quality_against_memory(run, methods)
    if run.task == "distortion":
        yield "errors", _distortion(methods)
    if run.task == "recall":
        yield "curves", _recall(run, methods)


def _literal(text: str) -> str:
    return text.replace("$", r"\$")  # two of them would open a formula


def _panels(rows: int, columns: int, width: float, height: float) -> tuple[Figure, Any]:
    figure = Figure((width * columns, height * rows), dpi=110, layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False).flatten()


def _quality_against_memory(run: Run, methods: Methods) -> Figure:
    field, label = _QUALITY[run.task]
    figure, (axes,) = _panels(1, 1, 7.5, 4.2)
    points: list[dict[str, Any]] = [
        {"family": method.partition(":")[0], "bits": mean(rows, "bits"), "quality": mean(rows, field)}
        for method, rows in methods.items()
        if method != "full"
    ]
    for nth, (family, own) in enumerate(grouped(points, "family").items()):
        bits, qualities = zip(*sorted((point["bits"], point["quality"]) for point in own), strict=True)
        axes.plot(bits, qualities, marker=_MARKERS[nth % len(_MARKERS)], label=_literal(family))
    if field == "score":
        axes.axhline(mean(methods["full"], field), color="grey", linestyle="--", label="full, 16 bits")
    elif any(point["quality"] > 0 for point in points):
        axes.set_yscale("log")
    axes.set(xlabel="bits a value held, exact tokens included", ylabel=label, title=_literal(run.settings["model"]))
    axes.grid(alpha=0.3)
    if points:
        figure.legend(loc="outside right center")
    return figure


def _heat_maps(run: Run, methods: Methods) -> Figure:
    lengths, depths = run.settings["lengths"], run.settings["depths"]
    columns = min(4, len(methods))
    figure, panels = _panels(-(-len(methods) // columns), columns, 3.3, 2.7)
    for axes, (method, rows) in zip(panels, methods.items(), strict=False):
        scores = np.full((len(depths), len(lengths)), np.nan)
        for row in rows:
            scores[depths.index(row["depth"]), lengths.index(row["length"])] = row["score"]
        image = axes.imshow(scores, vmin=0, vmax=1, cmap="RdYlBu", aspect="auto")
        axes.set_title(f"{_literal(method)}\n{mean(rows, 'score'):.3f} at {mean(rows, 'bits'):.2f} bits", fontsize=10)
        axes.set_xticks(range(len(lengths)), [f"{length / 1000:.3g}k" for length in lengths], fontsize=7)
        axes.set_yticks(range(len(depths)), [f"{depth:g}%" for depth in depths], fontsize=7)
    for axes in panels[len(methods) :]:
        axes.set_visible(False)
    figure.colorbar(image, ax=panels, label="recall", shrink=0.6)
    figure.supxlabel("tokens")
    figure.supylabel("depth of the needle")
    return figure


def _distortion(methods: Methods) -> Figure:
    figure, (squared, product, gain) = _panels(1, 3, 4, 3.5)
    bits = [row["bits"] for row in methods["mse"]]
    lowest, highest = np.array([bounds(one) for one in bits]).T
    for axes, upper in ((squared, highest), (product, 2 * math.pi * highest)):
        axes.semilogy(bits, upper, "--", color="grey", label="upper bound")
        axes.semilogy(bits, lowest, ":", color="grey", label="lower bound")
    gain.axhline(1, color="grey", linestyle=":")
    for axes, field, title in (
        (squared, "mse", "squared error"),
        (product, "product_error", "d × inner-product error"),
        (gain, "gain", "estimated over true inner product"),
    ):
        for method, rows in methods.items():
            if field != "mse" or method == "mse":  # the bounds on squared error are not the product variant's
                axes.plot(bits, [row[field] for row in rows], marker="o", label=method)
        axes.set(xlabel="bits", title=title)
        axes.legend()
    return figure


def _recall(run: Run, methods: Methods) -> Figure:
    sizes = grouped([row for rows in methods.values() for row in rows], "bits")
    figure, panels = _panels(1, len(sizes), 4.8, 3.8)
    ranks = run.settings["ranks"]
    for axes, (bits, rows) in zip(panels, sizes.items(), strict=True):
        for marker, row in zip(_MARKERS, rows, strict=False):
            axes.semilogx(ranks, row["recall"], marker=marker, label=row["method"], base=2)
        axes.set_xticks(ranks, map(str, ranks))
        axes.set(xlabel="k", ylabel="recall 1@k", title=f"{bits} bits")
        axes.legend()
    return figure
