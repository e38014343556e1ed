from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..inputs.arguments import add

ABOUT = "Write a report in HTML, Markdown and LaTeX, with plots and CSV, for every run under a folder."


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=Path)
    add(parser, "--against", str, "the method that intervals are paired with", "full")
    about = "show a method, or a family such as turboquant, under this name; may be repeated"
    parser.add_argument("--label", nargs=2, action="append", default=[], metavar=("METHOD", "LABEL"), help=about)


def run(given: Namespace) -> None:
    from .page import write_report

    print(f"Wrote {write_report(given.folder, given.against, dict(given.label))}")
