"""Time, memory and bandwidth."""

import gc
import itertools
import os
import statistics
import time
import tracemalloc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile, record_function


@dataclass
class Result:
    """A cost, so less is better: seconds, or bytes."""

    case: str
    contender: str
    unit: str
    median: float
    lowest: float
    highest: float
    bytes_read: int | None = None
    note: str = ""
    failed: bool = False

    @classmethod
    def out_of_memory(cls, case: str, contender: str) -> "Result":
        return cls(case, contender, unit="", median=0, lowest=0, highest=0, note="out of memory", failed=True)

    @classmethod
    def of_seconds(cls, case: str, contender: str, samples: list[float]) -> "Result":
        return cls(case, contender, "seconds", statistics.median(samples), lowest=min(samples), highest=max(samples))

    @classmethod
    def of_bytes(cls, case: str, contender: str, nbytes: float, note: str = "") -> "Result":
        return cls(case, contender, unit="bytes", median=nbytes, lowest=nbytes, highest=nbytes, note=note)


def seconds(action: Callable[[], Any], repeats: int = 1) -> float:
    """Wall-clock time of one call, with the device's queue drained before and after."""
    drain = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    drain()
    start = time.perf_counter()
    for _ in range(repeats):
        action()
    drain()
    return (time.perf_counter() - start) / repeats


def kernel_timer(actions: Sequence[Callable[[], Any]]) -> Callable[[], float]:
    """The mean of actions that each read their own buffers, so that none finds its data in the chip's cache.

    On a GPU the kernels are replayed from a CUDA graph, so that Python's time is left out.
    """

    def run_all() -> None:
        for action in actions:
            action()

    run_all()
    if torch.cuda.is_available():
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            run_all()
        graph.actions = actions  # type: ignore[attr-defined]  # a graph does not keep the tensors it reads alive
        return lambda: seconds(graph.replay, 20) / len(actions)
    repeats = max(1, min(50, int(0.1 / seconds(run_all))))
    return lambda: seconds(run_all, repeats) / len(actions)


def interleaved(
    case: str, timers: Mapping[str, Callable[[], float]], rounds: int, warm_up: Callable[[str], Any] | None = None
) -> dict[str, Result]:
    """Contenders take turns, so that a drift in the machine's speed meets all alike."""
    samples: dict[str, list[float]] = {name: [] for name in timers}
    results = {name: Result.out_of_memory(case, name) for name in timers}
    for _ in range(rounds):
        for name in list(samples):
            gc.collect()
            try:
                if warm_up is not None and not samples[name]:
                    warm_up(name)
                samples[name].append(timers[name]())
            except torch.OutOfMemoryError:
                del samples[name]
    for name, readings in samples.items():
        results[name] = Result.of_seconds(case, name, readings)
    return results


def peak_bytes(prepare: Callable[[], Any], action: Callable[[Any], Any]) -> int:
    """The most that is allocated during `action(prepare())`, beyond what was there before `prepare`."""
    gc.collect()
    if torch.cuda.is_available():
        before = torch.cuda.memory_allocated()
        prepared = prepare()
        torch.cuda.reset_peak_memory_stats()
        action(prepared)
        return torch.cuda.max_memory_allocated() - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs each start and stop
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        prepared = prepare()
        tracemalloc.start()  # sees what NumPy and Numba allocate; its peak is added in full
        with record_function("action"):
            action(prepared)
        outside_torch = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())  # type: ignore[union-attr]
    start = next(nth for nth, event in enumerate(events) if event.name() == "action")
    levels = list(itertools.accumulate(event.nbytes() if event.name() == "[memory]" else 0 for event in events))
    return max(levels[start:]) + outside_torch


def bandwidth_ceiling(device: torch.device) -> float:
    """Bytes a second of a plain read of a buffer far larger than any cache on the chip."""
    buffer = torch.ones(1 << (29 if device.type == "cuda" else 27), device=device)
    return buffer.nbytes / min(seconds(buffer.sum, 3) for _ in range(5))


def require_close(name: str, actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> float:
    """Raise unless two results agree, and return their relative error."""
    error = float((actual.float() - expected.float()).norm() / expected.float().norm())
    if not error <= tolerance:
        raise AssertionError(f"{name} is wrong (relative error {error:.3g}), so it will not be timed.")
    return error
