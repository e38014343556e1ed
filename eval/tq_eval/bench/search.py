"""One query against VectorIndex, and against exact float32 search."""

import functools
from collections.abc import Iterator

import numpy as np
import torch

from tq_hf import VectorIndex

from .meters import Result, interleaved, require_close, seconds
from .shapes import DENSE, Workload, ours

_DIM, _TOP = 384, 10


def single_query(work: Workload, device: torch.device) -> Iterator[Result]:
    vectors = torch.nn.functional.normalize(torch.randn(work.vectors, _DIM, device=device), dim=1)
    query, case = vectors[7].clone(), f"{work.vectors:,} vectors of {_DIM}"
    forms = [lambda: (vectors @ query).topk(_TOP)]
    if device.type == "cpu":  # NumPy's BLAS is the faster one on some CPUs
        forms.append(lambda: torch.from_numpy(np.dot(vectors.numpy(), query.numpy())).topk(_TOP))
    timers = {DENSE: functools.partial(seconds, min(forms, key=lambda form: seconds(form, 3)), 10)}
    held = {DENSE: vectors.nbytes}
    for bits in (4, 2):
        index = VectorIndex(_DIM, bits, device=device)
        index.add(vectors)
        scores, ids = index.search(query, 1)
        require_close("search", scores, vectors[ids] @ query, 0.02)
        timers[ours(bits)] = functools.partial(seconds, functools.partial(index.search, query, _TOP), 10)
        held[ours(bits)] = index.nbytes
    for name, result in interleaved(f"one search, {case}", timers, work.layer_rounds).items():
        result.bytes_read = held[name]
        yield result
    yield from (Result.of_bytes(f"index size, {case}", name, size) for name, size in held.items())
