"""Flags that several commands share."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .paper import SMALL_MODEL

METHODS = ["turboquant:4", "turboquant:2.5", "kivi:4:sinks=4", "kivi:2:sinks=4"]


def number(kind: type, lowest: float, highest: float = math.inf) -> Callable[[str], Any]:
    def checked(text: str) -> Any:
        if not lowest <= kind(text) <= highest:
            limits = f"from {lowest} to {highest}" if highest < math.inf else f"at least {lowest}"
            raise argparse.ArgumentTypeError(f"must be {limits}, not {text}")
        return kind(text)

    checked.__name__ = "number"  # argparse's word for what was expected
    return checked


count, natural = number(int, 1), number(int, 0)


def add_list(
    parser: Any, flag: str, item: Callable[[str], Any], about: str, default: Any = None, **options: Any
) -> None:
    """Items may be separated by spaces or commas."""

    def values(text: str) -> list[Any]:
        return [item(part.strip()) for part in text.split(",") if part.strip()]

    class Flatten(argparse.Action):
        def __call__(self, parser: Any, namespace: Any, parts: Any, option: Any = None) -> None:
            setattr(namespace, self.dest, list(dict.fromkeys(one for part in parts for one in part)) or default)

    about += f" (default: {','.join(map(str, default))})" if default else ""
    parser.add_argument(flag, nargs="+", type=values, action=Flatten, default=default, help=about, **options)


def add(parser: Any, flag: str, kind: Any, about: str, default: Any = None, **options: Any) -> None:
    about += "" if default is None else f" (default: {default})"
    parser.add_argument(flag, type=kind, default=default, help=about, **options)


def add_run(parser: Any) -> None:
    add(parser, "--out", Path, "the result folder; a rerun resumes it", Path("results"))
    add(parser, "--seed", natural, "seed of rotations and generated data", 0)


def add_model(parser: Any, model: str | None = SMALL_MODEL) -> None:
    add(parser, "--model", str, "a Hub name or a folder", model)
    add(parser, "--revision", str, "the model's revision")
    dtypes = ("auto", "float32", "bfloat16", "float16")
    add(parser, "--dtype", str, "auto is the model's own on a GPU, else float32", "auto", choices=dtypes)
    add(parser, "--device-map", str, "`auto` spreads a large model over the GPUs")
    parser.add_argument("--trust-remote-code", action="store_true", help="run code that comes with the model")


def add_model_run(parser: Any, model: str | None = SMALL_MODEL, methods: str = ",".join(METHODS)) -> None:
    add_model(parser, model)
    about = (
        "turboquant:BITS, paper:BITS, paper-prod:BITS, paper-script:BITS, kivi:2 or 4, polarquant, quanto:2 or 4, fp8, "
        "q8_0, q4_0, snapkv:KEEP, pyramidkv:KEEP, streaming:KEEP, module:name; each with any :option=value, as in "
        f"kivi:4:sinks=4. `full` always runs (default: {methods})"
    )
    add_list(parser, "--methods", str, about)
    about = "size each method that is named without a size to this share of the full cache's bytes, for each prompt"
    add(parser, "--ratio", number(float, 0.01, 1), about)
    add_run(parser)


def add_thinking(parser: Any) -> None:
    parser.add_argument("--thinking", action="store_true", help="let a model that can think do so before it answers")


def add_hours(parser: Any) -> None:
    add(parser, "--hours", number(float, 0.001, 10_000), "stop after so long; the same command goes on from there")


def add_needle_inputs(parser: Any) -> None:
    add(parser, "--haystack", str, "a folder of .txt files, a file, or `builtin` (default: download the essays)")
    add_list(parser, "--lengths", number(int, 300), "in tokens, cut to the model's context (default: 4k to 104k)")
    add_list(parser, "--depths", number(float, 0, 100), "in percent (default: ten from 0 to 100)")


def add_longbench_inputs(parser: Any, protocol: str) -> None:
    add(parser, "--protocol", str, "LongBench's rules or the paper's", protocol, choices=("official", "paper"))
    add(parser, "--data", Path, "a folder of <task>_e.jsonl or <task>.jsonl records (default: download)")
    add(parser, "--prompts", Path, "LongBench's dataset2prompt.json (default: download)")
    add_list(parser, "--tasks", str, "LongBench-E tasks (default: all 13)")
    add(parser, "--limit", count, "at most this many records a task, evenly spread")
    add(parser, "--max-length", number(int, 2), "cut the middle out of longer prompts, in tokens", 100_000)
