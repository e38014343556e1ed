"""The command's arguments. Nothing heavy is imported until they have been parsed."""

import argparse
import math
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from .errors import UserError, first_line
from .paper import SMALL_MODEL

_METHODS = ["turboquant:4", "turboquant:2.5", "kivi:4", "kivi:2"]
_EXTRAS = {"faiss": "faiss"} | dict.fromkeys(("accelerate", "datasets", "jinja2", "matplotlib", "rouge"), "eval")


def _number(kind: type, lowest: float, highest: float = math.inf) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not lowest <= kind(text) <= highest:
            limits = f"from {lowest} to {highest}" if highest < math.inf else f"at least {lowest}"
            raise argparse.ArgumentTypeError(f"must be {limits}, not {text}")
        return kind(text)

    return number


_count, _natural = _number(int, 1), _number(int, 0)


def _add_list(parser: Any, flag: str, item: Callable[[str], Any], about: str, default: Any = None) -> None:
    """Items may be separated by spaces or commas."""

    def values(text: str) -> list[Any]:
        return [item(part.strip()) for part in text.split(",") if part.strip()]

    class Flatten(argparse.Action):
        def __call__(self, parser: Any, namespace: Any, parts: Any, option: Any = None) -> None:
            setattr(namespace, self.dest, list(dict.fromkeys(one for part in parts for one in part)) or default)

    about += f" (default: {','.join(map(str, default))})" if default else ""
    parser.add_argument(flag, nargs="+", type=values, action=Flatten, default=default, help=about)


def _add(parser: Any, flag: str, kind: Any, about: str, default: Any = None, **options: Any) -> None:
    about += "" if default is None else f" (default: {default})"
    parser.add_argument(flag, type=kind, default=default, help=about, **options)


def _add_run(parser: Any) -> None:
    _add(parser, "--out", Path, "the result folder; a rerun resumes it", Path("results"))
    _add(parser, "--seed", _natural, "seed of rotations and generated data", 0)


def _add_model_run(parser: Any, model: str | None = SMALL_MODEL, methods: list[str] | None = _METHODS) -> None:
    _add(parser, "--model", str, "a Hub name or a folder", model)
    about = (
        "turboquant:BITS, paper:BITS, paper-prod:BITS, kivi:2 or 4, snapkv:KEEP, pyramidkv:KEEP, polarquant, "
        "quanto:2 or 4, module:function. `full` always runs"
    )
    _add_list(parser, "--methods", str, about, methods)
    _add_run(parser)
    _add(parser, "--revision", str, "the model's revision")
    dtypes = ("auto", "float32", "bfloat16", "float16")
    _add(parser, "--dtype", str, "auto is the model's own on a GPU, else float32", "auto", choices=dtypes)
    _add(parser, "--device-map", str, "`auto` spreads a large model over the GPUs")


def _add_needle_inputs(parser: Any) -> None:
    _add(parser, "--haystack", str, "a folder of .txt files, a file, or `builtin` (default: download the essays)")
    _add_list(parser, "--lengths", _number(int, 300), "in tokens, cut to the model's context (default: 4k to 104k)")
    _add_list(parser, "--depths", _number(float, 0, 100), "in percent (default: ten from 0 to 100)")


def _add_longbench_inputs(parser: Any) -> None:
    _add(parser, "--data", Path, "a folder of <task>_e.jsonl or <task>.jsonl records (default: download)")
    _add(parser, "--prompts", Path, "LongBench's dataset2prompt.json (default: download)")
    _add_list(parser, "--tasks", str, "LongBench-E tasks (default: all 13)")
    _add(parser, "--limit", _count, "at most this many records a task, evenly spread")
    _add(parser, "--max-length", _number(int, 2), "cut the middle out of longer prompts, in tokens", 100_000)


def _parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser(prog="tq-eval", description="Try, evaluate and time TurboQuant.", allow_abbrev=False)
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, about: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=about, description=about, allow_abbrev=False)

    demo = command("demo", "Ask about a long document, with the full cache and with the compressed one.")
    _add(demo, "--model", str, "a Hub name or a folder", SMALL_MODEL)
    _add(demo, "--bits", float, "bits a packed value, 2 to 8", 4.0)
    _add(demo, "--prompt-file", Path, "your own document, followed by its question")

    fidelity = command("fidelity", "KL from the full cache, top-1 agreement and perplexity on a text.")
    _add(fidelity, "--text", Path, "a UTF-8 text file", required=True)
    _add_model_run(fidelity)
    _add(fidelity, "--passages", _count, "passages, spread evenly over the text", 8)
    _add(fidelity, "--prefill", _count, "tokens prefilled in each", 2000)
    _add(fidelity, "--score", _count, "tokens then scored, one at a time", 192)
    _add(fidelity, "--batch-size", _count, "passages run together", 4)
    _add(fidelity, "--chunk", _natural, "prefill this many tokens at a time; 0 for all at once", 0)
    _add(fidelity, "--padding", _natural, "masked tokens to the left of every passage", 0)

    needle = command("needle", "Needle in a haystack, over lengths and depths.")
    _add_model_run(needle)
    _add_needle_inputs(needle)
    _add(needle, "--needles", _number(int, 1, 100), "hide this many random keys and values, and ask for one")

    longbench = command("longbench", "The 13 tasks of LongBench-E.")
    _add_model_run(longbench)
    _add_longbench_inputs(longbench)
    _add(longbench, "--protocol", str, "LongBench's rules or the paper's", "official", choices=("official", "paper"))

    score = command("score", "Score predictions in LongBench's format.")
    score.add_argument("path", type=Path, help="a folder of <task>.jsonl files, or one of them")
    score.add_argument("--json", action="store_true", help="print JSON in place of a table")

    reproduce = command("reproduce", "The paper's needle and LongBench-E experiments on Llama-3.1-8B, and a report.")
    reproduce.add_argument("--quick", action="store_true", help="laptop size: a small model and no data set download")
    _add_model_run(reproduce, model=None, methods=None)
    _add_needle_inputs(reproduce)
    _add_longbench_inputs(reproduce)

    report = command("report", "Write report.html, report.md and PNG plots for every run under a folder.")
    report.add_argument("folder", type=Path)

    bench = command("bench", "Speed and memory against the uncompressed cache, in Llama-3.1-8B's shapes.")
    bench.add_argument("--static", action="store_true", help="count the GPU kernel's instructions; needs no GPU")
    bench.add_argument("--quick", action="store_true", help="tiny sizes, to see that the benchmark runs")
    _add(bench, "--out", Path, "the folder for the JSON and the plot", Path("results"))

    distortion = command("distortion", "The quantizers' errors and bias, beside the paper's bounds.")
    _add(distortion, "--vectors", Path, "a .npy file of [vectors, dim] (default: random ones)")
    _add(distortion, "--dim", _number(int, 2, 16384), "the dimension of the random vectors", 1536)
    _add_run(distortion)

    recall = command("recall", "VectorIndex against FAISS's product quantizer and RaBitQ.")
    source = recall.add_mutually_exclusive_group(required=True)
    _add(source, "--vectors", Path, "a .npy file of [vectors, dim]")
    _add(source, "--text", Path, "a text file, whose sentences are embedded with all-MiniLM-L6-v2")
    _add(recall, "--queries", _count, "at most this many of the vectors also serve as queries", 10_000)
    _add_run(recall)
    return root


def main(arguments: Sequence[str] | None = None) -> None:
    parsed = _parser().parse_args(arguments)
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")  # its retries would bury the one line that names a failure
    try:
        from . import commands

        getattr(commands, parsed.command)(parsed)
    except (UserError, OSError, NotImplementedError) as error:
        sys.exit(f"tq-eval: {first_line(error)}")
    except ModuleNotFoundError as error:
        if error.name not in _EXTRAS:
            raise
        sys.exit(f"tq-eval: this needs {error.name}. In the checkout, run: pip install '.[{_EXTRAS[error.name]}]'")
    except KeyboardInterrupt:
        print("tq-eval: interrupted. Finished samples are kept, and the same command resumes.", file=sys.stderr)
        sys.exit(130)
