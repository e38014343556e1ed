"""Pages, and the constants that decode them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .format import PAGE, Codec, Tables
from .plan import Entry, Plan
from .tensors import send_by_value

SPARE_PAGES = 32  # a growing pool has at most one spare page for so many


class Codebook:
    """A plan on a device. It never changes, so layers and copies of a cache share one.

    constants: float32 [plan.constant_count], the codecs' rotations and levels
    entries:   int32   [strips, most segments, fields of an Entry]
    """

    def __init__(self, plan: Plan, constants: Tensor, entries: Tensor) -> None:
        self.plan = plan
        self.constants = constants
        self.entries = entries

    @classmethod
    def of(cls, plan: Plan, tables: Sequence[Tables], device: torch.device) -> "Codebook":
        """A codebook from the tables of each of plan.codecs."""
        codebook = cls.over(plan, torch.zeros(plan.constant_count, dtype=torch.float32, device=device))
        for codec, codec_tables in zip(plan.codecs, tables, strict=True):
            codebook.tables(codec).levels.copy_(codec_tables.levels)
            codebook.tables(codec).rotation.copy_(codec_tables.rotation)
        return codebook

    @classmethod
    def over(cls, plan: Plan, constants: Tensor) -> "Codebook":
        """A codebook that shares these constants."""
        entries = torch.frombuffer(plan.entry_bytes(), dtype=torch.int32).to(constants.device, copy=True)
        return cls(plan, constants, entries.view(len(plan.strips), plan.most_segments, len(Entry._fields)))

    def __reduce__(self) -> tuple[Any, ...]:
        return Codebook.over, (self.plan, self.constants)

    def tables(self, codec: Codec) -> Tables:
        number = self.plan.codecs.index(codec)
        rotation = self.constants.narrow(0, self.plan.rotation_offsets[number], codec.coords * codec.dim)
        levels = self.constants.narrow(0, self.plan.level_offsets[number], len(codec.segments) * codec.level_count)
        return Tables(levels.view(len(codec.segments), -1), rotation.view(codec.coords, codec.dim))

    def __deepcopy__(self, memo: dict[int, Any]) -> "Codebook":
        return self


send_by_value(Codebook)


class Strips(NamedTuple):
    """Strips of one codec, with the same leading axes in each field.

    codes:  int16    [..., words of every segment]
    scales: bfloat16 or uint8 [..., segments, PAGE]
    mean:   bfloat16 [..., dim], the last axis empty when no mean is kept
    """

    codes: Tensor
    scales: Tensor
    mean: Tensor


class Pool(NamedTuple):
    """pages: int16 [pages, plan.page_words]. Any page can belong to any row."""

    codebook: Codebook
    pages: Tensor

    @classmethod
    def empty(cls, codebook: Codebook, page_count: int = 0) -> "Pool":
        return cls(codebook, codebook.constants.new_zeros((page_count, codebook.plan.page_words), dtype=torch.int16))

    def resized(self, page_count: int) -> "Pool":
        """A copy of the first pages, with room for exactly `page_count`."""
        return Pool(self.codebook, torch.nn.functional.pad(self.pages, (0, 0, 0, page_count - len(self.pages))))

    def strip(self, strip: int) -> Strips:
        """A view of this strip in every page."""
        plan = self.codebook.plan
        codec = plan.codec(strip)
        sizes = [codec.code_words, codec.scale_words, codec.mean_words]
        codes, scales, mean = self.pages.narrow(1, plan.strip_offsets[strip], sum(sizes)).split(sizes, dim=1)
        scales = scales.view(torch.uint8 if codec.bases else torch.bfloat16).unflatten(1, (-1, PAGE))
        return Strips(codes, scales, mean.view(torch.bfloat16))

    def gather(self, strips: Sequence[int], page_ids: Tensor) -> Strips:
        """A copy [strips, pages, ...] of strips that share a codec."""
        fields = zip(*map(self.strip, strips), strict=True)
        return Strips(*(torch.stack([view[page_ids] for view in views]) for views in fields))

    def scatter(self, strips: Sequence[int], page_ids: Tensor, contents: Strips) -> None:
        """Undoes `gather`."""
        for nth, strip in enumerate(strips):
            for view, field in zip(self.strip(strip), contents, strict=True):
                view[page_ids] = field[nth]


def grown_capacity(capacity: int, needed: int) -> int:
    """Growing by a share of its size keeps appends amortized."""
    return capacity if needed <= capacity else max(needed, capacity + capacity // SPARE_PAGES)
