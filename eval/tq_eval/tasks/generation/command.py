from argparse import ArgumentParser, Namespace
from dataclasses import fields
from pathlib import Path

from ...inputs.arguments import add, add_model_run, add_thinking, count
from ...inputs.files import read_text

ABOUT = "Long answers: KL over a prompt read in blocks, where greedy decoding departs, and how often it never ends."


def add_arguments(parser: ArgumentParser) -> None:
    add(parser, "--text", Path, "a UTF-8 text file", required=True)
    add_model_run(parser)
    add_thinking(parser)
    add(parser, "--passages", count, "prompts, spread evenly over the text", 8)
    add(parser, "--prefill", count, "tokens of the text in each", 2000)
    add(parser, "--block", count, "tokens read at a time", 128)
    add(parser, "--max-new-tokens", count, "an answer that reaches so many has not finished", 512)
    add(parser, "--instruction", str, "what follows each passage", "Summarize the text above in detail.")


def run(given: Namespace) -> None:
    text = read_text(given.text)
    from ...report.sections import show
    from ...running.experiment import Experiment
    from .measure import Shape, run_generation

    shape = Shape(**{field.name: getattr(given, field.name) for field in fields(Shape)})
    show(run_generation(Experiment.of(given), text, shape))
