from argparse import ArgumentParser, Namespace
from pathlib import Path

from ...inputs.arguments import add
from ...inputs.files import read_text
from ...inputs.paper import SMALL_MODEL

ABOUT = "Ask about a long document, with the full cache and with the compressed one."


def add_arguments(parser: ArgumentParser) -> None:
    add(parser, "--model", str, "a Hub name or a folder", SMALL_MODEL)
    add(parser, "--bits", float, "bits a packed value, 2 to 8", 4.0)
    add(parser, "--prompt-file", Path, "your own document, followed by its question")


def run(given: Namespace) -> None:
    from ...running.models import Model
    from .measure import run_demo

    run_demo(Model(given.model), given.bits, read_text(given.prompt_file) if given.prompt_file else None)
