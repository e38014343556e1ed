"""A few values of each weight, by which a model is known in memory or on disk, in any dtype and however sharded."""

import collections
import hashlib
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_VALUES = 4  # of each tensor
_MOST_TENSORS = 512
_DTYPES = {str(dtype): dtype for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)}
_IN_A_LAYER = re.compile(r"[^.]+\.\d+\..*")


class Sample(NamedTuple):
    dtype: str
    values: tuple[float, ...]

    def agrees_with(self, other: "Sample") -> bool:
        """Exactly, unless one may be a rounded copy of the other."""
        formats = [torch.finfo(_DTYPES[sample.dtype]) for sample in (self, other)]
        relative = 0.0 if self.dtype == other.dtype else max(limits.eps for limits in formats)
        absolute = relative * max(limits.tiny for limits in formats)
        return all(
            math.isclose(first, second, rel_tol=relative, abs_tol=absolute)
            for first, second in zip(self.values, other.values, strict=True)
        )


Samples = dict[str, Sample]  # by a digest of the tensor's name and shape


class Weight(NamedTuple):
    name: str
    shape: Sequence[int]
    source: Any  # a tensor, or anything that gives one when it is sliced


def samples_of(weights: Iterable[Weight]) -> Samples:
    by_key = collections.defaultdict(list)
    for weight in weights:
        if weight.shape and math.prod(weight.shape):
            by_key[_key(weight)].append(weight)
    corners: dict[str, Tensor] = {}
    for key in sorted(key for key, alike in by_key.items() if len(alike) == 1)[:_MOST_TENSORS]:
        (weight,) = by_key[key]
        corner = weight.source[(*[slice(0, 1)] * (len(weight.shape) - 1), slice(0, min(_VALUES, weight.shape[-1])))]
        if str(corner.dtype) in _DTYPES:  # a quantized weight says nothing about the original
            corners[key] = corner.flatten()
    return {
        key: Sample(str(corner.dtype), tuple(corner.float().nan_to_num().tolist())) for key, corner in corners.items()
    }


def _key(weight: Weight) -> str:
    """Wrappers, and versions of transformers, put different prefixes before a layer's name."""
    name = weight.name.replace(".base_layer.", ".")
    in_a_layer = _IN_A_LAYER.search(name)
    short = in_a_layer[0] if in_a_layer else ".".join(name.split(".")[-2:])
    return hashlib.sha256(f"{short} {list(weight.shape)}".encode()).hexdigest()[:12]


def agree(first: Samples, second: Samples) -> bool | None:
    """Whether two sets of samples are of the same weights. None if they have no tensor in common."""
    common = first.keys() & second.keys()
    return all(first[key].agrees_with(second[key]) for key in common) if common else None


def samples_from_json(stored: dict[str, Any]) -> Samples:
    samples = {key: Sample(dtype, tuple(map(float, values))) for key, (dtype, values) in stored.items()}
    if any(sample.dtype not in _DTYPES for sample in samples.values()):
        raise ValueError("a sample of its model's weights has an unknown dtype.")
    return samples
