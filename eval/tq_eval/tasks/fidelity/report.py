"""The table and the plot of a fidelity run."""

import math
from collections.abc import Iterator

import numpy as np

from ...report.comparison import BITS, Comparison, Range, lead
from ...report.looks import Looks, literal
from ...report.plots import Figure, panels_of, quality_against_memory
from ...report.scores import Methods, by_method, grouped, mean
from ...report.table import Section, percent
from ...running.methods import FULL
from ...running.runs import Run

KL_AXIS = "KL from the full cache (lower is better)"


def section(run: Run, methods: Methods, against: str) -> Section:
    comparison = Comparison(methods, against, field="kl", measure=Range.POSITIVE, form=".2g")
    texts = list(grouped(methods[FULL], "task")) if "texts" in run.settings else []
    table = [["Method", "Bits", "KL", "KL interval", *texts, "99th percentile", "Top-1", "Perplexity"]]
    for method, rows in methods.items():
        by_token = [divergence for row in rows for divergence in row.get("kl_by_token", ())]
        by_text = [f"{mean(grouped(rows, 'task')[text], 'kl'):.2g}" for text in texts]
        tail = f"{np.percentile(by_token, 99):.2g}" if by_token else "-"
        agreement, perplexity = percent(mean(rows, "top1"), 1), f"{math.exp(mean(rows, 'loss')):.2f}"
        divergence = [f"{mean(rows, 'kl'):.2g}", comparison.cell(method)]
        table.append([*lead(method, rows), *divergence, *by_text, tail, agreement, perplexity])
    shape = "{prefill} tokens prefilled, then {score} scored one at a time.".format(**run.settings)
    notes = [f"{len(methods[FULL])} passages; {shape}", BITS, comparison.note]
    return Section("Fidelity to the full cache", notes, table, pairs=comparison.every_pair())


def plots(run: Run, methods: Methods, looks: Looks) -> Iterator[tuple[str, Figure]]:
    figure = quality_against_memory(run, methods, looks, field="kl", measure=Range.POSITIVE, label=KL_AXIS)
    yield "quality-against-memory", figure


def plots_across(runs: list[Run], looks: Looks) -> Iterator[tuple[str, Figure]]:
    """KL against the length of the prefill, for each model that has runs at several."""
    for number, model in enumerate(dict.fromkeys(run.settings["model"] for run in runs), start=1):
        by_length = {run.settings["prefill"]: by_method(run) for run in runs if run.settings["model"] == model}
        methods = [
            method
            for method in dict.fromkeys(name for at_length in by_length.values() for name in at_length)
            if method != FULL
        ]
        if len(by_length) < 2 or not methods:
            continue
        figure, (axes,) = panels_of(1, 1, 9, 4.8)
        for method in methods:
            lengths = sorted(length for length, at_length in by_length.items() if method in at_length)
            divergences = [mean(by_length[length][method], "kl") for length in lengths]
            axes.loglog(lengths, divergences, **looks.of_method(method))
        axes.set(xlabel="tokens prefilled", ylabel=KL_AXIS, title=literal(model))
        axes.set_xticks(sorted(by_length), [f"{length:,}" for length in sorted(by_length)])
        axes.set_xticks([], minor=True)
        axes.grid(alpha=0.3)
        figure.legend(loc="outside right center", fontsize=8)
        yield f"against-length-{number}", figure
