import os
from argparse import ArgumentParser, Namespace

from ...inputs.arguments import add_hours, add_longbench_inputs, add_model_run, add_needle_inputs, add_thinking

ABOUT = "The paper's needle and LongBench-E experiments on Llama-3.1-8B, and a report."


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--quick", action="store_true", help="laptop size: a small model and no data set download")
    parser.add_argument("--dry-run", action="store_true", help="say what the run will take, from the config alone")
    add_model_run(parser, model=None, methods="the paper's, and ours")
    add_needle_inputs(parser)
    add_longbench_inputs(parser, protocol="paper")
    add_thinking(parser)
    add_hours(parser)


def run(given: Namespace) -> None:
    from ...report.page import write_report
    from ...report.sections import show
    from ...running.schedule import deadline_in
    from .measure import Reproduction

    deadline = deadline_in(given.hours)
    if given.dry_run:
        print(Reproduction(given).dry_run())
        return
    runs = Reproduction(given).run(deadline)
    for finished in runs:
        show(finished)
    # Processes that stop at a deadline end at once, and otherwise the last of them sees every sample.
    if all(finished.is_complete() for finished in runs) or (deadline and os.environ.get("RANK", "0") == "0"):
        print(f"Wrote {write_report(given.out)}")
