"""The quantizers' squared error, inner-product error and bias, on unit vectors."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from tq_hf import TurboQuantMSE, TurboQuantProd

from ...inputs.files import array_digest
from ...inputs.vectors import unit
from ...running.runs import Row, Run

_QUANTIZERS = {"mse": TurboQuantMSE, "prod": TurboQuantProd}
_BITS = range(1, 9)
_MOST_VECTORS = 4000


def run_distortion(vectors: np.ndarray, out: Path, seed: int) -> Run:
    """Half of the vectors are quantized, and the others are the queries."""
    chosen = unit(vectors[np.random.default_rng(seed).permutation(len(vectors))[:_MOST_VECTORS]])
    stored, queries = torch.from_numpy(chosen).chunk(2)
    exact, dim = queries @ stored.T, chosen.shape[1]

    def measure(bits: int, wanted: list[str]) -> Iterator[Row]:
        for method in wanted:
            quantizer = _QUANTIZERS[method](dim, bits, seed)
            codes = quantizer.quantize(stored)
            restored, estimates = quantizer.dequantize(codes), quantizer.inner_products(queries, codes)
            yield {
                "method": method,
                "sample": str(bits),
                "bits": bits,
                "mse": float((restored - stored).square().sum(1).mean()),
                "product_error": dim * float((estimates - exact).square().mean()),
                "gain": float((estimates * exact).sum() / exact.square().sum()),
            }

    settings = {"methods": list(_QUANTIZERS), "seed": seed, "dim": dim, "count": len(stored)}
    run = Run.start(out, "distortion", settings | {"vectors": array_digest(chosen)}, len(_BITS))
    run.work(_BITS, lambda bits: [str(bits)], measure)
    return run
