from argparse import ArgumentParser, Namespace

from ...inputs.arguments import add, add_hours, add_model_run, add_needle_inputs, add_thinking, number

ABOUT = "Needle in a haystack, over lengths and depths."


def add_arguments(parser: ArgumentParser) -> None:
    add_model_run(parser)
    add_needle_inputs(parser)
    add(parser, "--needles", number(int, 1, 100), "hide this many random keys and values, and ask for one")
    add_thinking(parser)
    add_hours(parser)


def run(given: Namespace) -> None:
    from ...report.sections import show
    from ...running.experiment import Experiment
    from ...running.schedule import deadline_in, work_through
    from .measure import Grid, read_haystack, start_needle

    deadline = deadline_in(given.hours)
    haystack, grid = read_haystack(given.haystack), Grid(given.lengths, given.depths, given.needles)
    started, work = start_needle(Experiment.of(given), haystack, grid)
    work_through([work], deadline)
    show(started)
