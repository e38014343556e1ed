"""LongBench's records, with their prompts filled in."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...inputs import downloads, prose
from ...inputs.errors import UserError
from ...inputs.files import File, files_in, read_object, read_records
from .scores import TASKS, TEXT, Record, gold_fields

OFFICIAL_SET = "LongBench-E"


@dataclass(frozen=True)
class Records:
    source: str
    by_task: dict[str, list[Record]]  # each has "prompt", "answers", "all_classes" and "length"


def checked_tasks(tasks: Sequence[str] | None) -> list[str]:
    for task in tasks or ():
        if task not in TASKS:
            raise UserError(f"Unknown task {task!r}. Use some of {', '.join(TASKS)}.")
    return [task for task in TASKS if task in (tasks or TASKS)]


def spread(records: list[Any], limit: int | None) -> list[Any]:
    """At most so many records. The files are sorted by length, so they are taken evenly."""
    count = min(limit or len(records), len(records))
    return [records[nth * len(records) // count] for nth in range(count)]


def load_records(tasks: Sequence[str] | None, data: Path | None, prompts: Path | None, limit: int | None) -> Records:
    tasks = checked_tasks(tasks)
    if data is not None and not data.is_dir():
        raise UserError(f"{data}: no such folder.")
    folder = data or downloads.longbench_records()
    files = {task: _file_of(task, folder) for task in tasks}
    fields = {"context": TEXT, "input": TEXT}
    loaded = {task: list(read_records(file, fields | dict(gold_fields(task)))) for task, file in files.items()}
    prompts = prompts or downloads.longbench_prompts()
    templates = read_object(prompts)
    for task, records in loaded.items():
        _check_template(templates.get(task), records, f"{prompts}: the template for {task}")
        loaded[task] = [_filled(templates[task], record) for record in spread(records, limit)]
    is_e = all(file.name.lower().endswith("_e.jsonl") for file in files.values())
    return Records(OFFICIAL_SET if is_e else "plain LongBench", loaded)


def _file_of(task: str, folder: File) -> File:
    files = files_in(folder, ".jsonl")
    for name in (f"{task}_e", task):
        if name in files:
            return files[name]
    raise UserError(f"{folder} has neither {task}_e.jsonl nor {task}.jsonl. Choose the tasks it has with --tasks.")


def _check_template(template: object, records: list[Record], place: str) -> None:
    if not isinstance(template, str):
        raise UserError(f"{place} is missing.")
    fields = set(re.findall(r"\{(\w+)\}", template))
    if unknown := sorted(fields - {"context", "input"}):
        raise UserError(f"{place} has the field {{{unknown[0]}}}, but records have only {{context}} and {{input}}.")
    if "context" not in fields:
        raise UserError(f"{place} has no {{context}}.")
    if "input" not in fields and any(record["input"].strip() for record in records):
        raise UserError(f"{place} has no {{input}}, so the records' questions would never be asked.")


def _filled(template: str, record: Record) -> Record:
    prompt = re.sub(r"\{(context|input)\}", lambda field: record[field[1]], template)
    return {"prompt": prompt, **{field: record.get(field) for field in ("answers", "all_classes", "length")}}


def generated_records(tasks: Sequence[str] | None = None) -> Records:
    """Two kinds of question about generated text, which take the pipeline through its paces with no download."""

    def record(seed: int, fact: str, question: str, answer: str) -> Record:
        # The paper's protocol has no chat template, so the model needs a cue to answer at all.
        prompt = f"{prose.log(10, seed, fact, 3 + seed)}\n\nQuestion: {question}\nAnswer:"
        return {"prompt": prompt, "answers": [answer], "all_classes": None, "length": len(prompt.split())}

    names = [
        record(seed, f"The new ship is called {name}.", "What is the new ship called?", name)
        for seed, name in enumerate(("Albatross", "Juniper"))
    ]
    counts = [
        record(seed, f"The harbour has {count} cats.", "How many cats does the harbour have?", count)
        for seed, count in enumerate(("47", "83"))
    ]
    by_task = {"multifieldqa_en": names, "passage_count": counts}
    if missing := [task for task in tasks or () if task not in by_task]:
        raise UserError(f"--quick has stand-ins only for {' and '.join(by_task)}. For {missing[0]}, pass --data.")
    return Records("generated stand-ins for LongBench", {task: by_task[task] for task in tasks or by_task})
