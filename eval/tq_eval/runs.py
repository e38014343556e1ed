"""A run's folder: its settings, and samples appended as they finish, so that it can be resumed and sharded."""

import importlib.metadata
import json
import os
import platform
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from tqdm import tqdm

from .errors import UserError
from .files import parse_object, read_object

VERSION = 1
SETTINGS = "run.json"

Row = dict[str, Any]  # always has "method" and "sample"
Job = TypeVar("Job")


def environment() -> dict[str, Any]:
    installed = {found.name: found.version for found in importlib.metadata.distributions()}
    processor = torch.cpu.get_capabilities()["cpu_name"]
    return {
        "versions": {name: installed.get(name) for name in ("tq-hf", "torch", "transformers", "triton", "numba")},
        "python": platform.python_version(),
        "hardware": torch.cuda.get_device_name() if torch.cuda.is_available() else processor,
        "threads": torch.get_num_threads(),
    }


@dataclass(frozen=True)
class Run:
    folder: Path
    task: str
    settings: dict[str, Any]
    expected: int
    environment: dict[str, Any]

    @classmethod
    def open(cls, folder: Path) -> "Run":
        stored = read_object(folder / SETTINGS)
        if not isinstance(stored.get("version"), int) or not {"task", "settings", "expected", "environment"} <= set(
            stored
        ):
            raise UserError(f"{folder / SETTINGS} was not written by tq-eval.")
        if stored["version"] > VERSION:
            raise UserError(f"{folder} has format version {stored['version']}, newer than {VERSION}. Upgrade tq-hf.")
        return cls(folder, stored["task"], stored["settings"], stored["expected"], stored["environment"])

    @classmethod
    def start(cls, out: Path, task: str, settings: dict[str, Any], expected: int) -> "Run":
        """The run in out/task, new or to be resumed."""
        folder, settings = out / task, json.loads(json.dumps(settings))
        if not (folder / SETTINGS).exists():
            folder.mkdir(parents=True, exist_ok=True)
            stored = {"version": VERSION, "task": task, "settings": settings, "expected": expected}
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                partial = Path(scratch, "partial")
                partial.write_text(json.dumps(stored | {"environment": environment()}, indent=1), encoding="utf-8")
                partial.replace(folder / SETTINGS)
        run = cls.open(folder)
        for name, value in settings.items():
            if run.settings.get(name) != value:
                raise UserError(
                    f"{folder} holds a run with {name}={run.settings.get(name)!r}, not {value!r}. Use another --out."
                )
        return run

    def rows(self) -> list[Row]:
        """Finished samples in a fixed order, however they were sharded. A line cut short by a kill is not one."""
        rows = {}
        for shard in sorted(self.folder.glob("samples-*.jsonl")):
            for number, line in enumerate(shard.read_text(encoding="utf-8-sig").split("\n")[:-1], 1):
                if line.strip():
                    row = parse_object(line, shard, number)
                    if row.get("method") not in self.settings["methods"] or "sample" not in row:
                        raise UserError(f"{shard}:{number}: not a sample of this run.")
                    rows[self.settings["methods"].index(row["method"]), row["sample"]] = row
        return [rows[key] for key in sorted(rows)]

    def is_complete(self) -> bool:
        return len(self.rows()) >= self.expected

    def work(
        self,
        jobs: Sequence[Job],
        samples: Callable[[Job], Iterable[str]],
        measure: Callable[[Job, list[str]], Iterable[Row]],
    ) -> None:
        """Measure this process's share of the jobs, each for the methods that lack one of its samples."""
        # Set by `accelerate launch`. Processes never wait for each other, so no process group is needed.
        rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        done = {(row["method"], row["sample"]) for row in self.rows()}
        share = jobs[rank::world]
        wanted = [[(method, sample) for method in self.settings["methods"] for sample in samples(job)] for job in share]
        total, left = sum(map(len, wanted)), sum(len(set(pairs) - done) for pairs in wanted)
        with (
            (self.folder / f"samples-{rank}.jsonl").open("ab+") as shard,
            tqdm(desc=self.task, total=total, initial=total - left, smoothing=0, disable=rank > 0) as progress,
        ):
            shard.seek(0)
            shard.truncate(shard.read().rfind(b"\n") + 1)
            for job, pairs in zip(share, wanted, strict=True):
                methods = list(dict.fromkeys(method for method, sample in pairs if (method, sample) not in done))
                for row in measure(job, methods) if methods else ():
                    if (row["method"], row["sample"]) not in done:
                        shard.write(json.dumps(row).encode() + b"\n")
                        shard.flush()
                        progress.update()
