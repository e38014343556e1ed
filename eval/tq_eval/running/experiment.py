"""What every task that compares methods on a model is given."""

from argparse import Namespace
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..inputs.arguments import METHODS
from .methods import FULL, Name, make_cache
from .models import Model
from .runs import SETTINGS, Run


@dataclass(frozen=True)
class Experiment:
    model: Model
    methods: list[str]  # the full cache first
    out: Path
    seed: int
    ratio: float | None = None

    @classmethod
    def of(cls, given: Namespace, model: Model | None = None, default_methods: list[str] = METHODS) -> "Experiment":
        """Each method is built once, to see that it can be."""
        model = model or Model.of(given)
        if given.ratio is not None:
            default_methods = [Name.parse(method).with_number(None) for method in default_methods]
        methods = list(dict.fromkeys([FULL, *(given.methods or default_methods)]))
        for method in methods:
            make_cache(method, model.config)
        return cls(model, methods, given.out, given.seed, given.ratio)

    def for_task(self, task: str) -> "Experiment":
        """A folder that does not record `thinking` left that to the chat template, and goes on so."""
        folder = self.out / task
        if self.model.thinks or not (folder / SETTINGS).exists() or "thinking" in Run.open(folder).settings:
            return self
        return replace(self, model=self.model.with_thinking(None))

    def start(self, task: str, settings: dict[str, Any], samples: int) -> Run:
        shared = {"methods": self.methods, "seed": self.seed, "ratio": self.ratio}
        thinking = {} if self.model.thinks is None else {"thinking": self.model.thinks}
        return Run.start(self.out, task, self.model.identity | settings | shared | thinking, samples)
