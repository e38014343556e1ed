"""The paper's methods, grid and protocol, beside the default recipe."""

from argparse import Namespace
from datetime import timedelta

from ...inputs.paper import MODEL, SMALL_MODEL
from ...running.methods import checked_methods
from ...running.models import Model
from ...running.runs import Run
from ..longbench.data import generated_records, load_records
from ..longbench.measure import Rules, run_longbench
from ..needle.measure import DEPTHS, LENGTHS, Grid, read_haystack, run_needle
from .estimate import estimated_seconds

METHODS = [
    *("turboquant:3.5", "turboquant:2.5", "paper:3.5", "paper:2.5", "paper-script:3.5", "paper-script:2.5"),
    *("kivi:4", "kivi:2", "polarquant", "snapkv:0.25", "pyramidkv:0.25"),
]
_QUICK_LENGTHS, _QUICK_DEPTHS, _QUICK_RECORDS = (600, 1200), (22, 67), 1


def run_reproduce(given: Namespace) -> list[Run]:
    """Every input is read before the first sample is run."""
    quick = given.quick
    model = Model.of(given, default=SMALL_MODEL if quick else MODEL)
    methods = checked_methods(given.methods or METHODS, model.config)
    haystack = read_haystack(given.haystack or ("builtin" if quick else None))
    if quick and given.data is None:
        records = generated_records(given.tasks)
    else:
        records = load_records(
            given.tasks, given.data, given.prompts, given.limit or (_QUICK_RECORDS if quick else None)
        )
    grid, rules = Grid(given.lengths, given.depths), Rules("paper", given.max_length)
    if quick:
        grid = Grid(given.lengths or _QUICK_LENGTHS, given.depths or _QUICK_DEPTHS)
        rules = Rules("paper", min(given.max_length, _QUICK_LENGTHS[-1]))
    lengths = [min(length, model.context) for length in grid.lengths or LENGTHS] * len(grid.depths or DEPTHS)
    for own in records.by_task.values():  # about four letters a token
        lengths += [min(len(record["prompt"]) // 4, rules.max_length, model.context) for record in own]
    estimate = timedelta(seconds=round(estimated_seconds(model, methods, lengths)))
    print(f"{len(lengths):,} prompts by {len(methods)} methods: roughly {estimate} from the start.", flush=True)
    return [
        run_needle(model, methods, given.out, haystack, grid, given.seed),
        run_longbench(model, methods, given.out, records, rules, given.seed),
    ]
