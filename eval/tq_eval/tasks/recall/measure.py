"""Cosine search with VectorIndex, and with FAISS's product quantizer and RaBitQ at the same code size."""

import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import faiss
import numpy as np
import torch

from tq_hf import VectorIndex

from ...inputs.errors import UserError
from ...inputs.files import array_digest
from ...inputs.vectors import unit
from ...running.runs import Row, Run

METHODS = ["rescaled", "mse", "prod", "faiss-pq", "faiss-rabitq", "faiss-pq-fastscan", "faiss-rabitq-fastscan"]
RANKS = (1, 2, 4, 8, 16, 32, 64)
_BITS = (2, 4)
_PQ_CENTROIDS = 256


def _build(method: str, bits: int, vectors: np.ndarray, seed: int) -> Any:
    dim = vectors.shape[1]
    if not method.startswith("faiss"):
        index: Any = VectorIndex(dim, bits, variant=method, seed=seed)
    else:
        description = {
            "faiss-pq": f"PQ{dim * bits // 8}np",
            "faiss-pq-fastscan": f"PQ{dim * bits // 4}x4fs",
            "faiss-rabitq": f"RR,RaBitQ{bits}",  # it assumes a random rotation, which FAISS leaves to the caller
            "faiss-rabitq-fastscan": f"RR,RaBitQfs{bits}",
        }[method]
        # On unit vectors L2 ranks as the cosine does, and it is what a product quantizer's codebooks are fitted for.
        index = faiss.index_factory(dim, description, faiss.METRIC_L2)
        if method.startswith("faiss-pq"):
            index.pq.cp.min_points_per_centroid = 1  # silences a warning for each sub-quantizer
        elif method == "faiss-rabitq":
            rabitq: Any = faiss.downcast_index(index.index)
            rabitq.qb = 0  # queries stay unquantized, as in ours. Fast scans must round them
        index.train(vectors)
    index.add(vectors)
    return index


def _timed(action: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    return action(*arguments), time.perf_counter() - start


def _others(found: np.ndarray) -> np.ndarray:
    """Each row of ids without its own number, or else without its last id."""
    is_own = found == np.arange(len(found))[:, None]
    return np.take_along_axis(found, is_own.argsort(1, kind="stable"), 1)[:, :-1]


def run_recall(vectors: np.ndarray, query_count: int, out: Path, seed: int) -> Run:
    """Each query is a stored vector, looking for its nearest neighbour besides itself."""
    if len(vectors) < _PQ_CENTROIDS:
        raise UserError(f"There are {len(vectors)} vectors, but a product quantizer needs at least {_PQ_CENTROIDS}.")
    stored = unit(vectors[np.random.default_rng(seed).permutation(len(vectors))])
    stored = np.pad(stored, ((0, 0), (0, -stored.shape[1] % 4)))  # whole bytes at two bits
    queries = stored[:query_count]
    faiss.omp_set_num_threads(torch.get_num_threads())
    nearest = _others(faiss.knn(queries, stored, 2)[1])

    def measure(bits: int, wanted: list[str]) -> Iterator[Row]:
        for method in wanted:
            for count in (1, _PQ_CENTROIDS):  # loads or compiles the kernels for one query and for many
                _build(method, bits, stored[:_PQ_CENTROIDS], seed).search(stored[:count], 1)
            index, build_seconds = _timed(_build, method, bits, stored, seed)
            (_, found), batch_seconds = _timed(index.search, queries, RANKS[-1] + 1)
            found = _others(found)
            singles = [_timed(index.search, query[None], RANKS[-1])[1] for query in queries[:50]]
            yield {
                "method": method,
                "sample": str(bits),
                "bits": bits,
                "recall": [float((found[:, :rank] == nearest).any(1).mean()) for rank in RANKS],
                "build_seconds": build_seconds,
                "batch_seconds": batch_seconds / len(queries),
                "single_seconds": statistics.median(singles),
                "bytes": index.nbytes if isinstance(index, VectorIndex) else faiss.serialize_index(index).nbytes,
            }

    settings = {"methods": METHODS, "seed": seed, "dim": stored.shape[1], "count": len(stored), "ranks": RANKS}
    settings |= {"queries": len(queries), "vectors": array_digest(stored), "faiss": faiss.__version__}
    run = Run.start(out, "recall", settings, len(_BITS))
    run.work(_BITS, lambda bits: [str(bits)], measure)
    return run
