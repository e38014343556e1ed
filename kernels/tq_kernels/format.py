"""The packed format. For one side (keys or values) of one row and head:

coords[token]  = concatenation over segments of  scale[token] · levels[codes[token]]
x[token, order] = page mean[order] + stretch · (coords[token] @ rotation)
"""

from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from .bitpack import CODES_PER_STREAM

PAGE = 128
LANES = 16
GROUPS = PAGE // LANES
HIDDEN = -1.0  # as a slot's first key scale: the token is held among the sinks, so attention skips the slot
TRIALS = (0.8, 0.9, 1.0, 1.11, 1.25)


class Fit(IntEnum):
    """How the encoder turns a vector x into levels l and a scale."""

    NORM = 0  # the paper's: scale = |x|
    RESIDUAL = 1  # QJL: signs of a sketch of what the earlier segments missed, scale = the norm of that
    UNBIASED = 2  # the closest in angle of TRIALS magnifications of x, scale = |x|² / <x, l>


class Segment(NamedTuple):
    """An even number of channels that share a code width and one scale a token.

    In a page it takes int16 words [width, channels / 2, LANES]. Down the first axis runs a stream of 16 codes;
    code `half * GROUPS + group` of stream [i, lane] is channel `half * channels / 2 + i` of token
    `group * LANES + lane`. So one shift of a whole tile of words gives a tensor-core operand, at any width.

    curve:  0 if the levels are known only by their table. Otherwise they are u · (1 + |u|) for evenly spaced u,
            2^-curve apart and centred on zero, and kernels compute them instead of looking them up.
    radius: the length a vector is given before it is matched to the levels.
    """

    channels: int
    width: int
    fit: Fit = Fit.NORM
    curve: int = 0
    radius: float = 1.0

    @property
    def words(self) -> int:
        return self.width * self.channels * PAGE // CODES_PER_STREAM


class Codec(NamedTuple):
    """What all rows, heads and layers of one side share.

    levels:   float32 [segments, 2^widest], ascending up to each segment's 2^width
    rotation: float32 [coded channels, dim]
    """

    segments: tuple[Segment, ...]
    levels: Tensor
    rotation: Tensor

    def to(self, device: torch.device) -> "Codec":
        return Codec(self.segments, self.levels.to(device), self.rotation.to(device))


class Pages(NamedTuple):
    """Packed tokens of one side. All tensors are contiguous; `capacity` counts pages.

    words:   int16    [batch, heads, capacity, words of every segment]
    scales:  bfloat16 [batch, heads, capacity, segments, PAGE]
    means:   bfloat16 [batch, heads, capacity, dim], the last axis empty when no mean is kept
    order:   int16    [batch, heads, dim]
    stretch: float32  [batch, heads, dim]
    """

    codec: Codec
    words: Tensor
    scales: Tensor
    means: Tensor
    order: Tensor
    stretch: Tensor

    @classmethod
    def empty(cls, codec: Codec, batch: int, heads: int, *, centred: bool) -> "Pages":
        dim = codec.rotation.shape[1]
        new = codec.rotation.new_zeros
        return cls(
            codec,
            new((batch, heads, 0, sum(segment.words for segment in codec.segments)), dtype=torch.int16),
            new((batch, heads, 0, len(codec.segments), PAGE), dtype=torch.bfloat16),
            new((batch, heads, 0, dim if centred else 0), dtype=torch.bfloat16),
            torch.arange(dim, dtype=torch.int16, device=codec.rotation.device).repeat(batch, heads, 1),
            new((batch, heads, dim)) + 1,
        )

    @property
    def capacity(self) -> int:
        return self.words.shape[2]

    @property
    def centred(self) -> bool:
        return self.means.shape[3] > 0

    def resized(self, capacity: int) -> "Pages":
        """A copy with room for exactly `capacity` pages."""
        kept = min(capacity, self.capacity)

        def resize(old: Tensor) -> Tensor:
            new = old.new_zeros((*old.shape[:2], capacity, *old.shape[3:]))
            new[:, :, :kept] = old[:, :, :kept]
            return new

        return self._replace(words=resize(self.words), scales=resize(self.scales), means=resize(self.means))

    def with_room(self, tokens: int) -> "Pages":
        """Growing by at least 1/32 keeps appends amortized and the spare capacity near 3%."""
        if page_count(tokens) <= self.capacity:
            return self
        return self.resized(max(page_count(tokens), self.capacity + self.capacity // 32))


class Side(NamedTuple):
    """Keys or values: packed pages and, in the model's dtype, the tokens that stay exact.

    sinks: [batch, heads, sink slots, dim]
    tail:  [batch, heads, tail capacity, dim]
    """

    pages: Pages
    sinks: Tensor
    tail: Tensor


class History(NamedTuple):
    """One layer's tokens: positions below `packed` are in pages, the `recent` ones after them in the tails.

    Slots in use are never overwritten, so a History keeps its meaning while later ones share its buffers.

    sink_positions: int32 [batch, sink slots], -1 where a slot is free; each is below `packed`
    """

    keys: Side
    values: Side
    sink_positions: Tensor
    packed: int
    recent: int

    @property
    def length(self) -> int:
        return self.packed + self.recent


def page_count(tokens: int) -> int:
    return -(-tokens // PAGE)


def offsets(segments: tuple[Segment, ...], index: int) -> tuple[int, int]:
    """A segment's first coded channel, and its first word in a page."""
    before = segments[:index]
    return sum(segment.channels for segment in before), sum(segment.words for segment in before)


def curve_levels(width: int, curve: int) -> Tensor:
    steps = (torch.arange(1 << width, dtype=torch.float32, device="cpu") - ((1 << width) - 1) / 2) * 2.0**-curve
    return steps * (1 + steps.abs())
