from argparse import ArgumentParser, Namespace

from ...inputs.arguments import add, add_longbench_inputs, add_model_run

ABOUT = "The 13 tasks of LongBench-E."


def add_arguments(parser: ArgumentParser) -> None:
    add_model_run(parser)
    add_longbench_inputs(parser)
    add(parser, "--protocol", str, "LongBench's rules or the paper's", "official", choices=("official", "paper"))


def run(given: Namespace) -> None:
    from ...report.sections import show
    from ...running.models import Model
    from .data import load_records
    from .measure import Rules, run_longbench

    records = load_records(given.tasks, given.data, given.prompts, given.limit)
    rules = Rules(given.protocol, given.max_length)
    show(run_longbench(Model.of(given), given.methods, given.out, records, rules, given.seed))
