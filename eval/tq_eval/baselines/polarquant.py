"""PolarQuant-R (Han et al., arXiv:2502.02617), with codebooks from the angles' known densities."""

import math
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from tq_hf.internals import CODES_PER_STREAM, haar_rotation, nearest, pack_streams, unpack_streams

from .base import BaselineCache
from .bytes import pack_bytes, unpack_bytes
from .layer import BaselineLayer

BLOCK = 16
# Lloyd centroids in radians. Level 1 is uniform; level l has density sin(2·angle)^(2^(l-1) - 1) on [0, π/2].
ANGLES = (
    tuple((index + 0.5) * math.pi / 8 for index in range(16)),
    (0.3097, 0.6340, 0.9368, 1.2610),
    (0.4262, 0.6744, 0.8964, 1.1445),
    (0.5242, 0.7059, 0.8649, 1.0466),
)


class PolarQuantCache(BaselineCache):
    """A random rotation, then four levels of polar angles and one radius for each 16 coordinates: 3.875 bits.

    As in that paper's experiments, prompts are quantized and generated tokens stay exact.
    """

    uses_queries = False

    def __init__(self, config: PreTrainedConfig, seed: int = 0, **options: Any) -> None:
        super().__init__(config, seed=seed, **options)
        self.rotations: dict[tuple[int, torch.device], Tensor] = {}

    def compress(self, layer: BaselineLayer, keys: Tensor, values: Tensor, queries: Any) -> tuple[Tensor, Tensor]:
        # Whole streams of tokens only, so that the 6 bits of levels 3 and 4 pack without waste.
        count = keys.shape[2] // CODES_PER_STREAM * CODES_PER_STREAM
        if layer.new_tokens == 1 or not count:
            return keys, values
        self._quantize(layer, "keys", keys[:, :, :count])
        self._quantize(layer, "values", values[:, :, :count])
        return keys[:, :, count:], values[:, :, count:]

    def _rotation(self, like: Tensor) -> Tensor:
        dim = like.shape[3]
        if dim % BLOCK:
            raise ValueError(f"PolarQuant needs a head size that is a multiple of {BLOCK}, not {dim}.")
        if (dim, like.device) not in self.rotations:
            self.rotations[dim, like.device] = haar_rotation(dim, self.seed).to(like.device)
        return self.rotations[dim, like.device]

    def _quantize(self, layer: BaselineLayer, side: str, tokens: Tensor) -> None:
        radii, codes = tokens.detach().float() @ self._rotation(tokens).T, []
        for centroids in ANGLES:
            first, second = radii[..., 0::2], radii[..., 1::2]
            codes.append(nearest(torch.atan2(second, first) % (2 * math.pi), radii.new_tensor(centroids)))
            radii = torch.hypot(first, second)
        upper = codes[2][..., 0::2] | codes[2][..., 1::2] << 2 | codes[3] << 4
        fields = {
            "first": pack_bytes(codes[0], 4),
            "second": pack_bytes(codes[1], 2),
            "upper": pack_streams(upper.unflatten(2, (-1, CODES_PER_STREAM)), 6),
            "radii": radii.to(torch.bfloat16 if tokens.dtype == torch.bfloat16 else torch.float16),
        }
        layer.store(**{f"{side}_{field}": tensor for field, tensor in fields.items()})

    def decode(self, layer: BaselineLayer, side: str) -> Tensor | None:
        if f"{side}_radii" not in layer.packed:
            return None
        first, second, upper, radii = (layer.packed[f"{side}_{name}"] for name in ("first", "second", "upper", "radii"))
        angles = [torch.tensor(centroids, device=radii.device) for centroids in ANGLES]
        sides = [torch.stack([angle.cos(), angle.sin()], 1) for angle in angles]
        code = torch.arange(64, device=radii.device)
        quarters = sides[3][code >> 4, :, None] * torch.stack([sides[2][code & 3], sides[2][code >> 2 & 3]], 1)
        coords = torch.nn.functional.embedding(unpack_streams(upper).flatten(2, 3), quarters.flatten(1))
        coords = coords.mul_(radii.float().unsqueeze(4)).flatten(3)
        for packed, bits, table in ((second, 2, sides[1]), (first, 4, sides[0])):
            factors = unpack_bytes(packed, bits, table)
            factors[..., 0::2] *= coords
            factors[..., 1::2] *= coords
            coords = factors
        return coords @ self._rotation(coords)
