"""Every command and task. A new one adds its modules, and a line here."""

import importlib
from types import ModuleType

# A command's module in `commands`, and the tasks that it runs. The same module name in `report` shows those.
_COMMANDS = {
    "demo": (),
    "profile": (),
    "fidelity": ("fidelity",),
    "needle": ("needle", "multi-needle"),
    "longbench": ("longbench",),
    "lm_eval": ("lm-eval",),
    "score": (),
    "reproduce": (),
    "report": (),
    "bench": (),
    "distortion": ("distortion",),
    "recall": ("recall",),
}


def commands() -> dict[str, ModuleType]:
    return {name.replace("_", "-"): importlib.import_module(f"tq_eval.commands.{name}") for name in _COMMANDS}


def report_module(task: str) -> ModuleType | None:
    """It has `section(run, methods, against)` and `plots(run, methods)`."""
    names = [name for name, tasks in _COMMANDS.items() if task in tasks]
    return importlib.import_module(f"tq_eval.report.{names[0]}") if names else None
