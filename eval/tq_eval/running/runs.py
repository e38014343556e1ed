"""A run's folder: its settings, and samples appended as they finish, so that it can be resumed and sharded."""

import importlib.metadata
import json
import os
import platform
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from tqdm import tqdm

from tq_hf.internals import replacing

from ..inputs.errors import UserError
from ..inputs.files import parse_object, read_object
from .methods import fingerprint
from .schedule import Work, work_through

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


_FIELDS = {"version": int, "task": str, "settings": dict, "expected": int, "environment": dict}
_UNCHECKED_IF_ABSENT = ("model_files", "essays")  # the first release did not record them


@dataclass(frozen=True)
class Run:
    folder: Path
    task: str
    settings: dict[str, Any]  # always has "methods"
    expected: int
    environment: dict[str, Any]
    fingerprints: dict[str, list[str]]  # by method
    asked: tuple[str, ...] = ()  # the methods that this process is to run

    @classmethod
    def open(cls, folder: Path) -> "Run":
        stored = read_object(folder / SETTINGS)
        if isinstance(stored.get("version"), int) and stored["version"] > VERSION:
            raise UserError(f"{folder} has format version {stored['version']}, newer than {VERSION}. Upgrade tq-hf.")
        for name, kind in _FIELDS.items():
            if not isinstance(stored.get(name), kind):
                raise UserError(f"{folder / SETTINGS}: {name!r} is missing or malformed, so tq-eval did not write it.")
        methods, fingerprints = stored["settings"].get("methods"), stored.get("fingerprints", {})
        if not methods or not isinstance(methods, list) or not all(isinstance(method, str) for method in methods):
            raise UserError(f"{folder / SETTINGS}: its settings have no list of 'methods'.")
        if not isinstance(fingerprints, dict):
            raise UserError(f"{folder / SETTINGS}: 'fingerprints' is malformed.")
        return cls(folder, stored["task"], stored["settings"], stored["expected"], stored["environment"], fingerprints)

    @classmethod
    def start(cls, out: Path, task: str, settings: dict[str, Any], samples: int) -> "Run":
        """The run in out/task: new, to be resumed, or to be given more methods. Each method has so many samples."""
        folder, settings = out / task, json.loads(json.dumps(settings))
        asked = settings["methods"]
        fingerprints = {method: fingerprint(method) for method in asked} if "model" in settings else {}
        run, earlier = cls(folder, task, settings, len(asked) * samples, environment(), fingerprints), None
        if (folder / SETTINGS).exists():
            earlier = cls.open(folder)
            earlier._require_same(run)
            methods = list(dict.fromkeys([*earlier.settings["methods"], *asked]))
            run = replace(
                earlier,
                settings=settings | {"methods": methods},
                expected=len(methods) * samples,
                fingerprints=earlier.fingerprints | fingerprints,
            )
        if run != earlier:
            run._write_settings()
        return replace(run, asked=tuple(asked))

    def _require_same(self, new: "Run") -> None:
        for name, value in new.settings.items():
            stored = self.settings.get(name, value if name in _UNCHECKED_IF_ABSENT else None)
            if name == "model_files" and stored != value:
                raise UserError(f"The model's files have changed since {self.folder} was run. Use another --out.")
            is_moved = name == "model" and "model_files" in new.settings and "model_files" in self.settings
            if name != "methods" and not is_moved and stored != value:
                raise UserError(f"{self.folder} holds a run with {name}={stored!r}, not {value!r}. Use another --out.")
        for method, digests in new.fingerprints.items():
            if self.fingerprints.get(method, digests) != digests:
                raise UserError(
                    f"The source or a file of {method} has changed since {self.folder} was run. "
                    "Use another --out, or another name for it."
                )

    def _write_settings(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        stored = {"version": VERSION, "task": self.task, "settings": self.settings, "expected": self.expected}
        stored |= {"environment": self.environment, "fingerprints": self.fingerprints}
        with replacing(self.folder / SETTINGS) as partial:
            partial.write_text(json.dumps(stored, indent=1), encoding="utf-8")

    def rows(self) -> list[Row]:
        """Finished samples in a fixed order, however they were sharded. A line cut short by a kill is not one."""
        rows = {}
        for shard in sorted(self.folder.glob("samples-*.jsonl")):
            for number, line in enumerate(shard.read_bytes().split(b"\n")[:-1], 1):
                if line.strip():
                    row = self._parsed(line, shard, number)
                    rows[self.settings["methods"].index(row["method"]), row["sample"]] = row
        return [rows[key] for key in sorted(rows)]

    def _parsed(self, line: bytes, shard: Path, number: int) -> Row:
        try:
            row = parse_object(line.decode("utf-8-sig"), shard, number)
        except UnicodeDecodeError:
            raise UserError(f"{shard}:{number}: not UTF-8 text. Delete the line, and rerun the command.") from None
        if row.get("method") not in self.settings["methods"] or not isinstance(row.get("sample"), str):
            raise UserError(f"{shard}:{number}: not a sample of this run.")
        return row

    def is_complete(self) -> bool:
        return len(self.rows()) >= self.expected

    def work(
        self,
        jobs: Sequence[Job],
        samples: Callable[[Job], Iterable[str]],
        measure: Callable[[Job, list[str]], Iterable[Row]],
    ) -> None:
        work_through([self.steps(jobs, samples, measure)])

    def steps(
        self,
        jobs: Sequence[Job],
        samples: Callable[[Job], Iterable[str]],
        measure: Callable[[Job, list[str]], Iterable[Row]],
    ) -> Work:
        """Measure this process's share of the jobs, each for the methods that lack one of its samples."""
        # Set by `accelerate launch`. Processes never wait for each other, so no process group is needed.
        rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        done = {(row["method"], row["sample"]) for row in self.rows()}
        share = jobs[rank::world]
        wanted = [[(method, sample) for method in self.asked for sample in samples(job)] for job in share]
        total, left = sum(map(len, wanted)), sum(len(set(pairs) - done) for pairs in wanted)
        if not left:
            print(f"Nothing is left to run: {self.folder} already holds these results.", file=sys.stderr)
            return
        with (
            (self.folder / f"samples-{rank}.jsonl").open("ab+") as shard,
            tqdm(desc=self.task, total=total, initial=total - left, smoothing=0, disable=rank > 0) as progress,
        ):
            shard.seek(0)
            shard.truncate(shard.read().rfind(b"\n") + 1)
            for job, pairs in zip(share, wanted, strict=True):
                methods = list(dict.fromkeys(method for method, sample in pairs if (method, sample) not in done))
                if not methods:
                    continue
                for row in measure(job, methods):
                    if (row["method"], row["sample"]) not in done:
                        shard.write(json.dumps(row).encode() + b"\n")
                        shard.flush()
                        progress.update()
                yield
