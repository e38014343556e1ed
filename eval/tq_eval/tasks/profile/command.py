from argparse import ArgumentParser, Namespace
from pathlib import Path

from ...inputs.arguments import add, add_list, add_model, number
from ...inputs.files import read_text

ABOUT = "Which bits for my model? Measure a profile, and what it gains at several widths."


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser)
    add(parser, "--out", Path, "the profile's file; a picture of it goes beside it", required=True)
    add(parser, "--text", Path, "your own UTF-8 text: its first half joins the built-in text, its second is the test")
    add_list(parser, "--bits", number(float, 2, 8), "the widths to try first", [2.5, 3, 3.5, 4])


def run(given: Namespace) -> None:
    text = read_text(given.text) if given.text else None
    from ...running.models import Model
    from .measure import run_profile

    run_profile(Model.of(given), given.out, text, given.bits)
