"""The table and the plot of a fidelity run."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from ...report.comparison import BITS, Comparison, lead
from ...report.plots import MARKERS, Figure, literal, panels_of, quality_against_memory
from ...report.scores import Methods, by_method, mean
from ...report.table import Section
from ...running.methods import FULL
from ...running.runs import Run


def section(run: Run, methods: Methods, against: str) -> Section:
    comparison = Comparison(methods, against, field="kl", form=".5f")
    table = [["Method", "Bits", "KL", "KL interval", "99th percentile", "Top-1", "Perplexity"]]
    for method, rows in methods.items():
        by_token = [divergence for row in rows for divergence in row.get("kl_by_token", ())]
        tail = f"{np.percentile(by_token, 99):.4f}" if by_token else "-"
        agreement, perplexity = f"{mean(rows, 'top1'):.1%}", f"{math.exp(mean(rows, 'loss')):.2f}"
        table.append(
            [*lead(method, rows), f"{mean(rows, 'kl'):.5f}", comparison.cell(method), tail, agreement, perplexity]
        )
    shape = "{passages} passages; {prefill} tokens prefilled, then {score} scored one at a time.".format(**run.settings)
    return Section("Fidelity to the full cache", [shape, BITS, comparison.note], table, comparison.every_pair())


def plots(run: Run, methods: Methods) -> Iterator[tuple[str, Figure]]:
    yield (
        "quality-against-memory",
        quality_against_memory(run, methods, "kl", "KL from the full cache (lower is better)"),
    )


def plots_across(runs: list[Run]) -> Iterator[tuple[str, Figure]]:
    """KL against the length of the prefill, for each model that has runs at several."""
    for number, model in enumerate(dict.fromkeys(run.settings["model"] for run in runs), start=1):
        by_length = {run.settings["prefill"]: by_method(run) for run in runs if run.settings["model"] == model}
        methods = [
            method for method in dict.fromkeys(name for own in by_length.values() for name in own) if method != FULL
        ]
        if len(by_length) < 2 or not methods:
            continue
        figure, (axes,) = panels_of(1, 1, 9, 4.8)
        for method, marker in zip(methods, itertools.cycle(MARKERS)):
            lengths = sorted(length for length, own in by_length.items() if method in own)
            divergences = [mean(by_length[length][method], "kl") for length in lengths]
            axes.loglog(lengths, divergences, marker=marker, label=literal(method))
        axes.set(xlabel="tokens prefilled", ylabel="KL from the full cache (lower is better)", title=literal(model))
        axes.set_xticks(sorted(by_length), [f"{length:,}" for length in sorted(by_length)])
        axes.set_xticks([], minor=True)
        axes.grid(alpha=0.3)
        figure.legend(loc="outside right center", fontsize=8)
        yield f"against-length-{number}", figure
