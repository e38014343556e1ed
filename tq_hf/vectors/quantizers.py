"""TurboQuant's two quantizers as the paper gives them (Zandieh et al., arXiv:2504.19874)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tq_kernels.bitpack import CODES_PER_STREAM, pack_streams, unpack_streams
from tq_kernels.tensors import norms, plain_tensors
from tq_kernels.torch_backend.codes import nearest

from ..checks import MAX_DIM, require_integer
from ..spec.tables import haar_rotation, lloyd_max, sketch, sketch_levels


@dataclass(frozen=True)
class Codes:
    """Opaque. One (words, norms) pair a stage: int16 [width, streams] and float32 [vectors]."""

    stages: tuple[tuple[Tensor, Tensor], ...]
    shape: torch.Size
    dtype: torch.dtype
    maker: str

    @property
    def nbytes(self) -> int:
        return sum(words.nbytes + lengths.nbytes for words, lengths in self.stages)


@dataclass(frozen=True)
class _Stage:
    """x ≈ |x| · levels[codes] @ basis, where codes are the levels nearest to basis @ x / |x|."""

    levels: Tensor
    basis: Tensor

    def encode(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        lengths = norms(vectors)
        units = (vectors / lengths[:, None]).nan_to_num(0.0)
        codes = nearest(units @ self.basis.to(units.device).T, self.levels.to(units.device)).flatten()
        streams = torch.nn.functional.pad(codes, (0, -len(codes) % CODES_PER_STREAM)).view(CODES_PER_STREAM, -1)
        return pack_streams(streams, len(self.levels).bit_length() - 1), lengths

    def coords(self, words: Tensor, lengths: Tensor) -> Tensor:
        codes = unpack_streams(words).flatten()[: len(lengths) * len(self.basis)].view(-1, len(self.basis))
        return self.levels.to(words.device)[codes] * lengths[:, None]

    def decode(self, words: Tensor, lengths: Tensor) -> Tensor:
        return self.coords(words, lengths) @ self.basis.to(words.device)


class _Quantizer:
    """Stages that each code what the ones before them missed."""

    def __init__(self, dim: int, bits: int, seed: int = 0) -> None:
        self.dim = require_integer("dim", dim, 2, MAX_DIM)
        self.bits = require_integer("bits", bits, 1, 8)
        self.seed = require_integer("seed", seed, 0)
        self._stages = self._build_stages()

    def _build_stages(self) -> list[_Stage]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"{type(self).__name__}(dim={self.dim}, bits={self.bits}, seed={self.seed})"

    def quantize(self, x: Tensor) -> Codes:
        """Bit-packed codes of the vectors x [..., dim]."""
        x = self._vectors("x", x)
        with plain_tensors(x.device):
            residual = x.reshape(-1, self.dim).float()
            if not residual.isfinite().all():
                raise ValueError("x holds a NaN or an infinity, which has no code. Remove or replace it.")
            stages = [self._stages[0].encode(residual)]
            for previous, stage in zip(self._stages, self._stages[1:], strict=False):
                residual = residual - previous.decode(*stages[-1])
                stages.append(stage.encode(residual))
        return Codes(tuple(stages), x.shape, x.dtype if x.is_floating_point() else torch.float32, repr(self))

    def dequantize(self, codes: Codes) -> Tensor:
        """The estimate of x, in its shape and dtype."""
        with plain_tensors(self._device_of(codes)):
            parts = [stage.decode(*stored) for stage, stored in zip(self._stages, codes.stages, strict=True)]
            limit = min(torch.finfo(codes.dtype).max, torch.finfo(torch.float32).max)
            return sum(parts[1:], parts[0]).clamp_(-limit, limit).view(codes.shape).to(codes.dtype)

    def inner_products(self, queries: Tensor, codes: Codes) -> Tensor:
        """Float32 estimates of every query's product with every vector: [*queries.shape[:-1], *x.shape[:-1]]."""
        queries = self._vectors("queries", queries).to(self._device_of(codes), torch.float32)
        parts = [
            (queries @ stage.basis.to(queries.device).T) @ stage.coords(*stored).T
            for stage, stored in zip(self._stages, codes.stages, strict=True)
        ]
        return sum(parts[1:], parts[0]).view((*queries.shape[:-1], *codes.shape[:-1]))

    def _vectors(self, name: str, vectors: Tensor) -> Tensor:
        vectors = torch.as_tensor(vectors)
        if vectors.shape[-1:] != (self.dim,):
            raise ValueError(f"{name} has shape {tuple(vectors.shape)}, but its last axis must be dim={self.dim}.")
        return vectors

    def _device_of(self, codes: Codes) -> torch.device:
        if codes.maker != repr(self):
            raise ValueError(f"These codes come from {codes.maker}, so {self!r} cannot read them.")
        return codes.stages[0][0].device


class TurboQuantMSE(_Quantizer):
    """Least squared error: a random rotation, then `bits` Lloyd-Max bits a coordinate. Shrinks inner products."""

    def _build_stages(self) -> list[_Stage]:
        return [_Stage(lloyd_max(self.dim, self.bits), haar_rotation(self.dim, self.seed))]


class TurboQuantProd(_Quantizer):
    """Unbiased inner products: TurboQuantMSE at `bits` - 1, then one QJL bit a coordinate for its residual."""

    def _build_stages(self) -> list[_Stage]:
        first = TurboQuantMSE(self.dim, self.bits - 1, self.seed)._stages if self.bits > 1 else []
        return [*first, _Stage(sketch_levels(self.dim), sketch(self.dim, self.seed))]
