"""One function a command. Each imports only what it needs, so that `demo` and `bench` run without the extras."""

import json
from argparse import Namespace
from dataclasses import fields
from typing import TYPE_CHECKING

from .files import read_text

if TYPE_CHECKING:
    from .models import Model
    from .runs import Run


def _model(given: Namespace) -> "Model":
    from .models import Model

    return Model(given.model, given.revision, given.dtype, given.device_map)


def _show(run: "Run") -> None:
    from .report.sections import section_of

    # Of several processes, the last to finish is the one that sees every sample.
    if run.is_complete():
        print(section_of(run).as_text())
        print(f"Samples are in {run.folder}. For plots: tq-eval report {run.folder.parent}")
    else:
        print(f"This process has done its share of {run.task}. The other processes' samples are still to come.")


def demo(given: Namespace) -> None:
    from .demo import run_demo
    from .models import Model

    run_demo(Model(given.model), given.bits, read_text(given.prompt_file) if given.prompt_file else None)


def fidelity(given: Namespace) -> None:
    text = read_text(given.text)
    from .tasks.fidelity import Shape, run_fidelity

    shape = Shape(**{field.name: getattr(given, field.name) for field in fields(Shape)})
    _show(run_fidelity(_model(given), given.methods, given.out, text, shape, given.seed))


def needle(given: Namespace) -> None:
    from .tasks.needle import Grid, read_haystack, run_needle

    haystack, grid = read_haystack(given.haystack), Grid(given.lengths, given.depths, given.needles)
    _show(run_needle(_model(given), given.methods, given.out, haystack, grid, given.seed))


def longbench(given: Namespace) -> None:
    from .tasks.longbench import Rules, run_longbench
    from .tasks.longbench_data import load_records

    records, rules = (
        load_records(given.tasks, given.data, given.prompts, given.limit),
        Rules(given.protocol, given.max_length),
    )
    _show(run_longbench(_model(given), given.methods, given.out, records, rules, given.seed))


def score(given: Namespace) -> None:
    from .report.table import aligned
    from .tasks.longbench_scores import BUCKETS, score_files

    scores = score_files(given.path)
    rows = [
        [task, *("-" if value is None else f"{value:.2f}" for value in (own["overall"], *own["buckets"].values()))]
        for task, own in scores.items()
    ]
    print(json.dumps(scores, indent=1) if given.json else aligned([["task", "overall", *BUCKETS], *rows]))


def reproduce(given: Namespace) -> None:
    from .report.page import write_report
    from .reproduce import run_reproduce

    runs = run_reproduce(given)
    for run in runs:
        _show(run)
    if all(run.is_complete() for run in runs):
        print(f"Wrote {write_report(given.out)}")


def report(given: Namespace) -> None:
    from .report.page import write_report

    print(f"Wrote {write_report(given.folder)}")


def bench(given: Namespace) -> None:
    if given.static:
        from .bench.static import run_static

        run_static(given.out)
    else:
        from .bench.suite import run_bench

        run_bench(given.out, given.quick)


def distortion(given: Namespace) -> None:
    from .tasks.distortion import run_distortion
    from .vectors import random_vectors, read_vectors

    vectors = read_vectors(given.vectors) if given.vectors else random_vectors(given.dim, given.seed)
    _show(run_distortion(vectors, given.out, given.seed))


def recall(given: Namespace) -> None:
    from .tasks.recall import run_recall
    from .vectors import embed_sentences, read_vectors

    vectors = read_vectors(given.vectors) if given.vectors else embed_sentences(read_text(given.text))
    _show(run_recall(vectors, given.queries, given.out, given.seed))
