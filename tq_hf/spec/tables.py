"""Levels and rotations: the parts of a code that no data is needed for."""

import functools
import math

import numpy as np
import torch
from torch import Tensor

from tq_kernels.format import CURVES, TRELLIS_CURVES, Codec, Scaling, Segment, Tables, Trellis, curve_levels

_WIDEST_FLAT = 256  # wider Haar rotations spread a channel evenly enough, and flattening them takes seconds


@functools.cache
def curved_segment(channels: int, width: int, *, trellis: bool = False, scale_bytes: int = 2) -> Segment:
    """Widths that have no trellis get plain codes."""
    trellis = trellis and width in TRELLIS_CURVES
    exponent, top_level, _ = (TRELLIS_CURVES if trellis else CURVES)[width]
    radius = math.sqrt(channels) * float(curve_levels(width + trellis, exponent)[-1]) / top_level
    return Segment(
        channels, width, Scaling.UNBIASED, exponent, radius, Trellis.MIRRORED if trellis else Trellis.NONE, scale_bytes
    )


@functools.cache
def _lloyd_max(dim: int, bits: int) -> np.ndarray:
    # With t = sin(angle) the density is cos(angle)^(dim - 2), which has no pole at dim = 2.
    edges = np.linspace(0, min(np.pi / 2, 12 / math.sqrt(dim)), 2**16 + 1)
    angles = (edges[1:] + edges[:-1]) / 2
    density = np.cos(angles) ** (dim - 2)

    def integral(values: np.ndarray) -> np.ndarray:
        return np.concatenate([[0.0], np.cumsum(values)])

    points, mass, moment = np.sin(edges), integral(density), integral(density * np.sin(angles))
    # The high-resolution optimum spaces levels by density^(-1/3); from there Lloyd's iteration has little to do.
    spacing = integral(np.cos(angles) ** ((dim - 3) / 3 + 1))
    bounds = np.interp(np.linspace(0, spacing[-1], 2 ** (bits - 1) + 1), spacing, points)
    for _ in range(2000):
        centroids = np.diff(np.interp(bounds, points, moment)) / np.diff(np.interp(bounds, points, mass))
        bounds[1:-1] = (centroids[1:] + centroids[:-1]) / 2
    return np.concatenate([-centroids[::-1], centroids])


def lloyd_max(dim: int, bits: int) -> Tensor:
    """The 2^bits ascending centroids for one coordinate of a uniformly random unit vector."""
    return _tensor(_lloyd_max(dim, bits))


def _haar(dim: int, seed: int) -> np.ndarray:
    orthogonal, triangular = np.linalg.qr(np.random.default_rng([seed, dim]).standard_normal((dim, dim)))
    return orthogonal * np.sign(np.diag(triangular))


def haar_rotation(dim: int, seed: int) -> Tensor:
    return _tensor(_haar(dim, seed))


@functools.lru_cache(maxsize=32)  # every new cache asks again
def _flat(dim: int, seed: int) -> np.ndarray:
    rotation = _haar(dim, seed)
    for _ in range(4):
        left, _, right = np.linalg.svd(np.sign(rotation))
        rotation = left @ right
    return rotation


def flat_rotation(dim: int, seed: int) -> Tensor:
    """A random rotation with entries of nearly equal size, so that a strong channel spreads evenly over the coords."""
    return _tensor(_flat(dim, seed))


def sketch(dim: int, seed: int) -> Tensor:
    """QJL's standard Gaussian matrix, independent of the rotation of the same seed."""
    return _tensor(np.random.default_rng([seed, dim, 1]).standard_normal((dim, dim)))


def sketch_levels(dim: int) -> Tensor:
    return _tensor(np.array([-1.0, 1.0]) * math.sqrt(math.pi / 2) / dim)


def build_tables(codec: Codec, seed: int) -> Tables:
    levels = torch.zeros(len(codec.segments), codec.level_count, dtype=torch.float32, device="cpu")
    rotation = levels.new_zeros((codec.coords, codec.dim))
    for index, segment in enumerate(codec.segments):
        channels, width, curve = segment.channels, segment.level_width, segment.curve
        if segment.scaling is Scaling.RESIDUAL and curve:  # its scale is a plain norm, so this undoes the radius
            own_levels, own_rotation = curve_levels(width, curve), haar_rotation(channels, seed + 1) / segment.radius
        elif segment.scaling is Scaling.RESIDUAL:
            own_levels, own_rotation = sketch_levels(channels), sketch(channels, seed)
        elif curve:
            rotate = flat_rotation if channels <= _WIDEST_FLAT else haar_rotation
            own_levels, own_rotation = curve_levels(width, curve), rotate(channels, seed)
        else:
            own_levels, own_rotation = lloyd_max(channels, width), haar_rotation(channels, seed)
        levels[index, : 1 << width] = own_levels
        first, ranks = codec.first_coord(index), codec.ranks(index)
        rotation[first : first + channels, ranks.start : ranks.stop] = own_rotation
    return Tables(levels, rotation)


def _tensor(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array.astype(np.float32))
