"""`make gpu-check`: the GPU's tests and timings in named parts, the most telling first.

Each part writes its output to OUT/<part>/ as it goes, and is stopped before it has taken ten minutes. Compiled kernels
are kept on disk, so a part that was stopped gets further when it is run again.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
LIMIT_SECONDS = 570


class Part(NamedTuple):
    tests: tuple[str, ...] = ()  # pytest's arguments
    timings: tuple[str, ...] = ()  # parts of `tq-eval bench`, which run after the tests

    def commands(self, folder: Path) -> list[list[str]]:
        pytest = [sys.executable, "-m", "pytest", "-v", "-n", "auto", "--maxprocesses", "12"]
        bench = [sys.executable, "-m", "tq_eval", "bench", "--out", str(folder), "--parts"]
        return [
            [*command, *arguments] for command, arguments in ((pytest, self.tests), (bench, self.timings)) if arguments
        ]


_ON_GPU, _SWEEPS = "(triton or gpu)", "(every_recipe_and_head_size or every_width)"
PARTS = {
    "first": Part(tests=("tests/hf/cache/test_gpu.py",), timings=("generate",)),
    "attention": Part(tests=("tests/kernels/test_attention.py", "-k", f"{_ON_GPU} and not {_SWEEPS}")),
    "layer": Part(timings=("layer",)),
    "cache": Part(
        tests=("tests/hf", "--ignore", "tests/hf/serving", "--ignore", "tests/hf/cache/test_gpu.py", "-k", _ON_GPU)
    ),
    "packing": Part(tests=("tests/kernels", "--ignore", "tests/kernels/test_attention.py", "-k", _ON_GPU)),
    "widths": Part(tests=("tests/kernels/test_attention.py", "-k", f"{_ON_GPU} and {_SWEEPS}")),
    "prompt": Part(timings=("prompt", "chunk", "latent")),
    "model": Part(timings=("model",)),
    "serving": Part(timings=("serving", "prefixes", "restarts")),
    "compiled": Part(timings=("compiled",)),
    "search": Part(timings=("search",)),
}


def run_part(commands: list[list[str]], log: Path, limit_seconds: float) -> str:
    """Returns "passed", "failed" or "stopped". A failure does not keep the next command from running."""
    deadline, codes = time.monotonic() + limit_seconds, []
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([".", "kernels", "eval"]), "PYTHONUNBUFFERED": "1"}
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with log.open("w", buffering=1) as file:
        for command in commands:
            with subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True, **output) as process:
                stopper = threading.Timer(deadline - time.monotonic(), _stop, [process])
                stopper.start()
                try:
                    for line in process.stdout:
                        print(line, end="", flush=True)
                        file.write(line)
                    codes.append(process.wait())
                finally:
                    stopper.cancel()
                    _stop(process)
            if time.monotonic() >= deadline:
                return "stopped"
    return "failed" if any(codes) else "passed"


def _stop(process: subprocess.Popen[str]) -> None:
    """With its workers, which would go on holding the GPU."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--out", type=Path, default=Path("results"))
    given, outcomes = parser.parse_args(), []
    for name in given.parts:
        folder, start = given.out.resolve() / name, time.monotonic()
        folder.mkdir(parents=True, exist_ok=True)
        outcomes.append(run_part(PARTS[name].commands(folder), folder / "log.txt", LIMIT_SECONDS))
        line = f"{name}: {outcomes[-1]} after {time.monotonic() - start:.0f} s"
        print(line, flush=True)
        with (given.out / "summary.txt").open("a") as summary:
            print(line, file=summary)
    sys.exit(set(outcomes) != {"passed"})


if __name__ == "__main__":
    main()
