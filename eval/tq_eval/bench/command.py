from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..inputs.arguments import add

ABOUT = "Speed and memory against the uncompressed cache, in Llama-3.1-8B's shapes."
PARTS = [
    "generate",
    "prompt",
    "layer",
    "chunk",
    "latent",
    "search",
    "model",
    "compiled",
    "serving",
    "prefixes",
    "restarts",
]


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--static", action="store_true", help="count the GPU kernel's instructions; needs no GPU")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to see that the benchmark runs")
    about = "what to measure (default: all but large, a 3B model that takes 18 GB, and long, a prompt of 30,000)"
    parser.add_argument("--parts", nargs="+", choices=[*PARTS, "large", "long"], default=PARTS, help=about)
    add(parser, "--out", Path, "the folder for the JSON and the plot", Path("results"))


def run(given: Namespace) -> None:
    if given.static:
        from .static import run_static

        run_static(given.out)
    else:
        from .suite import run_bench

        run_bench(given.out, given.quick, given.parts)
