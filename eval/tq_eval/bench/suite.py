"""The whole benchmark, and its table, JSON and plot."""

import functools
import json
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tq_hf.internals import SUPPORTS_BATCHING, select_backend

from ..report.table import aligned
from ..running.models import default_device
from ..running.runs import environment
from . import generating, latent, layer, model, prefixes, prompts, restarts, search, serving
from .meters import Result, bandwidth_ceiling
from .plot import bar_chart
from .shapes import BASELINES, Workload, granite_workload, large_workload, llama_8b, untuned_layer, workload


def _cases(
    work: Workload, device: torch.device, part: str, network: Callable[[], Any], *, quick: bool
) -> Iterator[Iterator[Result]]:
    if part == "generate":
        yield generating.generate(work, network())
    elif part == "prompt":
        yield prompts.long_prompt(work, device)
    elif part == "layer":
        for measure in (layer.attention_alone, layer.decode_step):
            yield from (measure(work, size, device) for size in work.layer_sizes)
            yield measure(work, work.ungrouped_size, device, kv_heads=32)
        yield layer.packing(work, device)
        yield layer.later_turn(work, device)
    elif part == "chunk":
        yield from (layer.chunk(work, device, config) for config in (llama_8b(1), untuned_layer()))
    elif part == "latent":
        for tokens, channels, heads in work.latent_sizes:
            yield latent.token(work, device, tokens=tokens, latent=channels, heads=heads)
    elif part == "long":
        yield prompts.long_prompt(granite_workload(work, quick), device, with_stock_chunks=False)
    elif part == "search":
        yield search.single_query(work, device)
    elif part == "model":
        yield model.prefill(work, network())
        decode = model.tokens_in_turn if device.type == "cpu" else model.decode  # a GPU has no room for all at once
        yield from (decode(work, network(), size) for size in work.decode_sizes)
        yield model.memory(work, network(), work.decode_sizes[0])
    elif part == "compiled" and work.compiled_batches:
        yield model.compiled(work, network())
    elif part == "serving" and SUPPORTS_BATCHING:
        yield serving.capacity(work, device)
        yield serving.throughput(work, network())
    elif part == "prefixes" and SUPPORTS_BATCHING:
        yield prefixes.first_tokens(work, network())
        yield prefixes.resident_documents(work, device)
    elif part == "large":
        yield model.beside_both_stock_caches(large_workload(work, quick), device)
    elif part == "restarts":
        yield restarts.first_tokens(work, network())
        yield restarts.look_up(work)
    else:
        print(f"\nThe {part} part is left out: it needs {'a GPU' if part == 'compiled' else 'transformers 5.27'}.")


def _part_results(cases: Iterator[Iterator[Result]], part: str) -> Iterator[list[Result]]:
    """What a case measured before it ran out of memory is kept."""
    while True:
        results: list[Result] = []
        try:
            results.extend(next(cases))
        except StopIteration:
            return
        except torch.OutOfMemoryError:
            results.append(Result.out_of_memory(f"the rest of a {part} case", "every contender"))
        yield results


def _with_ratios(results: list[Result]) -> list[dict[str, Any]]:
    """A ratio is the baseline's cost over the contender's, so above 1 is better."""
    rows = []
    for result in results:
        baselines = [other for other in results if other.case == result.case and other.contender in BASELINES]
        ratios = {
            baseline.contender: baseline.median / result.median
            for baseline in baselines
            if not (baseline.failed or result.failed)
        }
        rows.append(asdict(result) | {"ratios": ratios})
    return rows


def _table(rows: list[dict[str, Any]], ceiling: float) -> str:
    baselines = [name for name in BASELINES if any(name in row["ratios"] for row in rows)]
    table = [["case", "contender", "median", "range", *(f"over {name}" for name in baselines), "GB/s", "note"]]
    for row in rows:
        figures, bandwidth = ["", ""], ""
        if not row["failed"]:
            factor, unit = (1e3, "ms") if row["unit"] == "seconds" else (1e-6, "MB")
            median, lowest, highest = (
                np.format_float_positional(factor * row[name], precision=4, fractional=False, trim="-")
                for name in ("median", "lowest", "highest")
            )
            figures = [f"{median} {unit}", "" if lowest == highest else f"{lowest}-{highest}"]
            if rate := (row["bytes_read"] or 0) / row["median"]:
                bandwidth = f"{rate / 1e9:.1f} ({rate / ceiling:.0%})"
        ratios = [f"{row['ratios'][name]:.2f}×" if name in row["ratios"] else "" for name in baselines]
        table.append([row["case"], row["contender"], *figures, *ratios, bandwidth, row["note"]])
    return aligned(table)


@torch.no_grad()
def run_bench(out: Path, quick: bool, parts: list[str]) -> None:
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
    network = functools.cache(lambda: model.build(work, device))
    for part in parts:
        for results in _part_results(_cases(work, device, part, network, quick=quick), part):
            rows = _with_ratios(results)
            print(f"\n{_table(rows, ceiling)}", flush=True)
            report["results"] += rows
            measured = [row for row in report["results"] if not row["failed"]]
            (out / "bench.json").write_text(json.dumps(report, indent=1), encoding="utf-8")
            (out / "bench.svg").write_text(bar_chart(report["hardware"], measured), encoding="utf-8")
    print(f"\nWrote {out / 'bench.json'} and {out / 'bench.svg'}")
