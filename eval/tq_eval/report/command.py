from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..inputs.arguments import add

ABOUT = "Write report.html, report.md and PNG plots for every run under a folder."


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=Path)
    add(parser, "--against", str, "the method that intervals are paired with", "full")


def run(given: Namespace) -> None:
    from .page import write_report

    print(f"Wrote {write_report(given.folder, given.against)}")
