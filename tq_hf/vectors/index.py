"""Nearest-neighbour search over the same packed pages as the cache: one strip a page, a vector a token."""

import copy
import os
import threading
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tq_kernels.format import PAGE, Codec, Scaling, Segment, Trellis, page_count
from tq_kernels.plan import plan_of
from tq_kernels.pool import Codebook, Pool, grown_capacity
from tq_kernels.tensors import chunks, norms, plain_tensors, send_by_value

from ..checks import MAX_DIM, require_integer
from ..files.codecs import CodecWriter, read_codec, read_strips
from ..files.container import Format
from ..memory import held_bytes
from ..spec.tables import build_tables, curved_segment
from . import pages
from .centres import Centres
from .ids import IdSet

_FORMAT = Format("tq-hf index", version=5, first_fully_checked=3)
_METRICS = ("cosine", "ip")
_VARIANTS = ("rescaled", "mse", "prod")
_QUERIES_AT_ONCE = 1024


class VectorIndex:
    """Top-k search by cosine or inner product over vectors of `bits` bits a dimension. There is no training step.

    Threads may share an index: its methods take turns.

    Args:
        metric: "cosine", or "ip" for the inner product.
        variant: "mse" and "prod" are the paper's. "rescaled" codes like "mse", searches for each vector's best
            magnification, and stores the scale that makes its inner products unbiased. It also takes off any large
            mean that the vectors share.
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
            self._centres = Centres(codec.dim, torch.device(device))
        self._count = self._next_id = 0

    def _configure(self, dim: int, bits: int, metric: str, variant: str, seed: int) -> None:
        for name, given, known in (("metric", metric, _METRICS), ("variant", variant, _VARIANTS)):
            if given not in known:
                raise ValueError(f"Unknown {name} {given!r}. Use one of {', '.join(map(repr, known))}.")
        self.dim, self.bits = require_integer("dim", dim, 2, MAX_DIM), require_integer("bits", bits, 1, 8)
        self.metric, self.variant, self.seed = metric, variant, require_integer("seed", seed, 0)
        self._known_ids: IdSet | None = None  # made when an id first needs looking up
        self._lock = threading.RLock()

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:  # a copy of any depth owns its tensors
            return copy.deepcopy({name: value for name, value in vars(self).items() if name != "_lock"})

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _lock=threading.RLock())

    def _codec(self) -> Codec:
        channels = self.dim + self.dim % 2
        if self.variant == "rescaled":
            segment = curved_segment(channels, self.bits, trellis=self.bits < 4)
            segments = [segment._replace(trellis=Trellis.FROM_ZEROS) if segment.trellis else segment]
        elif self.variant == "mse":
            segments = [Segment(channels, self.bits)]
        else:
            segments = [Segment(channels, self.bits - 1), Segment(channels, 1, Scaling.RESIDUAL)]
        return Codec(tuple(segment for segment in segments if segment.width), channels, centred=False)

    def __len__(self) -> int:
        return self._count

    @property
    def nbytes(self) -> int:
        """All storage held: codes, scales, ids, the rotation and spare capacity."""
        return held_bytes(self)

    def add(self, vectors: np.ndarray | Tensor, ids: Any = None) -> None:
        """Add vectors [n, dim] or one [dim]. Without ids they are numbered on from the largest id ever added."""
        vectors, device = self._checked("vectors", vectors), self._pool.pages.device
        with self._lock, plain_tensors(device):
            start, stop, new_ids = self._count, self._count + len(vectors), self._new_ids(ids, len(vectors))
            if not len(vectors):
                return
            self._resize(grown_capacity(len(self._pool.pages), page_count(stop)))
            for slots in chunks(start, stop, self.dim, device):
                part = self._prepared(vectors.narrow(0, slots.start - start, len(slots)))
                if self.variant == "rescaled":
                    self._centres.write(self._pool, slots.start, part)
                else:
                    pages.write(self._pool, slots.start, part)
            self._ids[start:stop] = new_ids
            if self._known_ids is not None:
                self._known_ids.add(new_ids)
            self._count, self._next_id = stop, max(self._next_id, int(new_ids.max()) + 1)

    def _new_ids(self, ids: Any, count: int) -> Tensor:
        new_ids = torch.arange(count, device="cpu") + self._next_id if ids is None else _as_ids(ids)
        if len(new_ids) != count:
            raise ValueError(f"There are {count} vectors but {len(new_ids)} ids.")
        if ((new_ids < 0) | (new_ids >= 2**62)).any():
            raise ValueError("ids must be from 0 to 2^62 - 1; -1 marks a missing search result.")
        unique, counts = new_ids.unique(return_counts=True)
        is_taken = counts > 1
        if (unique < self._next_id).any():
            self._known_ids = self._known_ids or IdSet(self._ids[: self._count])
            is_taken |= self._known_ids.has(unique)
        if is_taken.any():
            duplicate = int(unique[is_taken][0])
            raise ValueError(f"Duplicate id {duplicate}: ids must be unique. To replace a vector, remove it first.")
        return new_ids

    def search(self, queries: np.ndarray | Tensor, k: int) -> tuple[Any, Any]:
        """Scores and ids [n, k], best first; tensors for a tensor, else arrays. Missing results are -inf and -1."""
        checked, k = self._checked("queries", queries), require_integer("k", k, 1, 2**24)
        with self._lock, plain_tensors(self._pool.pages.device):
            scores = torch.full((len(checked), k), -torch.inf, dtype=torch.float32, device="cpu")
            ids = torch.full_like(scores, -1, dtype=torch.int64)
            if self._count:
                for start in range(0, len(checked), _QUERIES_AT_ONCE):
                    part = slice(start, start + _QUERIES_AT_ONCE)
                    best, slots = self._best(self._prepared(checked[part]), min(k, self._count))
                    scores[part, : best.shape[1]], ids[part, : best.shape[1]] = best, self._ids[slots.cpu()]
        if isinstance(queries, Tensor):
            return scores.to(queries.device), ids.to(queries.device)
        return scores.numpy(), ids.numpy()

    def _best(self, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
        found = None
        for first, scores in pages.scores(self._pool, queries, range(self._count)):
            self._centres.correct(scores, queries, first)
            best, slots = scores.topk(min(k, scores.shape[1]))
            if found is not None:
                best, kept = torch.cat([found[0], best], 1).topk(min(k, found[0].shape[1] + best.shape[1]))
                slots = torch.cat([found[1], slots + first], 1).gather(1, kept)
            found = best, slots
        assert found is not None
        return found

    def _resize(self, capacity: int) -> None:
        if capacity != len(self._pool.pages):
            self._pool = self._pool.resized(capacity)
            self._ids = torch.nn.functional.pad(self._ids, (0, capacity * PAGE - len(self._ids)))
            self._centres.resize(capacity * PAGE)

    def remove(self, ids: Any) -> int:
        """Remove these ids, ignoring unknown ones, and return how many vectors went."""
        ids = _as_ids(ids)
        with self._lock, plain_tensors(self._pool.pages.device):
            gone = torch.isin(self._ids[: self._count], ids)
            count = self._count - int(gone.sum())
            if count == self._count:
                return 0
            holes, last_ones = gone[:count].nonzero()[:, 0], count + (~gone[count:]).nonzero()[:, 0]
            self._ids[holes] = self._ids[last_ones]
            pages.copy(self._pool, last_ones, self._pool, holes)
            self._centres.move(last_ones, holes)
            self._ids[count:] = 0
            pages.erase(self._pool, count)
            self._centres.keep_first(count)
            if self._known_ids is not None:
                self._known_ids.remove(ids)
            if 8 * page_count(count) < 7 * len(self._pool.pages):
                self._resize(page_count(count))
            self._count = count
        return len(gone) - count

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file. An existing file is replaced only once the new one is complete."""
        options = {name: getattr(self, name) for name in ("dim", "bits", "metric", "variant", "seed")}
        with self._lock, plain_tensors(self._pool.pages.device):
            self._centres.forget_removed(self._pool, self._count)
            codecs = CodecWriter()
            codecs.numbers(self._pool.codebook)
            strips = Pool(self._pool.codebook, self._pool.pages[: page_count(self._count)]).strip(0)
            header = {"options": options, "next_id": self._next_id, "centres": self._centres.header()}
            tensors = {
                "vectors.words": strips.codes[None, None],
                "vectors.scales": strips.scales[None, None],
                "vectors.means": strips.mean[None, None],
                "ids": self._ids[: self._count],
            }
            _FORMAT.write(
                path, header | codecs.header(), tensors | codecs.tensors() | self._centres.tensors(self._count)
            )

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: str | torch.device = "cpu") -> "VectorIndex":
        index = cls.__new__(cls)
        with _FORMAT.reading(path, torch.device(device)) as file:
            index._configure(**file.header["options"])
            ids = file.tensor("ids", torch.int64, None).cpu()
            index._count, index._next_id = len(ids), require_integer("next_id", file.header["next_id"], 0, 1 << 63)
            codec, tables = read_codec(file, 0, centred=False)
            if codec.dim != index.dim + index.dim % 2:
                raise ValueError(f"its codes are not for dim={index.dim}.")
            strips = read_strips(file, "vectors", codec, 1, 1, page_count(len(ids)))
            index._pool = Pool.empty(Codebook.of(plan_of([codec]), [tables], file.device), page_count(len(ids)))
            for target, source in zip(index._pool.strip(0), strips, strict=True):
                target.copy_(source[0, 0])
            pages.erase(index._pool, len(ids))  # before version 5, a file kept the codes of removed vectors
            index._centres = Centres(codec.dim, file.device)
            if file.version > 1:
                index._centres.restore(file, len(ids))
            index._centres.resize(page_count(len(ids)) * PAGE)
            index._ids = torch.nn.functional.pad(ids, (0, -len(ids) % PAGE))
            if len(ids.unique()) != len(ids) or ((ids < 0) | (ids > index._next_id - 1)).any():
                raise ValueError("its ids repeat or are out of range.")
        return index

    def _checked(self, name: str, given: np.ndarray | Tensor) -> Tensor:
        if not isinstance(given, Tensor):
            given = torch.from_numpy(np.require(given, np.float32, ["C", "W"]))
        vectors = torch.atleast_2d(given.detach())
        if vectors.shape[1:] != (self.dim,):
            raise ValueError(f"{name} has shape {tuple(given.shape)}, but this index takes [n, {self.dim}].")
        bad = ~vectors.sum(1, dtype=torch.float32).isfinite()
        if bad.any():
            raise ValueError(f"Row {int(bad.nonzero()[0])} of {name} holds a NaN or an infinity, or overflows float32.")
        return vectors

    def _prepared(self, vectors: Tensor) -> Tensor:
        vectors = vectors.to(self._pool.pages.device, torch.float32)
        if self.metric == "cosine":
            vectors = vectors / norms(vectors).clamp_min(torch.finfo(torch.float32).tiny).unsqueeze(1)
        return torch.nn.functional.pad(vectors, (0, 1)) if self.dim % 2 else vectors


def _as_ids(ids: Any) -> Tensor:
    array = np.atleast_1d(ids.cpu().numpy() if isinstance(ids, Tensor) else list(ids) if isinstance(ids, set) else ids)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise ValueError(f"ids must be a flat sequence of integers, not {array.dtype} of shape {array.shape}.")
    return torch.from_numpy(array.astype(np.int64))


send_by_value(VectorIndex)
