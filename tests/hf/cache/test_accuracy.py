"""The parts of the default recipe that only its accuracy shows."""

import pytest
import torch

from helpers import exact_attention, feed, filled, relative_error

PACKED = slice(4, 896)  # of 1,000 tokens


@pytest.mark.parametrize("bits", [2.5, 4])
def test_inner_products_with_packed_tokens_are_unbiased(bits):
    keys, values = torch.randn(2, 1, 2, 1000, 64)
    layer = filled(keys, values, bits=bits).layers[0]
    for held, exact in ((layer.keys, keys), (layer.values, values)):
        gain = (held * exact)[:, :, PACKED].sum() / exact[:, :, PACKED].square().sum()
        assert float(gain) == pytest.approx(1, abs=0.005)


def test_a_token_with_one_strong_channel_is_held_better_than_a_gaussian_one():
    """A flat rotation turns it into coordinates of one size. Any other leaves it as hard as the rest."""
    gaussian = torch.randn(1, 1, 1000, 64)
    spikes = torch.eye(64)[torch.arange(1000) // 2 % 64] * torch.tensor([1.0, -1.0]).repeat(500)[:, None]
    errors = [
        relative_error(
            filled(gaussian, values, key_bits=6, value_bits=2.4).layers[0].values[:, :, PACKED], values[:, :, PACKED]
        )
        for values in (gaussian, spikes[None, None])
    ]
    assert errors[1] < 0.8 * errors[0]


@pytest.mark.parametrize("recipe", ["adaptive", "paper"])
def test_a_nan_that_was_cropped_away_leaves_no_trace(recipe):
    keys, values = torch.randn(2, 1, 2, 600, 64)
    cache = filled(keys[:, :, :280], values[:, :, :280], recipe=recipe)
    keys[:, :, 310] = values[:, :, 310] = torch.nan
    feed(cache, keys[:, :, 280:], values[:, :, 280:])
    cache.crop(-300)
    query = torch.randn(1, 2, 1, 64)
    output = feed(cache, keys[:, :, 300:301], values[:, :, 300:301], query)
    assert relative_error(output, exact_attention(query, keys[:, :, :301], values[:, :, :301])) < 0.3


@pytest.mark.parametrize("bits", [2, 2.5, 3, 3.5, 4, 6])
def test_the_errors_of_many_values_average_out(bits):
    keys, values = torch.randn(2, 1, 1, 16384, 128)
    errors = filled(keys, values, bits=bits).layers[0].values - values
    by_chance = errors.std() / 16384**0.5
    assert errors.mean(2).square().mean().sqrt() < 1.3 * by_chance
