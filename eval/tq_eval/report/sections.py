"""From a run to its task's table."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from .. import registry
from ..inputs.errors import UserError
from ..running.runs import Run
from .cautions import share_run, show_ratio
from .scores import by_method
from .table import Section


@contextmanager
def reporter(run: Run) -> Iterator[ModuleType]:
    module = registry.report_module(run.task)
    if module is None:
        raise UserError(f"{run.folder} holds the unknown task {run.task!r}. Upgrade tq-hf.")
    try:
        yield module
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise UserError(f"{run.folder} has a missing or malformed field ({error}).") from None


def section_of(run: Run, against: str = "full") -> Section:
    with reporter(run) as module:
        methods = by_method(run)
        section = module.section(run, methods, against) if methods else Section(run.task, [], [["No results yet"]])
        if methods and run.settings.get("ratio"):
            show_ratio(section, methods, run.settings["ratio"])
    if not run.is_complete():
        section.notes.insert(0, share_run(run, methods))
    return section


def show(run: Run) -> None:
    # Of several processes, the last to finish is the one that sees every sample.
    if run.is_complete() or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        print(section_of(run).as_text())
        print(f"Samples are in {run.folder}. For plots and CSV: tq-eval report {run.folder.parent}")
    else:
        print(f"This process has done its share of {run.task}. Other processes' samples may still be to come.")
