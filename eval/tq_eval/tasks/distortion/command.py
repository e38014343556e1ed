from argparse import ArgumentParser, Namespace
from pathlib import Path

from ...inputs.arguments import add, add_run, number

ABOUT = "The quantizers' errors and bias, beside the paper's bounds."


def add_arguments(parser: ArgumentParser) -> None:
    add(parser, "--vectors", Path, "a .npy file of [vectors, dim] (default: random ones)")
    add(parser, "--dim", number(int, 2, 16384), "the dimension of the random vectors", 1536)
    add_run(parser)


def run(given: Namespace) -> None:
    from ...inputs.vectors import random_vectors, read_vectors
    from ...report.sections import show
    from .measure import run_distortion

    vectors = read_vectors(given.vectors) if given.vectors else random_vectors(given.dim, given.seed)
    show(run_distortion(vectors, given.out, given.seed))
