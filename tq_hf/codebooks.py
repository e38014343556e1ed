"""Levels and rotations: the parts of a code that no data is needed for."""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tq_kernels.format import Codec, Fit, Segment, curve_levels

_WIDEST_FLAT = 256  # wider Haar rotations spread a channel evenly enough, and flattening them takes seconds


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


def curved_segment(channels: int, width: int) -> Segment:
    exponent, top_level, _ = CURVES[width]
    radius = math.sqrt(channels) * float(curve_levels(width, exponent)[-1]) / top_level
    return Segment(channels, width, Fit.UNBIASED, exponent, radius)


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


def flat_rotation(dim: int, seed: int) -> Tensor:
    """A random rotation with entries of nearly equal size, so that a strong channel spreads evenly over the coords."""
    rotation = _haar(dim, seed)
    for _ in range(4):
        left, _, right = np.linalg.svd(np.sign(rotation))
        rotation = left @ right
    return _tensor(rotation)


def sketch(dim: int, seed: int) -> Tensor:
    """QJL's standard Gaussian matrix, independent of the rotation of the same seed."""
    return _tensor(np.random.default_rng([seed, dim, 1]).standard_normal((dim, dim)))


def sketch_levels(dim: int) -> Tensor:
    return _tensor(np.array([-1.0, 1.0]) * math.sqrt(math.pi / 2) / dim)


def build_codec(segments: tuple[Segment, ...], seed: int) -> Codec:
    """Segments take the channels in turn; a residual one, last, covers them all again."""
    levels = torch.zeros(len(segments), 1 << max(one.width for one in segments), dtype=torch.float32, device="cpu")
    rotations, sketches = [], []
    for row, (channels, width, fit, curve, _) in zip(levels, segments, strict=True):
        if fit is Fit.RESIDUAL:
            row[:2] = sketch_levels(channels)
            sketches.append(sketch(channels, seed))
        else:
            row[: 1 << width] = curve_levels(width, curve) if curve else lloyd_max(channels, width)
            flat = curve and channels <= _WIDEST_FLAT
            rotations.append((flat_rotation if flat else haar_rotation)(channels, seed))
    dim = max(sum(map(len, rotations)), sum(map(len, sketches)))
    blocks = [torch.block_diag(*rotations)] if rotations else []
    padded = [torch.nn.functional.pad(block, (0, dim - block.shape[1])) for block in blocks]
    return Codec(segments, levels, torch.cat([*padded, *sketches]))


def _tensor(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array.astype(np.float32))
