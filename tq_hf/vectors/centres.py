"""Taking off the mean that many models' embeddings share, with no training step.

A vector x is coded as x - c, for the mean c of the vectors seen so far. The mean is taken again each time their number
doubles, so there are few centres. A query has much of the mean too, and would magnify the coding error along it. So
each vector also keeps `along` = u · (x - decoded), for u = c / |c|, and q · x ≈ q · decoded + (q · u) · along.
"""

import math
from typing import Any

import torch
from torch import Tensor

from tq_kernels.format import PAGE
from tq_kernels.pool import Pool

from ..checks import require_integer
from ..files.container import OpenFile
from . import pages

_LEAST_COSINE = 0.02  # between unrelated vectors; below it, a centre gains less than its five bytes a vector cost


class Centres:
    """
    centres: float32 [centres, dim]; the first is zero
    which:   uint8   [slots], each vector's centre; empty while all have the first, as is `along`
    along:   float32 [slots]
    """

    def __init__(self, dim: int, device: torch.device) -> None:
        self.centres = torch.zeros((1, dim), dtype=torch.float32, device=device)
        self.which = self.centres.new_zeros(0, dtype=torch.uint8)
        self.along = self.centres.new_zeros(0)
        self.total = torch.zeros(dim, dtype=torch.float64, device="cpu")
        self.squares = 0.0
        self.seen = self.seen_at_last_look = 0

    @property
    def is_used(self) -> bool:
        return len(self.centres) > 1

    def resize(self, slots: int) -> None:
        if self.is_used:
            self.which = torch.nn.functional.pad(self.which, (0, slots - len(self.which)))
            self.along = torch.nn.functional.pad(self.along, (0, slots - len(self.along)))

    def _look_at(self, vectors: Tensor) -> None:
        self.total += vectors.sum(0).cpu()
        self.squares += float(torch.linalg.vector_norm(vectors)) ** 2
        self.seen += len(vectors)
        if self.seen < max(2, 2 * self.seen_at_last_look):
            return
        self.seen_at_last_look = self.seen
        between_pairs = (float(self.total.square().sum()) - self.squares) / (self.seen - 1)
        by_chance = 6 / (self.seen * math.sqrt(len(self.total)))
        if math.inf > between_pairs > (_LEAST_COSINE + by_chance) * self.squares:
            self.centres = torch.cat([self.centres, (self.total / self.seen).to(self.centres)[None]])

    def write(self, pool: Pool, start: int, vectors: Tensor) -> None:
        self._look_at(vectors)
        if not self.is_used:
            return pages.write(pool, start, vectors)
        if not len(self.which):
            self.resize(len(pool.pages) * PAGE)
        slots, direction = range(start, start + len(vectors)), self._directions()[-1:]
        pages.write(pool, start, vectors - self.centres[-1])
        decoded = torch.cat([scores for _, scores in pages.scores(pool, direction, slots)], 1)[0]
        self.which[slots.start : slots.stop] = len(self.centres) - 1
        self.along[slots.start : slots.stop] = vectors @ direction[0] - decoded

    def _directions(self) -> Tensor:
        return torch.nn.functional.normalize(self.centres, dim=1, eps=torch.finfo(torch.float32).tiny)

    def correct(self, scores: Tensor, queries: Tensor, first: int) -> None:
        """Add the centres' part to the scores [queries, vectors] of the slots from `first` on."""
        if self.is_used:
            slots = slice(first, first + scores.shape[1])
            scores.addcmul_(
                (queries @ self._directions().T).index_select(1, self.which[slots].int()), self.along[slots]
            )

    def move(self, sources: Tensor, targets: Tensor) -> None:
        if self.is_used:
            self.which[targets], self.along[targets] = self.which[sources], self.along[sources]

    def header(self) -> dict[str, Any]:
        return {"seen": self.seen, "seen_at_last_look": self.seen_at_last_look, "squares": self.squares}

    def tensors(self, count: int) -> dict[str, Tensor]:
        fields = {
            "centres": self.centres,
            "which": self.which[:count],
            "along": self.along[:count],
            "total": self.total,
        }
        return {f"centres.{name}": tensor for name, tensor in fields.items()}

    def restore(self, file: OpenFile, count: int) -> None:
        header, dim = file.header["centres"], len(self.total)
        self.seen = require_integer("centres.seen", header["seen"], 0, 1 << 62)
        self.seen_at_last_look = require_integer("centres.seen_at_last_look", header["seen_at_last_look"], 0, self.seen)
        self.squares = float(header["squares"])
        self.total = file.tensor("centres.total", torch.float64, dim).cpu()
        self.centres = file.tensor("centres.centres", torch.float32, None, dim)
        self.which = file.tensor("centres.which", torch.uint8, count if self.is_used else 0)
        self.along = file.tensor("centres.along", torch.float32, count if self.is_used else 0)
        if not len(self.centres) or (self.which >= len(self.centres)).any():
            raise ValueError("centres.which names a centre that is not there.")
        if not self.squares >= 0 or self.total.isnan().any() or self.centres.isnan().any() or self.along.isnan().any():
            raise ValueError("its centres are negative in size, or not numbers.")
