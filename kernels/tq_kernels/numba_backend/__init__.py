"""The CPU back end: vectorized Numba kernels on as many threads as torch uses, compiled once and cached on disk."""

import math
import threading
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from ..backend import Backend
from ..format import PAGE, History, Pages, page_count
from . import attend, codes
from .pages import ROWS, addresses

_KINDS = {
    torch.float32: attend.FLOAT32,
    torch.bfloat16: attend.BFLOAT16,
    torch.float16: attend.FLOAT16,
    torch.bool: attend.BOOL,
}
_FEW_QUERIES = 8  # above this, decoding once for a BLAS product beats unpacking for every query

# Numba's fallback threading layer aborts the process if two threads enter it together.
_lock = threading.Lock()
_thread_state = threading.local()


def _run(kernel: Any, *arguments: Any) -> None:
    threads = torch.get_num_threads()
    with _lock:
        if getattr(_thread_state, "threads", None) != threads:
            numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
            if torch.get_num_threads() != threads:  # starting Numba's pool resets the OpenMP count they share
                torch.set_num_threads(threads)
            _thread_state.threads = threads
        kernel(*arguments)


class NumbaBackend(Backend):
    name = "numba"

    def encode(self, coords: Tensor, pages: Pages, segment: int, start: int) -> None:
        described = pages.codec.segments[segment]
        tokens = coords.flatten(0, 1).contiguous().numpy()
        _run(codes.encode, tokens, addresses(pages), segment, start, int(described.fit), described.radius)

    def decode(self, pages: Pages, first: int, last: int) -> Tensor:
        rotation = pages.codec.rotation
        coords = rotation.new_empty((*pages.words.shape[:2], len(rotation), (last - first) * PAGE))
        _run(codes.decode, addresses(pages), first, coords.flatten(0, 1).numpy())
        return coords.mT

    def score(self, folded: Tensor, pages: Pages, first: int, last: int) -> Tensor:
        if len(folded) > _FEW_QUERIES:
            return super().score(folded, pages, first, last)
        scores = folded.new_zeros((len(folded), last - first, PAGE))
        _run(codes.score, addresses(pages), first, folded.contiguous().numpy(), scores.numpy())
        return scores.flatten(1)

    def pages_to_score(self, folded: Tensor) -> int:
        return super().pages_to_score(folded) if len(folded) > _FEW_QUERIES else 1024

    def attend(self, query: Tensor, history: History, mask: Tensor | None, scale: float) -> Tensor:
        keys, values, sink_positions, packed, recent = history
        batch, query_heads, length, _ = query.shape
        _, heads, tail_capacity, dim = values.tail.shape
        key_kind, value_kind = _KINDS[keys.tail.dtype], _KINDS[values.tail.dtype]
        exact = (
            *(keys.sinks.data_ptr(), key_kind, values.sinks.data_ptr(), value_kind),
            *(keys.tail.data_ptr(), key_kind, values.tail.data_ptr(), value_kind),
            *(sink_positions.data_ptr(), sink_positions.shape[1], tail_capacity, packed, recent),
        )
        masking: tuple[int, ...] = (0, attend.NO_MASK, 0, 0, 0, 0)
        if mask is not None:
            mask = (mask if mask.dtype == torch.bool else mask.float()).expand(
                batch, query_heads, length, packed + recent
            )
            masking = (mask.data_ptr(), _KINDS[mask.dtype], *mask.stride())
        rows = query_heads // heads * length
        threads = torch.get_num_threads()
        # Enough splits for the tasks to divide evenly among the threads, unless they would be too short to pay.
        splits = min(threads // math.gcd(threads, batch * heads * -(-rows // ROWS)), 1 + page_count(packed) // 2)
        output, dtype = np.zeros((batch, query_heads, length, dim), np.float32), query.dtype
        # A call into torch costs microseconds even when it has nothing to do, and a small model notices.
        floats = np.ascontiguousarray((query if dtype == torch.float32 else query.float()).numpy(force=True))
        _run(
            attend.attend,
            floats,
            *(addresses(keys.pages), addresses(values.pages), exact, masking),
            *(float(scale), splits, torch.finfo(dtype).max, output.reshape(batch * heads, rows, dim)),
        )
        return torch.from_numpy(output) if dtype == torch.float32 else torch.from_numpy(output).to(dtype)
