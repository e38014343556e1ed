"""The table and the plot of a fidelity run."""

import math
from collections.abc import Iterator

import numpy as np

from ..runs import Run
from .comparison import BITS, Comparison, lead
from .plots import Figure, quality_against_memory
from .scores import Methods, mean
from .table import Section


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
