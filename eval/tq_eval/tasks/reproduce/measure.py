"""The paper's methods, grid and protocol, beside the default recipe."""

import textwrap
from argparse import Namespace
from dataclasses import replace

import torch

from ...bench.shapes import llama_8b
from ...inputs import paper
from ...inputs.errors import UserError
from ...running.experiment import Experiment
from ...running.methods import FULL
from ...running.models import Model
from ...running.runs import Run
from ...running.schedule import work_through
from ..longbench import lengths
from ..longbench.data import Records, generated_records, load_records
from ..longbench.measure import Rules, start_longbench
from ..longbench.scores import TASKS
from ..needle.measure import NEW_TOKENS, Grid, read_haystack, start_needle
from .forecast import Forecast, Prompt, Sizes, assumptions

METHODS = [
    *("turboquant:3.5", "turboquant:2.5", "paper:3.5", "paper:2.5", "paper-script:3.5", "paper-script:2.5"),
    *("kivi:4", "kivi:2", "polarquant", "snapkv:0.25", "pyramidkv:0.25"),
    *("kivi:4:sinks=4", "kivi:2:sinks=4"),  # with the exact first tokens that ours has, as in docs/results.md
]
_QUICK_LENGTHS, _QUICK_DEPTHS, _QUICK_RECORDS = (600, 1200), (22, 67), 1


class Reproduction:
    def __init__(self, given: Namespace) -> None:
        self.given = given
        self.model = Model.of(given, default=paper.SMALL_MODEL if given.quick else paper.MODEL)
        self.grid, self.rules = Grid(given.lengths, given.depths), Rules(given.protocol, given.max_length)
        if given.quick:
            self.grid = Grid(given.lengths or _QUICK_LENGTHS, given.depths or _QUICK_DEPTHS)
            self.rules = Rules(given.protocol, min(given.max_length, _QUICK_LENGTHS[-1]))

    def _records(self) -> Records:
        given = self.given
        if given.quick and given.data is None:
            return generated_records(given.tasks)
        limit = given.limit or (_QUICK_RECORDS if given.quick else None)
        return load_records(given.tasks, given.data, given.prompts, limit)

    def _forecast(self, lengths_by_task: dict[str, list[int]]) -> Forecast:
        model, longest = self.model, min(self.rules.max_length, self.model.context)
        needle_lengths, depths = self.grid.within(model.context)
        prompts = [Prompt(length, NEW_TOKENS) for length in needle_lengths] * len(depths)
        for task, counts in lengths_by_task.items():
            prompts += [Prompt(min(tokens, longest), TASKS[task].new_tokens) for tokens in counts]
        is_chosen = model.dtype_name != "auto"
        dtype_on_a_gpu = model.dtype if is_chosen else model.config.dtype or torch.float32
        methods = Experiment.of(self.given, model, METHODS).methods
        return Forecast(Sizes.of(model.config, dtype_on_a_gpu), prompts, methods, self.given.ratio)

    def dry_run(self) -> str:
        """What the run would take, from the model's config at most.

        The paper's model is gated, so its sizes are built in.
        """
        given, assumed = self.given, assumptions()
        if self.model.name == paper.MODEL:
            self.model.config = llama_8b()
            self.model.config.update({"max_position_embeddings": paper.CONTEXT, "dtype": torch.bfloat16})
        if given.data is not None and given.prompts is None:
            raise UserError("A dry run downloads nothing, so --data needs --prompts. Or leave out both.")
        if given.data is None and not given.quick:
            forecast = self._forecast(lengths.typical_lengths(given.tasks, given.limit))
            assumed.append(lengths.ASSUMPTION)
        else:
            forecast = self._forecast(lengths.lengths_of(self._records()))
        lines = [
            self.model.name,
            forecast.summary(given.hours),
            "",
            "These are assumed, and none is measured on an H100:",
        ]
        lines += [textwrap.fill(line, 100, initial_indent="- ", subsequent_indent="  ") for line in assumed]
        return "\n".join([*lines, "", *_for_the_papers_table(forecast)])

    def run(self, deadline: float | None) -> list[Run]:
        """Every input is read before the model is loaded."""
        given, experiment = self.given, Experiment.of(self.given, self.model, METHODS)
        haystack, records = read_haystack(given.haystack or ("builtin" if given.quick else None)), self._records()
        print(self._forecast(lengths.lengths_of(records)).summary(given.hours), flush=True)
        started = [start_needle(experiment, haystack, self.grid), start_longbench(experiment, records, self.rules)]
        work_through([work for _, work in started], deadline)
        return [run for run, _ in started]


def _for_the_papers_table(forecast: Forecast) -> list[str]:
    methods = [method for method in paper.LONGBENCH if method != FULL]
    (least, most), (table_least, table_most) = forecast.hours(), replace(forecast, methods=[FULL, *methods]).hours()
    cost = f"That takes {table_least:.1f} to {table_most:.1f} hours"
    if table_least < least and table_most < most:
        cost += f", and saves {least - table_least:.1f} to {most - table_most:.1f}"
    return ["For the rows of the paper's own LongBench table, pass:", f"  --methods {','.join(methods)}", f"{cost}."]
