"""The table and the plot of a recall run."""

from collections.abc import Iterator

from ...report.looks import Looks
from ...report.plots import Figure, panels_of
from ...report.scores import Methods, grouped
from ...report.table import Section
from ...running.runs import Run


def section(run: Run, methods: Methods, against: str) -> Section:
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


def plots(run: Run, methods: Methods, looks: Looks) -> Iterator[tuple[str, Figure]]:
    sizes = grouped([row for rows in methods.values() for row in rows], "bits")
    figure, panels = panels_of(1, len(sizes), 4.8, 3.8)
    ranks = run.settings["ranks"]
    for axes, (bits, rows) in zip(panels, sizes.items(), strict=True):
        for row in rows:
            axes.semilogx(ranks, row["recall"], base=2, **looks.of_method(row["method"]))
        axes.set_xticks(ranks, map(str, ranks))
        axes.set(xlabel="k", ylabel="recall 1@k", title=f"{bits} bits")
        axes.legend()
    yield "curves", figure
