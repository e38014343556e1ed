"""Generation on LongBench-E, by its official rules or by those of the TurboQuant authors' script."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass

from ...inputs.errors import UserError
from ...inputs.files import digest
from ...running.answering import Stopping, answers
from ...running.experiment import Experiment
from ...running.models import Model
from ...running.runs import Row, Run
from ...running.schedule import Work, in_rounds
from .data import Records
from .scores import TASKS, Record, score_row

_TEMPLATE_ROOM = 128  # tokens that a chat template and tokenizing again may add


@dataclass(frozen=True)
class Rules:
    protocol: str
    max_length: int

    def prompt(self, model: Model, task: str, text: str) -> list[int]:
        limit = min(self.max_length, model.context - TASKS[task].new_tokens - model.thinking_tokens - _TEMPLATE_ROOM)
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


def start_longbench(experiment: Experiment, records: Records, rules: Rules) -> tuple[Run, Work]:
    experiment = experiment.for_task("longbench")
    model = experiment.model
    by_task = [
        {f"{task}/{nth:05}": (task, record) for nth, record in enumerate(listed)}
        for task, listed in records.by_task.items()
    ]
    samples = {sample: pair for named in by_task for sample, pair in named.items()}
    for task in records.by_task:
        rules.prompt(model, task, "")  # refuses a context that is too short
    settings = asdict(rules) | {"source": records.source, "records": digest(records.by_task)}
    settings["tasks"] = {task: len(listed) for task, listed in records.by_task.items()}
    run = experiment.start("longbench", settings, len(samples))

    def measure(sample: str, wanted: list[str]) -> Iterator[Row]:
        task, record = samples[sample]
        prompt = rules.prompt(model, task, record["prompt"])
        for answer in answers(experiment, wanted, prompt, rules.stopping(model, task)):
            prediction = rules.prediction(answer.text)
            has_its_line = not TASKS[task].is_chat and "\n" in prediction.strip()  # only one line is scored there
            found = {"response": prediction, "score": score_row(task, prediction, record)}
            found |= {"cut_off": answer.is_cut_off and not has_its_line, **answer.size}
            yield {"method": answer.method, "sample": sample, "task": task, **found}

    def work() -> Work:
        by_length = [sorted(named, key=lambda sample: len(samples[sample][1]["prompt"])) for named in by_task]
        yield from run.steps(in_rounds(by_length), lambda sample: [sample], measure)
        if run.is_complete():
            _export(run, samples)

    return run, work()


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
