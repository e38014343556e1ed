from argparse import ArgumentParser, Namespace
from pathlib import Path

from ...inputs.arguments import add, add_list, add_model_run, count, number

ABOUT = "Tasks of lm-evaluation-harness, such as RULER and GSM8K, through any method."


def add_arguments(parser: ArgumentParser) -> None:
    add_list(parser, "--tasks", str, "the harness's names of tasks, groups or tags", required=True)
    add_model_run(parser)
    add_list(parser, "--lengths", number(int, 256), "in tokens, for tasks that generate their data (default: 4096)")
    add(parser, "--limit", count, "at most this many documents a task and length")
    add(parser, "--include-path", Path, "a folder with task files of your own")
    parser.add_argument("--chat", action="store_true", help="wrap prompts in the model's chat template")


def run(given: Namespace) -> None:
    from ...report.sections import show
    from ...running.experiment import Experiment
    from .measure import Selection, run_harness

    selection = Selection(given.tasks, given.lengths, given.limit, given.chat)
    show(run_harness(Experiment.of(given), selection, given.include_path))
