from argparse import ArgumentParser, Namespace
from dataclasses import fields
from pathlib import Path

from ...inputs.arguments import add, add_model_run, count, natural
from ...inputs.files import read_text

ABOUT = "KL from the full cache, top-1 agreement and perplexity on a text."


def add_arguments(parser: ArgumentParser) -> None:
    add(parser, "--text", Path, "a UTF-8 text file", required=True)
    add_model_run(parser)
    add(parser, "--passages", count, "passages, spread evenly over the text", 8)
    add(parser, "--prefill", count, "tokens prefilled in each", 2000)
    add(parser, "--score", count, "tokens then scored, one at a time", 192)
    add(parser, "--batch-size", count, "passages run together", 4)
    add(parser, "--chunk", natural, "prefill this many tokens at a time; 0 for all at once", 0)
    add(parser, "--padding", natural, "masked tokens to the left of every passage", 0)


def run(given: Namespace) -> None:
    text = read_text(given.text)
    from ...report.sections import show
    from ...running.models import Model
    from .measure import Shape, run_fidelity

    shape = Shape(**{field.name: getattr(given, field.name) for field in fields(Shape)})
    show(run_fidelity(Model.of(given), given.methods, given.out, text, shape, given.seed))
