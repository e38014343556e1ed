from argparse import ArgumentParser, Namespace
from pathlib import Path

from ...inputs.arguments import add, add_run, count
from ...inputs.files import read_text

ABOUT = "VectorIndex against FAISS's product quantizer and RaBitQ, plain and fast-scan."


def add_arguments(parser: ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    add(source, "--vectors", Path, "a .npy file of [vectors, dim]")
    add(source, "--text", Path, "a text file, whose sentences are embedded with all-MiniLM-L6-v2")
    add(parser, "--queries", count, "at most this many of the vectors also serve as queries", 10_000)
    add_run(parser)


def run(given: Namespace) -> None:
    from ...inputs.vectors import embed_sentences, read_vectors
    from ...report.sections import show
    from .measure import run_recall

    vectors = read_vectors(given.vectors) if given.vectors else embed_sentences(read_text(given.text))
    show(run_recall(vectors, given.queries, given.out, given.seed))
