"""What one answer costs a user: the peak of the whole process, and the wait for the first token.

Each way of answering runs in a process of its own, since an allocator keeps what an earlier one has freed.
"""

import contextlib
import multiprocessing
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import psutil
import torch
from torch import Tensor

import tq_hf
from tq_hf.internals import automatic_chunk, reporting, without_cudnn

from .timing import Generation, timed_generate

_WARM_UP_TOKENS = 1200  # enough to reach every kernel
_SAMPLING_SECONDS = 0.002
Outcome = TypeVar("Outcome")


class Way(NamedTuple):
    """How a prompt is answered: with transformers' own cache, whole or in chunks, or with these options of `enable`."""

    is_chunked: bool = False
    options: dict[str, Any] | None = None


STOCK, STOCK_IN_CHUNKS = Way(), Way(is_chunked=True)


@dataclass
class Peak:
    """The peak of resident memory on a CPU, and of what torch has reserved on a GPU."""

    before_bytes: int
    most_bytes: int

    @property
    def rise_bytes(self) -> int:
        return self.most_bytes - self.before_bytes


def in_new_process(function: Callable[..., Outcome], *arguments: Any) -> Outcome:
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def measured_answer(network: Any, prompt: Tensor, way: Way, **options: Any) -> tuple[Generation, Peak]:
    """Answer once, and measure what that costs.

    It leaves the model enabled if the way is ours. The options are `generate`'s.
    """
    if way.options is not None:
        tq_hf.enable(network, **way.options)
    chunk = automatic_chunk(network.config, network.device.type, rows=1)
    options |= {"prefill_chunk_size": chunk} if way.is_chunked else {}
    with without_cudnn(), reporting(lambda: f"reading {prompt.shape[1]:,} tokens and then answering"):
        warm_up = options | {"max_new_tokens": 2, "prefill_chunk_size": 256}
        timed_generate(network, prompt[:, -_WARM_UP_TOKENS:], None, **warm_up)
        with _watching_memory(network.device) as peak:
            generation = timed_generate(network, prompt, None, **options)
    return generation, peak


@contextlib.contextmanager
def _watching_memory(device: torch.device) -> Iterator[Peak]:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
        yield (peak := Peak(torch.cuda.memory_reserved(device), 0))
        peak.most_bytes = torch.cuda.max_memory_reserved(device)
        return
    process, has_ended = psutil.Process(), threading.Event()
    peak = Peak(process.memory_info().rss, process.memory_info().rss)

    def watch() -> None:  # the system's own record would be that of loading the weights
        while not has_ended.wait(_SAMPLING_SECONDS):
            peak.most_bytes = max(peak.most_bytes, process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield peak
    finally:
        has_ended.set()
