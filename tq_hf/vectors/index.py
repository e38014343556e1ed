"""Nearest-neighbour search over the same packed pages as the cache: one block a page, a vector a token."""

import os
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tq_kernels.format import PAGE, Codec, Fit, Segment, page_count
from tq_kernels.plan import plan_of
from tq_kernels.pool import Codebook, Pool, grown_capacity
from tq_kernels.reading import chunks
from tq_kernels.tensors import norms, plain_tensors

from ..checks import MAX_DIM, require_integer
from ..files.codecs import CodecWriter, read_blocks, read_codec
from ..files.container import Format
from ..memory import held_bytes
from ..recipes.tables import build_tables, curved_segment
from . import pages

_FORMAT = Format("tq-hf index", version=2)
_METRICS = ("cosine", "ip")
_VARIANTS = ("rescaled", "mse", "prod")
_QUERY_BLOCK = 1024


class VectorIndex:
    """Top-k search by cosine or inner product over vectors of `bits` bits a dimension. There is no training step.

    Args:
        metric: "cosine", or "ip" for the inner product.
        variant: "mse" and "prod" are the paper's. "rescaled" codes like "mse", searches for each vector's best
            magnification, and stores the scale that makes its inner products unbiased.
    """

    def __init__(
        self,
        dim: int,
        bits: int = 4,
        *,
        metric: str = "cosine",
        variant: str = "rescaled",
        device: str | torch.device = "cpu",
        seed: int = 0,
    ) -> None:
        self._configure(dim, bits, metric, variant, seed)
        with plain_tensors(torch.device(device)):
            codec = self._codec()
            self._pool = Pool.empty(
                Codebook.of(plan_of([codec]), [build_tables(codec, self.seed)], torch.device(device))
            )
            self._ids = torch.empty(0, dtype=torch.int64, device="cpu")  # as long as the pages' capacity
        self._count = self._next_id = 0

    def _configure(self, dim: int, bits: int, metric: str, variant: str, seed: int) -> None:
        for name, given, known in (("metric", metric, _METRICS), ("variant", variant, _VARIANTS)):
            if given not in known:
                raise ValueError(f"Unknown {name} {given!r}. Use one of {', '.join(map(repr, known))}.")
        self.dim, self.bits = require_integer("dim", dim, 2, MAX_DIM), require_integer("bits", bits, 1, 8)
        self.metric, self.variant, self.seed = metric, variant, require_integer("seed", seed, 0)

    def _codec(self) -> Codec:
        channels = self.dim + self.dim % 2
        if self.variant == "rescaled":
            segments = [curved_segment(channels, self.bits)]
        elif self.variant == "mse":
            segments = [Segment(channels, self.bits)]
        else:
            segments = [Segment(channels, self.bits - 1), Segment(channels, 1, Fit.RESIDUAL)]
        return Codec(tuple(segment for segment in segments if segment.width), channels, centred=False)

    def __len__(self) -> int:
        return self._count

    @property
    def nbytes(self) -> int:
        """All storage held: codes, scales, ids, the rotation and spare capacity."""
        return held_bytes(self)

    def add(self, vectors: np.ndarray | Tensor, ids: Any = None) -> None:
        """Add vectors [n, dim] or one [dim]. Without ids they are numbered on from the largest id ever added."""
        rows, start, device = self._rows("vectors", vectors), self._count, self._pool.pages.device
        new_ids = torch.arange(len(rows), device="cpu") + self._next_id if ids is None else _as_ids(ids)
        if len(new_ids) != len(rows):
            raise ValueError(f"There are {len(rows)} vectors but {len(new_ids)} ids.")
        if not len(rows):
            return
        if new_ids.min() < 0 or new_ids.max() >= 2**62:
            raise ValueError("ids must be from 0 to 2^62 - 1; -1 marks a missing search result.")
        if ids is not None:
            unique, counts = new_ids.unique(return_counts=True)
            taken = unique[(counts > 1) | torch.isin(unique, self._ids[:start])]
            if len(taken):
                raise ValueError(
                    f"Duplicate id {int(taken[0])}: ids must be unique. To replace a vector, remove it first."
                )
        with plain_tensors(device):
            self._resize(grown_capacity(len(self._pool.pages), page_count(start + len(rows))))
            for positions in chunks(start, start + len(rows), self.dim, device):
                pages.write(
                    self._pool, positions.start, self._prepared(rows[positions.start - start : positions.stop - start])
                )
            self._ids[start : start + len(rows)] = new_ids
        self._count = start + len(rows)
        self._next_id = max(self._next_id, int(new_ids.max()) + 1)

    def search(self, queries: np.ndarray | Tensor, k: int) -> tuple[Any, Any]:
        """Scores and ids [n, k], best first; tensors for a tensor, else arrays. Missing results are -inf and -1."""
        rows, k = self._rows("queries", queries), require_integer("k", k, 1, 2**24)
        with plain_tensors(self._pool.pages.device):
            scores = torch.full((len(rows), k), -torch.inf, dtype=torch.float32, device="cpu")
            ids = torch.full_like(scores, -1, dtype=torch.int64)
            for start in range(0, len(rows) if self._count else 0, _QUERY_BLOCK):
                block = slice(start, start + _QUERY_BLOCK)
                best, slots = pages.best(self._pool, self._count, self._prepared(rows[block]), min(k, self._count))
                scores[block, : best.shape[1]], ids[block, : best.shape[1]] = best, self._ids[slots.cpu()]
        if isinstance(queries, Tensor):
            return scores.to(queries.device), ids.to(queries.device)
        return scores.numpy(), ids.numpy()

    def _resize(self, capacity: int) -> None:
        if capacity != len(self._pool.pages):
            self._pool = self._pool.resized(capacity)
            self._ids = torch.nn.functional.pad(self._ids, (0, capacity * PAGE - len(self._ids)))

    def remove(self, ids: Any) -> int:
        """Remove these ids, ignoring unknown ones, and return how many vectors went."""
        gone = torch.isin(self._ids[: self._count], _as_ids(ids))
        count = self._count - int(gone.sum())
        holes, last_ones = gone[:count].nonzero()[:, 0], count + (~gone[count:]).nonzero()[:, 0]
        with plain_tensors(self._pool.pages.device):
            self._ids[holes] = self._ids[last_ones]
            pages.move(self._pool, last_ones, holes)
            if 8 * page_count(count) < 7 * len(self._pool.pages):
                self._resize(page_count(count))
        self._count = count
        return len(gone) - count

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file. An existing file is replaced only once the new one is complete."""
        codecs = CodecWriter()
        codecs.numbers(self._pool.codebook)
        blocks = Pool(self._pool.codebook, self._pool.pages[: page_count(self._count)]).block(0)
        tensors = {
            "vectors.words": blocks.codes[None, None],
            "vectors.scales": blocks.scales[None, None],
            "vectors.means": blocks.mean[None, None],
            "ids": self._ids[: self._count],
        }
        options = {name: getattr(self, name) for name in ("dim", "bits", "metric", "variant", "seed")}
        _FORMAT.write(
            path, {"options": options, "next_id": self._next_id} | codecs.header(), tensors | codecs.tensors()
        )

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: str | torch.device = "cpu") -> "VectorIndex":
        index = cls.__new__(cls)
        with _FORMAT.reading(path, torch.device(device)) as file:
            index._configure(**file.header["options"])
            ids = file.tensor("ids", torch.int64, None).cpu()
            index._count, index._next_id = len(ids), require_integer("next_id", file.header["next_id"], 0)
            codec, tables = read_codec(file, 0, centred=False)
            blocks = read_blocks(file, "vectors", codec, 1, 1, page_count(len(ids)))
            index._pool = Pool.empty(Codebook.of(plan_of([codec]), [tables], file.device), page_count(len(ids)))
            for target, source in zip(index._pool.block(0), blocks, strict=True):
                target.copy_(source[0, 0])
            index._ids = torch.nn.functional.pad(ids, (0, -len(ids) % PAGE))
            if codec.dim != index.dim + index.dim % 2:
                raise ValueError(f"its codes are not for dim={index.dim}.")
            if len(ids.unique()) != len(ids) or ((ids < 0) | (ids >= index._next_id)).any():
                raise ValueError("its ids repeat or are out of range.")
        return index

    def _rows(self, name: str, vectors: np.ndarray | Tensor) -> Tensor:
        if not isinstance(vectors, Tensor):
            vectors = torch.from_numpy(np.require(vectors, np.float32, ["C", "W"]))
        rows = torch.atleast_2d(vectors.detach())
        if rows.shape[1:] != (self.dim,):
            raise ValueError(f"{name} has shape {tuple(vectors.shape)}, but this index takes [n, {self.dim}].")
        bad = ~rows.sum(1, dtype=torch.float32).isfinite()
        if bad.any():
            raise ValueError(f"Row {int(bad.nonzero()[0])} of {name} holds a NaN or an infinity, or overflows float32.")
        return rows

    def _prepared(self, rows: Tensor) -> Tensor:
        rows = rows.to(self._pool.pages.device, torch.float32)
        if self.metric == "cosine":
            rows = rows / norms(rows).clamp_min(torch.finfo(torch.float32).tiny).unsqueeze(1)
        return torch.nn.functional.pad(rows, (0, 1)) if self.dim % 2 else rows


def _as_ids(ids: Any) -> Tensor:
    array = np.atleast_1d(ids.cpu().numpy() if isinstance(ids, Tensor) else list(ids) if isinstance(ids, set) else ids)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise ValueError(f"ids must be a flat sequence of integers, not {array.dtype} of shape {array.shape}.")
    return torch.from_numpy(array.astype(np.int64))
