"""The whole benchmark, and its table, JSON and plot."""

import functools
import json
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from tq_hf.internals import select_backend

from ..models import default_device
from ..report.table import aligned
from ..runs import environment
from . import layer, model, search
from .meters import Result, bandwidth_ceiling
from .plot import bar_chart
from .shapes import DENSE, DYNAMIC, Size, Workload, workload


def _cases(work: Workload, device: torch.device) -> list[Callable[[], Iterator[Result]]]:
    network = functools.cache(lambda: model.build(work, device))

    def decode(size: Size) -> Iterator[Result]:
        return model.decode(work, network(), size)

    return [
        *(functools.partial(layer.decode_step, work, size, device) for size in work.layer_sizes),
        lambda: layer.packing(work, device),
        lambda: search.single_query(work, device),
        lambda: model.prefill(work, network()),
        *(functools.partial(decode, size) for size in work.decode_sizes),
        lambda: model.memory(work, network(), work.decode_sizes[0]),
    ]


def _with_ratios(results: list[Result]) -> list[dict[str, Any]]:
    """A ratio is the baseline's cost over the contender's, so above 1 is better."""
    medians = {(result.case, result.contender): result.median for result in results}
    return [
        asdict(result)
        | {
            "ratios": {
                name: medians[result.case, name] / result.median
                for name in (DYNAMIC, DENSE)
                if (result.case, name) in medians
            }
        }
        for result in results
    ]


def _table(rows: list[dict[str, Any]], ceiling: float) -> str:
    table = [["case", "contender", "median", "range", f"× {DYNAMIC}", f"× {DENSE}", "GB/s (of ceiling)", "note"]]
    for row in rows:
        factor, unit = (1e3, "ms") if row["unit"] == "seconds" else (1e-6, "MB")
        median, lowest, highest = (f"{factor * row[name]:.4g}" for name in ("median", "lowest", "highest"))
        rate = (row["bytes_read"] or 0) / row["median"]
        ratios = [f"{row['ratios'][name]:.2f}" if name in row["ratios"] else "" for name in (DYNAMIC, DENSE)]
        figures = [f"{median} {unit}", f"{lowest}-{highest}" * (lowest != highest), *ratios]
        bandwidth = f"{rate / 1e9:.1f} ({rate / ceiling:.0%})" if rate else ""
        table.append([row["case"], row["contender"], *figures, bandwidth, row["note"]])
    return aligned(table)


@torch.no_grad()
def run_bench(out: Path, quick: bool) -> None:
    out.mkdir(parents=True, exist_ok=True)
    device = default_device()
    work, ceiling = workload(device, quick), bandwidth_ceiling(device)
    report: dict[str, Any] = environment()
    report |= {"backend": select_backend("auto", device).name, "dtype": str(work.dtype), "quick": quick}
    report |= {"bandwidth_ceiling": ceiling, "first_use_seconds": layer.first_use_seconds(work, device), "results": []}
    print(
        "{hardware}, {threads} threads, {dtype}, {backend} back end. First use took {first_use_seconds:.1f} s.".format(
            **report
        ),
        f"A plain read reaches {ceiling / 1e9:.1f} GB/s. Ratios above 1 are better than the baseline.",
    )
    for case in _cases(work, device):
        try:
            rows = _with_ratios(list(case()))
        except torch.OutOfMemoryError:
            print("\nA case does not fit in this GPU's memory, and is left out.")
            continue
        print(f"\n{_table(rows, ceiling)}", flush=True)
        report["results"] += rows
        (out / "bench.json").write_text(json.dumps(report, indent=1), encoding="utf-8")
        (out / "bench.svg").write_text(bar_chart(report["hardware"], report["results"]), encoding="utf-8")
    print(f"\nWrote {out / 'bench.json'} and {out / 'bench.svg'}")
