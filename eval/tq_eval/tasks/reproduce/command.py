from argparse import ArgumentParser, Namespace

from ...inputs.arguments import add_longbench_inputs, add_model_run, add_needle_inputs

ABOUT = "The paper's needle and LongBench-E experiments on Llama-3.1-8B, and a report."


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--quick", action="store_true", help="laptop size: a small model and no data set download")
    parser.add_argument("--dry-run", action="store_true", help="say what the run will take, from the config alone")
    add_model_run(parser, model=None, methods=None)
    add_needle_inputs(parser)
    add_longbench_inputs(parser)


def run(given: Namespace) -> None:
    from ...report.page import write_report
    from ...report.sections import show
    from .measure import Reproduction

    if given.dry_run:
        print(Reproduction(given).dry_run())
        return
    runs = Reproduction(given).run()
    for finished in runs:
        show(finished)
    if all(finished.is_complete() for finished in runs):
        print(f"Wrote {write_report(given.out)}")
