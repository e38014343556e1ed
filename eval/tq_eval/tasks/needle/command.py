from argparse import ArgumentParser, Namespace

from ...inputs.arguments import add, add_model_run, add_needle_inputs, number

ABOUT = "Needle in a haystack, over lengths and depths."


def add_arguments(parser: ArgumentParser) -> None:
    add_model_run(parser)
    add_needle_inputs(parser)
    add(parser, "--needles", number(int, 1, 100), "hide this many random keys and values, and ask for one")


def run(given: Namespace) -> None:
    from ...report.sections import show
    from ...running.models import Model
    from .measure import Grid, read_haystack, run_needle

    haystack, grid = read_haystack(given.haystack), Grid(given.lengths, given.depths, given.needles)
    show(run_needle(Model.of(given), given.methods, given.out, haystack, grid, given.seed))
