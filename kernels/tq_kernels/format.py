"""The packed format. A strip holds one head's keys, or its values, for the PAGE tokens of a page:

coords[token]   = concatenation over segments of  scale[token] · levels[codes[token]]
x[token, order] = mean[order] + stretch · (coords[token] @ rotation)
"""

from collections.abc import Hashable
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from .bitpack import CODES_PER_STREAM

PAGE = 128
LANES = 16
GROUPS = PAGE // LANES
KEYS, VALUES = 0, 1  # the two sides of a head
HIDDEN = -1.0  # as a slot's first key scale: the token is held among the sinks, so attention skips the slot
TRIALS = (0.8, 0.9, 1.0, 1.11, 1.25)
# A fit gives every channel at least this share of the median energy: one that has been quiet may not stay so.
ENERGY_FLOOR, LEAST_ENERGY = 0.05, 1e-6
STRIP_ALIGNMENT = 8  # in words: a GPU loads 16 bytes at a time

# A scale of one byte is a bfloat16 without its last SCALE_SHIFT bits, so there are 32 an octave. The byte says how many
# such steps it lies below the largest of its segment and page, which is the base. The last three bytes are special.
# With half as many steps, the rounding of large logits would cost as much as the trellis gains at 3.5 bits.
SCALE_SHIFT = 2
ZERO_BYTE, HIDDEN_BYTE, NAN_BYTE = 253, 254, 255
SPECIAL_STEP = 0xBFE0  # as 16 bits, 0, 1 and 2 times this are a zero, a negative number and a NaN
TRELLIS_STATES = 8


class Scaling(IntEnum):
    """How the encoder turns a vector x into levels l and a scale."""

    NORM = 0  # the paper's: scale = |x|
    RESIDUAL = 1  # codes what the earlier segments missed, scale = the norm of that. With no curve, it is QJL
    UNBIASED = 2  # the closest in angle of TRIALS magnifications of x, scale = |x|² / <x, l>
    SAME_NORM = 3  # the same codes, scale = |x| / |l|


class Trellis(IntEnum):
    """The path bits before a trellis's first step.

    Flipping every path bit negates every level, so a path that starts from zeros has a bias, and one that starts from
    ones has the opposite. With both in each page, the errors of many tokens average out.
    """

    NONE = 0  # plain codes
    FROM_ZEROS = 1  # in an index, which moves codes between slots, and in caches of earlier releases
    MIRRORED = 2  # zeros in even groups of tokens, and ones in odd groups

    @property
    def word_before(self) -> int:
        """The trellis's start, as the int16 of a stream that would come before the first."""
        return 0xAAAA - (1 << 16) if self is Trellis.MIRRORED else 0


class Curve(NamedTuple):
    """The levels u · (1 + |u|) that suit a standard Gaussian best."""

    exponent: int
    top_level: float
    distortion: float


CURVES = {
    1: Curve(1, 0.80, 0.3634),
    2: Curve(3, 1.52, 0.1175),
    3: Curve(3, 2.12, 0.03498),
    4: Curve(3, 2.66, 0.01006),
    5: Curve(4, 3.08, 0.002810),
    6: Curve(5, 3.46, 0.000780),
    7: Curve(6, 3.78, 0.000215),
    8: Curve(6, 4.14, 0.000058),
}
# By the bits stored. The levels are one bit wider.
TRELLIS_CURVES = {
    1: Curve(3, 1.20, 0.306),
    2: Curve(2, 1.82, 0.0860),
    3: Curve(3, 2.33, 0.0246),
    4: Curve(3, 2.66, 0.00690),
}


def trellis_subset(history: int) -> int:
    """The last two bits of a level's number, from its step's path bit (bit 0) and the three before that.

    The kernels compile this very function.
    """
    return 2 * ((history ^ history >> 1 ^ history >> 3) & 1) + (history >> 2 & 1)


class Segment(NamedTuple):
    """An even number of channels that share a code width and one scale a token.

    In a strip it takes int16 words [width, channels / 2, LANES]. Down the first axis runs a stream of 16 codes;
    code `half * GROUPS + group` of stream [i, lane] is channel `half * channels / 2 + i` of token
    `group * LANES + lane`. So one shift of a whole tile of words gives a tensor-core operand, at any width.

    curve:  0 if the levels are known only by their table. Otherwise they are u · (1 + |u|) for evenly spaced u,
            2^-curve apart and centred on zero, and kernels compute them instead of looking them up.
    radius: the length a vector is given before it is matched to the levels.

    With a `trellis`, a token's channels are the steps of a path: step 2 * i + half is that channel of stream i. A
    code's top bit is its step's path bit. Its level's number is 4 * its other bits + `trellis_subset`, so twice as many
    levels are in reach. Word b of a stream then holds bit b of every code.
    """

    channels: int
    width: int
    scaling: Scaling = Scaling.NORM
    curve: int = 0
    radius: float = 1.0
    trellis: Trellis = Trellis.NONE
    scale_bytes: int = 2  # the same in all of a codec's segments

    @property
    def level_width(self) -> int:
        return self.width + bool(self.trellis)

    @property
    def distortion(self) -> float:
        return (TRELLIS_CURVES if self.trellis else CURVES)[self.width].distortion

    @property
    def words(self) -> int:
        return self.width * self.channels * PAGE // CODES_PER_STREAM

    @property
    def noise(self) -> float:
        """The variance of a coordinate's error over the coordinate's own, under an unbiased scale."""
        return self.distortion / (1 - self.distortion)


@dataclass(frozen=True)
class Codec:
    """How a strip codes vectors of `dim` channels.

    Segments take the ranked channels in turn, each under a rotation of its own. A residual one comes last, and
    covers them all again.
    """

    segments: tuple[Segment, ...]
    dim: int
    centred: bool  # whether the strip holds its tokens' mean

    def first_coord(self, segment: int) -> int:
        return sum(earlier.channels for earlier in self.segments[:segment])

    def first_word(self, segment: int) -> int:
        return sum(earlier.words for earlier in self.segments[:segment])

    def ranks(self, segment: int) -> range:
        """The ranked channels that a segment codes. Its rows of the rotation are zero elsewhere."""
        if self.segments[segment].scaling is Scaling.RESIDUAL:
            return range(self.dim)
        return range(self.first_coord(segment), self.first_coord(segment + 1))

    @property
    def rotation_kind(self) -> Hashable:
        """Codecs of one kind differ only in their widths and scales, and have the same rotation."""
        return tuple(
            (segment.channels, segment.scaling is Scaling.RESIDUAL, segment.curve > 0) for segment in self.segments
        )

    @property
    def coords(self) -> int:
        return self.first_coord(len(self.segments))

    @property
    def level_count(self) -> int:
        return 1 << max(segment.level_width for segment in self.segments)

    @property
    def code_words(self) -> int:
        return self.first_word(len(self.segments))

    @property
    def scale_words(self) -> int:
        return len(self.segments) * PAGE * self.segments[0].scale_bytes // 2

    @property
    def bases(self) -> int:
        """Scales of one byte have a base for each segment, in the places of the first channels' means.

        It counts steps, so as a bfloat16 it is far below any scale, and a reader can take it for a mean of zero. With a
        rotary embedding those channels of a key turn fastest, and have no mean to speak of.
        """
        return len(self.segments) if self.segments[0].scale_bytes == 1 else 0

    @property
    def mean_words(self) -> int:
        return self.dim if self.centred else 0

    @property
    def mean_start(self) -> int:
        return self.code_words + self.scale_words

    @property
    def used_words(self) -> int:
        return self.mean_start + self.mean_words

    @property
    def strip_words(self) -> int:
        return round_up(self.used_words, STRIP_ALIGNMENT)


class Tables(NamedTuple):
    """A codec's numbers, shared by all rows, heads and layers.

    levels:   float32 [segments, level count], ascending up to each segment's 2^width
    rotation: float32 [coords, dim]
    """

    levels: Tensor
    rotation: Tensor


def divide_up(count: int, size: int) -> int:
    return (count + size - 1) // size


def round_up(count: int, size: int) -> int:
    return divide_up(count, size) * size


def page_count(tokens: int) -> int:
    return divide_up(tokens, PAGE)


def packable(length: int, window: int, granule: int) -> int:
    """How many of a row's first `length` tokens belong in pages. The kernels compile this very function."""
    return max(length - window, 0) // granule * granule


def curve_levels(width: int, curve: int) -> Tensor:
    steps = (torch.arange(1 << width, dtype=torch.float32, device="cpu") - ((1 << width) - 1) / 2) * 2.0**-curve
    return steps * (1 + steps.abs())
