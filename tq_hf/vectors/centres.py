"""Taking off the mean that many models' embeddings share, with no training step.

A vector x is coded as x - c, for the mean c of the vectors held. The mean is taken again from a sample of them when
their number has doubled or some were removed, so no running sum remembers a removed one.

A query has much of the mean too, and would magnify the coding error along it. So each vector also keeps
`along` = u · (x - decoded), for u = c / |c|, and q · x ≈ q · decoded + (q · u) · along.
"""

import math
from typing import Any

import torch
from torch import Tensor

from tq_kernels.format import PAGE, page_count
from tq_kernels.pool import Pool

from ..checks import require_integer
from ..files.container import OpenFile
from . import pages

_LEAST_COSINE = 0.02  # between unrelated vectors; below it, a centre gains less than its five bytes a vector cost
_FEWEST_VECTORS = 32  # a mean of fewer would give each of them away
_SAMPLE = 1024
_LONGEST = 4.0  # times the median length. A longer vector has no say in the mean
_STEP = 4.0  # standard errors, to which a mean is rounded so that no one vector can be read from it
_LEAST_GAIN = 0.01  # of the variance, for a new centre to be made
_MOST_CENTRES = 256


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
        self.count_at_last_look = 0

    @property
    def is_used(self) -> bool:
        return len(self.centres) > 1

    def resize(self, slots: int) -> None:
        if self.is_used:
            self.which = torch.nn.functional.pad(self.which, (0, slots - len(self.which)))
            self.along = torch.nn.functional.pad(self.along, (0, slots - len(self.along)))

    def _sample(self, pool: Pool, held: int, new: Tensor) -> Tensor:
        """float64 [vectors, dim], rotated, drawn evenly from the held ones and the new."""
        rotation, stride = _rotation(pool), max(1, (held + len(new)) // _SAMPLE)
        parts = [new[::stride] @ rotation.T]
        if held:
            page_ids = torch.arange(0, page_count(held), stride, device=new.device)
            slots = (page_ids[:, None] * PAGE + torch.arange(PAGE, device=new.device)).flatten()
            decoded, slots = pages.coords(pool, page_ids)[slots < held], slots[slots < held]
            if self.is_used:
                decoded += self.along[slots, None] * (self._directions() @ rotation.T)[self.which[slots].long()]
            parts.append(decoded[: max(1, held // stride)])
        return torch.cat(parts).cpu().double()

    def _look_at(self, pool: Pool, held: int, new: Tensor) -> None:
        if held + len(new) < max(_FEWEST_VECTORS, 2 * self.count_at_last_look) or len(self.centres) >= _MOST_CENTRES:
            return
        self.count_at_last_look = held + len(new)
        sample, rotation = self._sample(pool, held, new), _rotation(pool)
        lengths = sample.norm(dim=1)
        sample = sample[lengths <= _LONGEST * lengths.nanmedian()]
        if len(sample) < _FEWEST_VECTORS // 2:
            return
        (count, dim), mean, variance = sample.shape, sample.mean(0), float(sample.var(0).sum())
        by_chance = 6 / (count * math.sqrt(dim))
        if mean.square().sum() - variance / count <= (_LEAST_COSINE + by_chance) * sample.square().sum() / count:
            mean.zero_()
        if step := _STEP * math.sqrt(variance / dim / count):
            mean = (mean / step).round() * step
        centre = mean.to(rotation) @ rotation
        change = float((centre - self.centres[-1]).cpu().double().square().sum())
        if math.inf > change > (_LEAST_GAIN + 2 * (1 + _STEP**2 / 12) / count) * variance:
            self.centres = torch.cat([self.centres, centre[None]])

    def write(self, pool: Pool, start: int, vectors: Tensor) -> None:
        self._look_at(pool, start, vectors)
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

    def keep_first(self, count: int) -> None:
        """Forget the later slots, and every centre that only they used."""
        self.count_at_last_look = 0
        if not self.is_used:
            return
        is_needed = torch.bincount(self.which[:count], minlength=len(self.centres)) > 0
        is_needed[0] = True
        self.which[count:], self.along[count:] = 0, 0
        if not is_needed.all():
            self.centres, self.which = self.centres[is_needed], (is_needed.cumsum(0) - 1)[self.which.long()].byte()
        if not self.is_used:
            self.which, self.along = self.which.new_zeros(0), self.along.new_zeros(0)

    def forget_removed(self, pool: Pool, count: int) -> None:
        """Code anew the vectors of any centre that is the mean of others, which have all been removed."""
        unfounded = [centre for centre in range(1, len(self.centres)) if self._is_unfounded(pool, centre, count)]
        if not unfounded:
            return
        slots = torch.isin(self.which[:count], self.which.new_tensor(unfounded)).nonzero()[:, 0]
        fresh = Centres(self.centres.shape[1], self.centres.device)
        fresh._look_at(pool, 0, self._decoded(pool, slots[:: max(1, len(slots) // _SAMPLE)]))
        scratch, new_which = Pool.empty(pool.codebook, _SAMPLE // PAGE), len(self.centres) * fresh.is_used
        fresh.count_at_last_look = count  # so that it takes no further mean
        self.centres = torch.cat([self.centres, fresh.centres[1:]])
        for part in slots.split(_SAMPLE):
            fresh.resize(_SAMPLE)
            fresh.write(scratch, 0, self._decoded(pool, part))
            pages.copy(scratch, torch.arange(len(part), device=part.device), pool, part)
            self.which[part], self.along[part] = new_which, fresh.along[: len(part)] if fresh.is_used else 0
        self.keep_first(count)

    def _is_unfounded(self, pool: Pool, centre: int, count: int) -> bool:
        """Whether it lies far from its vectors' mean, with hardly a vector on its side, as half of its own would be."""
        slots = (self.which[:count] == centre).nonzero()[:, 0]
        sample = self._decoded(pool, slots[:: max(1, len(slots) // _SAMPLE)])
        offset = self.centres[centre] - sample.mean(0)
        variance = float(sample.var(0, correction=0).sum())
        if float(offset.square().sum()) <= (_LEAST_GAIN + 4 * (1 + _STEP**2 / 12) / min(len(slots), 64)) * variance:
            return False
        beyond = 0
        for first, scores in pages.scores(pool, offset[None], range(count)):
            self.correct(scores, offset[None], first)
            beyond += int((scores >= offset @ self.centres[centre]).sum())
        return beyond < _FEWEST_VECTORS // 8

    def _decoded(self, pool: Pool, slots: Tensor) -> Tensor:
        """These vectors [slots, dim], as the index holds them."""
        page_ids, nth = (slots // PAGE).unique(return_inverse=True)
        coords = torch.cat([pages.coords(pool, ids) for ids in page_ids.split(64)])[nth * PAGE + slots % PAGE]
        which = self.which[slots].long()
        return coords @ _rotation(pool) + self.along[slots, None] * self._directions()[which]

    def header(self) -> dict[str, Any]:
        return {"count_at_last_look": self.count_at_last_look}

    def tensors(self, count: int) -> dict[str, Tensor]:
        fields = {"centres": self.centres, "which": self.which[:count], "along": self.along[:count]}
        return {f"centres.{name}": tensor for name, tensor in fields.items()}

    def restore(self, file: OpenFile, count: int) -> None:
        self.centres = file.tensor("centres.centres", torch.float32, None, self.centres.shape[1])
        self.which = file.tensor("centres.which", torch.uint8, count if self.is_used else 0)
        self.along = file.tensor("centres.along", torch.float32, count if self.is_used else 0)
        if not 0 < len(self.centres) <= _MOST_CENTRES or (self.which.int() >= len(self.centres)).any():
            raise ValueError("centres.which names a centre that is not there.")
        if self.centres.isnan().any() or self.along.isnan().any():
            raise ValueError("its centres are not numbers.")
        if file.version < 5:
            self.keep_first(count)
        else:
            stored = file.header["centres"]["count_at_last_look"]
            self.count_at_last_look = require_integer("centres.count_at_last_look", stored, 0, count)


def _rotation(pool: Pool) -> Tensor:
    return pool.codebook.tables(pool.codebook.plan.codec(0)).rotation
