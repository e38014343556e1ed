"""Generation on LongBench-E, by its official rules or by those of the TurboQuant authors' script."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from ...inputs.errors import UserError
from ...inputs.files import digest
from ...running.answering import Stopping, answers
from ...running.methods import checked_methods
from ...running.models import Model
from ...running.runs import Row, Run
from .data import Records
from .scores import TASKS, Record, score_row

_TEMPLATE_ROOM = 128  # tokens that a chat template and tokenizing again may add


@dataclass(frozen=True)
class Rules:
    protocol: str
    max_length: int

    def prompt(self, model: Model, task: str, text: str) -> list[int]:
        limit = min(self.max_length, model.context - TASKS[task].new_tokens - _TEMPLATE_ROOM)
        if limit < 2:
            raise UserError(f"The context of {model.name} is too short for {task}. Leave it out of --tasks.")
        tokens = model.encode(text)
        if len(tokens) > limit:
            text = model.decode(tokens[: limit // 2]) + model.decode(tokens[-(limit // 2) :])
        return model.encode_chat(text) if self.protocol == "official" and TASKS[task].is_chat else model.encode(text)

    def stopping(self, model: Model, task: str) -> Stopping:
        most = TASKS[task].new_tokens
        if self.protocol == "paper":  # nothing after the cut can change the prediction
            return Stopping(most, model.tokenizer_ends, is_finished=lambda text: self.prediction(text) != text.strip())
        if task == "samsum":
            return Stopping(most, model.tokenizer_ends | {model.newline}, at_once=False)
        return Stopping(most, model.end_tokens)

    def prediction(self, text: str) -> str:
        return text if self.protocol == "official" else text.strip().split("\n")[0].split("  ")[0]


def run_longbench(model: Model, methods: list[str], out: Path, records: Records, rules: Rules, seed: int) -> Run:
    methods = checked_methods(methods, model.config)
    samples = {f"{task}/{nth:05}": (task, one) for task, own in records.by_task.items() for nth, one in enumerate(own)}
    for task in records.by_task:
        rules.prompt(model, task, "")  # refuses a context that is too short
    settings = model.identity | asdict(rules) | {"methods": methods, "seed": seed, "source": records.source}
    settings |= {"tasks": {task: len(own) for task, own in records.by_task.items()}, "records": digest(records.by_task)}
    run = Run.start(out, "longbench", settings, len(samples))

    def measure(sample: str, wanted: list[str]) -> Iterator[Row]:
        task, record = samples[sample]
        prompt = rules.prompt(model, task, record["prompt"])
        for method, text, bits, _ in answers(model, wanted, seed, prompt, rules.stopping(model, task)):
            prediction = rules.prediction(text)
            found = {"response": prediction, "score": score_row(task, prediction, record), "bits": bits}
            yield {"method": method, "sample": sample, "task": task, **found}

    run.work(list(samples), lambda sample: [sample], measure)
    if run.is_complete():
        _export(run, samples)
    return run


def _export(run: Run, samples: dict[str, tuple[str, Record]]) -> None:
    """predictions/<method>/<task>.jsonl, for `tq-eval score` and LongBench's own scorer."""
    files = defaultdict(list)
    for row in run.rows():
        task, record = samples[row["sample"]]
        gold = {field: value for field, value in record.items() if field != "prompt"}
        path = run.folder / "predictions" / re.sub(r"[^\w.-]", "-", row["method"]) / f"{task}.jsonl"
        files[path].append(json.dumps({"pred": row["response"], **gold}) + "\n")
    for path, lines in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(lines), encoding="utf-8")
