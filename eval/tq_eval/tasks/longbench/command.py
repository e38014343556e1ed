from argparse import ArgumentParser, Namespace

from ...inputs.arguments import add_hours, add_longbench_inputs, add_model_run, add_thinking

ABOUT = "The 13 tasks of LongBench-E."


def add_arguments(parser: ArgumentParser) -> None:
    add_model_run(parser)
    add_longbench_inputs(parser, protocol="official")
    add_thinking(parser)
    add_hours(parser)


def run(given: Namespace) -> None:
    from ...report.sections import show
    from ...running.experiment import Experiment
    from ...running.schedule import deadline_in, work_through
    from .data import load_records
    from .measure import Rules, start_longbench

    deadline = deadline_in(given.hours)
    records = load_records(given.tasks, given.data, given.prompts, given.limit)
    started, work = start_longbench(Experiment.of(given), records, Rules(given.protocol, given.max_length))
    work_through([work], deadline)
    show(started)
