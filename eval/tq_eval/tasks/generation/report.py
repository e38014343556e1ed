"""The table and the plots of a run of long answers."""

from collections.abc import Iterator
from statistics import median_low

from ...report.comparison import BITS, Comparison, Range, lead
from ...report.looks import Looks, literal
from ...report.plots import Figure, panels_of, quality_against_memory
from ...report.scores import Methods, mean
from ...report.table import Section, count_of, percent
from ...running.methods import FULL
from ...running.runs import Run
from ..fidelity.report import KL_AXIS


def section(run: Run, methods: Methods, against: str) -> Section:
    divergence = Comparison(methods, against, field="kl", measure=Range.POSITIVE, form=".2g")
    unfinished = Comparison(methods, against, field="unfinished", measure=Range.SCORE, form="+.0%")
    table = [["Method", "Bits", "KL", "KL interval", "Depart", "At token", "Never finish", f"Against {against}"]]
    for method, rows in methods.items():
        departures = [row["departure"] + 1 for row in rows if row["departure"] is not None]
        cells = [f"{mean(rows, 'kl'):.2g}", divergence.cell(method), count_of(len(departures), len(rows))]
        cells += [str(median_low(departures)) if departures else "-", percent(mean(rows, "unfinished"))]
        table.append([*lead(method, rows), *cells, unfinished.cell(method)])
    notes = [
        "{passages} prompts of {prefill} tokens, read {block} at a time; KL is over all their tokens.".format(
            **run.settings
        ),
        "At token is the median place at which the greedy answers that depart from the full cache's do so.",
        "An answer never finishes if it reaches {max_new_tokens} tokens.".format(**run.settings),
        BITS,
        "Intervals are 95%.",
    ]
    return Section("Long generation", notes, table, pairs=divergence.every_pair())


def plots(run: Run, methods: Methods, looks: Looks) -> Iterator[tuple[str, Figure]]:
    figure = quality_against_memory(run, methods, looks, field="kl", measure=Range.POSITIVE, label=KL_AXIS)
    yield "quality-against-memory", figure
    if len(methods) > 1:
        yield "departures", _departures(run, methods, looks)


def _departures(run: Run, methods: Methods, looks: Looks) -> Figure:
    figure, (axes,) = panels_of(1, 1, 8, 4.2)
    for method, rows in methods.items():
        if method != FULL:
            places = sorted(row["departure"] + 1 for row in rows if row["departure"] is not None)
            shares = [1 - departed / len(rows) for departed in range(len(places) + 1)]
            ends = [0, *places, run.settings["max_new_tokens"]]
            axes.step(ends, [*shares, shares[-1]], where="post", markersize=4, **looks.of_method(method))
    axes.set(xlabel="tokens generated", ylabel="share of answers still the same", title=literal(run.settings["model"]))
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", fontsize=8)
    return figure
