"""The public quantizers against the paper's figures."""

import math

import pytest
import torch

from helpers import relative_error
from tq_hf import TurboQuantMSE, TurboQuantProd
from tq_hf.spec.tables import lloyd_max

UNROUNDED_MSE = {1: 0.3634, 2: 0.1175, 3: 0.0345, 4: 0.0095}
PRODUCT_ERROR = {1: 1.57, 2: 0.56, 3: 0.18, 4: 0.054}
INPUTS = {
    "gaussian": torch.randn,
    "one-hot": lambda count, dim: torch.eye(dim)[torch.arange(count) % dim],
    "heavy-tailed": lambda count, dim: torch.empty(count, dim).cauchy_(),
}


def units(kind, count, dim):
    return torch.nn.functional.normalize(INPUTS[kind](count, dim), dim=1)


def mse(quantizer, vectors):
    return float((quantizer.dequantize(quantizer.quantize(vectors)) - vectors).square().sum(1).mean())


def gain(quantizer, queries, vectors):
    exact = queries @ vectors.T
    return float((quantizer.inner_products(queries, quantizer.quantize(vectors)) * exact).sum() / exact.square().sum())


@pytest.mark.parametrize("bits", UNROUNDED_MSE)
def test_mse_at_the_papers_dimension(bits):
    quantizer = TurboQuantMSE(1536, bits)
    for kind in INPUTS:
        assert mse(quantizer, units(kind, 300, 1536)) == pytest.approx(UNROUNDED_MSE[bits], rel=0.03), kind


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("bits", range(1, 9))
def test_mse_lies_between_the_bounds(dim, bits):
    # The bounds are on the expectation over rotations, and at 8 bits the upper one is nearly met.
    for kind in INPUTS:
        error = sum(mse(TurboQuantMSE(dim, bits, seed), units(kind, 512, dim)) for seed in range(8)) / 8
        assert 4.0**-bits < error < math.sqrt(3) * math.pi / 2 * 4.0**-bits, kind


def test_centroids_are_the_papers_and_suit_the_dimension():
    assert (lloyd_max(1536, 1) * 1536**0.5).tolist() == pytest.approx([-0.798, 0.798], abs=1e-3)
    assert (lloyd_max(1536, 2) * 1536**0.5).tolist() == pytest.approx([-1.510, -0.453, 0.453, 1.510], abs=2e-3)
    assert lloyd_max(3, 2).tolist() == pytest.approx([-0.75, -0.25, 0.25, 0.75], abs=1e-4)  # a uniform density
    assert float(lloyd_max(2, 1)[1]) == pytest.approx(2 / math.pi, abs=1e-4)


@pytest.mark.parametrize("kind", INPUTS)
@pytest.mark.parametrize("bits", PRODUCT_ERROR)
def test_the_product_variant_is_unbiased_with_the_papers_error(bits, kind):
    quantizer, vectors, queries = TurboQuantProd(512, bits), units(kind, 500, 512), units("gaussian", 500, 512)
    assert gain(quantizer, queries, vectors) == pytest.approx(1, abs=0.015)
    errors = quantizer.inner_products(queries, quantizer.quantize(vectors)) - queries @ vectors.T
    assert 512 * float(errors.square().mean()) == pytest.approx(PRODUCT_ERROR[bits], rel=0.06)


def test_one_pair_is_estimated_without_bias_over_seeds():
    vector, query = torch.eye(8)[0], torch.tensor([0.6, 0.8, 0, 0, 0, 0, 0, 0])
    quantizers = [TurboQuantProd(8, 2, seed) for seed in range(1000)]
    estimates = torch.stack([one.inner_products(query, one.quantize(vector)) for one in quantizers])
    assert float(estimates.mean()) == pytest.approx(0.6, abs=0.025)


@pytest.mark.parametrize("kind", INPUTS)
def test_one_mse_bit_shrinks_inner_products_by_two_over_pi(kind):
    shrinkage = gain(TurboQuantMSE(512, 1), units("gaussian", 500, 512), units(kind, 500, 512))
    assert shrinkage == pytest.approx(2 / math.pi, rel=0.015)


@pytest.mark.parametrize(("variant", "norms"), [(TurboQuantMSE, 1), (TurboQuantProd, 2)])
@pytest.mark.parametrize(("dim", "bits"), [(2, 8), (3, 7), (77, 5), (128, 3)])
def test_codes_are_bit_packed_in_any_shape(variant, norms, dim, bits):
    quantizer, vectors, queries = variant(dim, bits), torch.randn(4, 16, dim), torch.randn(5, dim)
    codes = quantizer.quantize(vectors)
    assert codes.nbytes == 64 * (dim * bits / 8 + 4 * norms)
    restored = quantizer.dequantize(codes)
    assert relative_error(restored, vectors) < 5 * 2.0**-bits
    assert (
        relative_error(quantizer.inner_products(queries, codes), torch.einsum("qd,abd->qab", queries, restored)) < 1e-4
    )


def test_zero_huge_and_no_vectors():
    quantizer = TurboQuantProd(64, 6)
    vectors = torch.stack([torch.zeros(64), torch.full((64,), 60000.0)]).half()
    restored = quantizer.dequantize(quantizer.quantize(vectors))
    assert restored.dtype == torch.float16
    assert not restored[0].any()
    assert relative_error(restored[1], vectors[1]) < 0.1
    assert quantizer.dequantize(quantizer.quantize(torch.empty(0, 64))).shape == (0, 64)


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="bits must be an integer from 1 to 8"):
        TurboQuantMSE(64, 2.5)
    with pytest.raises(ValueError, match="dim must be"):
        TurboQuantMSE(1, 2)
    with pytest.raises(ValueError, match="dim=64"):
        TurboQuantMSE(64, 2).quantize(torch.ones(3, 32))
    with pytest.raises(ValueError, match="NaN"):
        TurboQuantMSE(2, 2).quantize(torch.tensor([1, torch.nan]))
    with pytest.raises(ValueError, match="seed=0"):
        TurboQuantMSE(64, 2, seed=1).dequantize(TurboQuantMSE(64, 2).quantize(torch.ones(64)))
