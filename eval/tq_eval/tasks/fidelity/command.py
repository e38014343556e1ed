from argparse import ArgumentParser, Namespace
from dataclasses import fields
from pathlib import Path

from ...inputs.arguments import add, add_model_run, count, natural
from ...inputs.errors import UserError
from ...inputs.files import read_text

ABOUT = "KL from the full cache, top-1 agreement and perplexity on a text."


def add_arguments(parser: ArgumentParser) -> None:
    add(parser, "--text", Path, "UTF-8 text files; each gets a column", nargs="+", required=True)
    parser.add_argument("--recall", action="store_true", help="add passages that end by repeating planted numbers")
    add_model_run(parser)
    add(parser, "--passages", count, "passages, spread evenly over each text", 8)
    add(parser, "--prefill", count, "tokens prefilled in each", 2000)
    add(parser, "--score", count, "tokens then scored, one at a time", 192)
    add(parser, "--batch-size", count, "passages run together", 4)
    add(parser, "--chunk", natural, "prefill this many tokens at a time; 0 for all at once", 0)
    add(parser, "--padding", natural, "masked tokens to the left of every passage", 0)


def run(given: Namespace) -> None:
    texts = {path.stem: read_text(path) for path in given.text}
    if len(texts) < len(given.text) or (given.recall and "recall" in texts):
        raise UserError("Each file of --text needs a name of its own, which beside --recall is not `recall`.")
    from ...report.sections import show
    from ...running.experiment import Experiment
    from .measure import Shape, run_fidelity

    shape = Shape(**{field.name: getattr(given, field.name) for field in fields(Shape)})
    show(run_fidelity(Experiment.of(given), texts, shape, recalls=given.recall))
