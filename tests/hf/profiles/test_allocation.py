"""The corrections and the bookkeeping of a profile's allocation."""

import pytest
import torch

from tq_hf.profiles import allocation
from tq_hf.profiles.allocation import Sensitivity
from tq_hf.spec.adaptive import AdaptiveRecipe
from tq_hf.spec.recipe import Ceilings, token_bits
from tq_kernels.format import KEYS, VALUES


def test_an_error_in_values_counts_double():
    alike = torch.ones(1, 1, 4, 4)
    keys, values = allocation._sides(Sensitivity(keys=alike, values=alike, logits=0 * alike), 64, 64, bits=4)
    assert values.codecs == keys.codecs
    assert values.harm == pytest.approx(2 * keys.harm)


def test_the_tiers_tables_are_paid_for_by_768_packed_tokens():
    needs = torch.logspace(-3, 0, 90).view(30, 3, 1, 1).expand(-1, -1, 4, 4)
    sensitivity = Sensitivity(keys=needs, values=needs.flip(0), logits=0 * needs)
    chosen = allocation.allocate(sensitivity, dict.fromkeys(range(30), 0), 64, 64, bits=4)
    uniform = AdaptiveRecipe().codecs(Ceilings(4), 64, 64)
    tiers = [chosen.tiers[tier] for head_tiers in chosen.heads_by_layer.values() for tier in head_tiers]
    saved_a_token = sum(token_bits(uniform[side]) - token_bits(tier[side]) for tier in tiers for side in (KEYS, VALUES))
    assert 768 * saved_a_token >= allocation._extra_bits(list(chosen.tiers), uniform, sensitivity) > 0
