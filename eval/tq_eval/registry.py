"""Every command and task. A new task adds its folder under `tasks`, and a line to each table here."""

import importlib
from types import ModuleType

# A command's module has `ABOUT`, `add_arguments(parser)` and `run(given)`.
_COMMANDS = {
    "demo": "tasks.demo.command",
    "fit": "tasks.fit.command",
    "profile": "tasks.profile.command",
    "fidelity": "tasks.fidelity.command",
    "generation": "tasks.generation.command",
    "needle": "tasks.needle.command",
    "longbench": "tasks.longbench.command",
    "lm-eval": "tasks.lm_eval.command",
    "score": "tasks.longbench.score_command",
    "reproduce": "tasks.reproduce.command",
    "report": "report.command",
    "bench": "bench.command",
    "distortion": "tasks.distortion.command",
    "recall": "tasks.recall.command",
}
# By a result folder's task. A report's module has `section(run, methods, against)`, `plots(run, methods, looks)`,
# and perhaps `plots_across(runs, looks)`.
_REPORTS = {
    "fidelity": "tasks.fidelity.report",
    "generation": "tasks.generation.report",
    "needle": "tasks.needle.report",
    "multi-needle": "tasks.needle.report",
    "longbench": "tasks.longbench.report",
    "lm-eval": "tasks.lm_eval.report",
    "distortion": "tasks.distortion.report",
    "recall": "tasks.recall.report",
}


def commands() -> dict[str, ModuleType]:
    return {name: importlib.import_module(f"tq_eval.{module}") for name, module in _COMMANDS.items()}


def report_module(task: str) -> ModuleType | None:
    return importlib.import_module(f"tq_eval.{_REPORTS[task]}") if task in _REPORTS else None
