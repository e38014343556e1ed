"""Choosing a few tiers for a model, and one of them for each head, under a ceiling on the average bits."""

import dataclasses
import itertools
from typing import NamedTuple

import numpy as np
from torch import Tensor

from tq_kernels.format import KEYS, VALUES, Codec, Scaling
from tq_kernels.plan import ENTRY_BYTES, plan_of

from ..spec.adaptive import AdaptiveRecipe, split_points
from ..spec.options import Allocation, Tier
from ..spec.recipe import Ceilings, token_bits

TIERS = 4  # at most. Each is one more copy of the GPU's inner loop to compile, and a fifth gains little
_FLOOR = 0.02  # of the mean sensitivity, added to every head: one that was idle on these passages may not stay so
_NOISE_ATTRACTION = 3.0  # noisy logits draw attention that they do not deserve, which gradients cannot see
_SATURATION = 1.0  # of that effect's exponent: charged more, a model with huge keys would starve its values
_VALUE_WEIGHT = 2.0  # gradients take errors as independent, but similar values err alike, and so do not average out
_PAYBACK_TOKENS = 768  # from this many packed tokens on, the tiers' extra tables are paid for by smaller pages
_MOST_PAYBACK = 0.03


class Sensitivity(NamedTuple):
    """Each is float32 [layers, heads, runs, runs], over runs of ranked channels.

    Entry [a, b] is run a's energy times how much error in run b matters. A segment spreads the energy of its runs
    evenly over its channels, so it costs its noise times the sum of its square strip, over its channels.

    keys, values: for the KL of the model's predictions, as shares of its total
    logits:       for the variance of an attention logit
    """

    keys: Tensor
    values: Tensor
    logits: Tensor


def predicted(matrices: Tensor, codecs: list[Codec]) -> np.ndarray:
    """The harm that each codec would do in each head: [heads of all layers, codecs]."""
    edges = [0, *split_points(codecs[0].dim), codecs[0].dim]
    weights = np.zeros((len(codecs), len(edges) - 1, len(edges) - 1))
    for side_weights, codec in zip(weights, codecs, strict=True):
        for index, segment in enumerate(codec.segments):
            runs = slice(edges.index(codec.ranks(index).start), edges.index(codec.ranks(index).stop))
            side_weights[runs, runs] = segment.noise / segment.channels
    return np.einsum("hab,cab->hc", matrices.flatten(0, 1).double().numpy(), weights)


class _Side(NamedTuple):
    codecs: list[Codec]
    bits: np.ndarray  # [codecs]: of one token
    harm: np.ndarray  # [heads, codecs]


def _sides(sensitivity: Sensitivity, key_dim: int, value_dim: int, bits: float) -> tuple[_Side, _Side]:
    sides = []
    for side, dim, matrices in ((KEYS, key_dim, sensitivity.keys), (VALUES, value_dim, sensitivity.values)):
        codecs = [candidate.codec for candidate in AdaptiveRecipe().candidates(side, dim, Ceilings(bits))]
        harm = predicted(matrices + _FLOOR * matrices.mean((0, 1)), codecs)
        if side == KEYS:
            spread = np.clip(_NOISE_ATTRACTION * predicted(sensitivity.logits, codecs), 1e-9, _SATURATION)
            harm *= np.expm1(spread) / spread
        else:
            harm *= _VALUE_WEIGHT
        sides.append(_Side(codecs, np.array([token_bits(codec) for codec in codecs]), harm))
    return sides[KEYS], sides[VALUES]


class _Choice(NamedTuple):
    keys: np.ndarray  # [tiers]: which key codec
    values: np.ndarray
    tier_of: np.ndarray  # [heads]


def _tier_costs(keys: _Side, values: _Side, choice: _Choice) -> tuple[np.ndarray, np.ndarray]:
    """Harm [heads, tiers] and bits [tiers]."""
    harm = keys.harm[:, choice.keys] + values.harm[:, choice.values]
    return harm, keys.bits[choice.keys] + values.bits[choice.values]


def _tiers_at(keys: _Side, values: _Side, price: float, cuts: tuple[float, ...]) -> _Choice:
    """Lloyd's iteration on harm + price · bits, from heads that are split at these quantiles of their need."""
    key_costs, value_costs = keys.harm + price * keys.bits, values.harm + price * values.bits
    need = key_costs.min(1) + value_costs.min(1)
    tier_of = np.searchsorted(np.quantile(need, cuts), need)
    for _ in range(20):
        members = (tier_of == np.arange(TIERS)[:, None]) + 1e-9
        choice = _Choice((members @ key_costs).argmin(1), (members @ value_costs).argmin(1), tier_of)
        tier_of = (key_costs[:, choice.keys] + value_costs[:, choice.values]).argmin(1)
        if np.array_equal(tier_of, choice.tier_of):
            break
    return choice


def _spend(harm: np.ndarray, bits: np.ndarray, budget: float) -> np.ndarray | None:
    """Each head's tier: from the cheapest, always the affordable move that saves the most harm a bit."""
    heads, tier_of = np.arange(len(harm)), np.full(len(harm), bits.argmin())
    if bits[tier_of].sum() > budget:
        return None
    while True:
        extra, saved = bits - bits[tier_of, None], harm[heads, tier_of, None] - harm
        gains = np.where(extra <= budget - bits[tier_of].sum(), saved / np.maximum(extra, 1e-9), 0)
        if gains.max() <= 0:
            return tier_of
        head, tier = np.unravel_index(gains.argmax(), gains.shape)
        tier_of[head] = tier


def _spend_by_group(harm: np.ndarray, bits: np.ndarray, groups: np.ndarray, budget: float) -> np.ndarray | None:
    tier_of = np.zeros(len(harm), int)
    for group in np.unique(groups):
        members = groups == group
        if (spent := _spend(harm[members], bits, budget * members.mean())) is None:
            return None
        tier_of[members] = spent
    return tier_of


def _candidates(keys: _Side, values: _Side, budget: float) -> list[_Choice]:
    """The sets of tiers that are met on the way to the price at which the budget is just spent."""
    found = {}
    for cuts in itertools.combinations((0.2, 0.4, 0.6, 0.8, 0.93), TIERS - 1):
        cheap, dear = -40.0, 20.0  # logarithms of the price
        for halving in range(14):
            choice = _tiers_at(keys, values, np.exp((cheap + dear) / 2), cuts)
            overspent = _tier_costs(keys, values, choice)[1][choice.tier_of].sum() > budget
            cheap, dear = ((cheap + dear) / 2, dear) if overspent else (cheap, (cheap + dear) / 2)
            if halving >= 6:
                found[tuple(choice.keys), tuple(choice.values)] = choice
    return list(found.values())


def _tiers(keys: _Side, values: _Side, choice: _Choice) -> list[Tier]:
    """An unbiased scale lengthens a coarse key, which then draws too much attention. Restoring the norm instead costs
    a head that copies from far back some of its aim, so the top tier, where those heads are, stays unbiased.
    """
    bits, tiers = _tier_costs(keys, values, choice)[1], []
    for tier, (key_codec, value_codec) in enumerate(zip(choice.keys, choice.values, strict=True)):
        codec = keys.codecs[key_codec]
        if bits[tier] < bits[choice.tier_of].max():
            segments = tuple(segment._replace(scaling=Scaling.SAME_NORM) for segment in codec.segments)
            codec = dataclasses.replace(codec, segments=segments)
        tiers.append((codec, values.codecs[value_codec]))
    return tiers


def _extra_bits(tiers: list[Tier], uniform: Tier, sensitivity: Sensitivity) -> int:
    """What a profile takes beside the pages: itself, more constants, and entries for each layer."""
    plan, (layers, heads) = plan_of([codec for tier in tiers for codec in tier]), sensitivity.keys.shape[:2]
    constant_bytes = 4 * (plan.constant_count - plan_of(uniform).constant_count)
    entry_bytes = layers * heads * 2 * plan.most_segments * ENTRY_BYTES
    return 8 * (sum(tensor.nbytes for tensor in sensitivity) + constant_bytes + entry_bytes)


def allocate(sensitivity: Sensitivity, layers: dict[int, int], key_dim: int, value_dim: int, bits: float) -> Allocation:
    """Divide a ceiling among the heads.

    It takes no more bytes than the recipe's own codecs do at this ceiling, and is those if nothing beats them.

    layers: the group of each, which has its own share of the bits
    """
    keys, values = _sides(sensitivity, key_dim, value_dim, bits)
    uniform, heads = AdaptiveRecipe().codecs(Ceilings(bits), key_dim, value_dim), len(keys.harm)
    groups = np.repeat(list(layers.values()), heads // len(layers))
    budget = heads * sum(map(token_bits, uniform))
    best = _Choice(
        np.array([keys.codecs.index(uniform[KEYS])]),
        np.array([values.codecs.index(uniform[VALUES])]),
        np.zeros(heads, int),
    )
    least_harm = _tier_costs(keys, values, best)[0].sum()
    for choice in _candidates(keys, values, budget):
        payback = _extra_bits(_tiers(keys, values, choice), uniform, sensitivity) / _PAYBACK_TOKENS
        harm, tier_bits = _tier_costs(keys, values, choice)
        tier_of = _spend_by_group(harm, tier_bits, groups, budget - float(np.clip(payback, 0, _MOST_PAYBACK * budget)))
        if tier_of is not None and harm[np.arange(heads), tier_of].sum() < least_harm:
            best, least_harm = choice._replace(tier_of=tier_of), harm[np.arange(heads), tier_of].sum()

    tiers, numbers = _tiers(keys, values, best), best.tier_of.reshape(len(layers), -1)
    return Allocation.of(
        {layer: [tiers[tier] for tier in head_tiers] for layer, head_tiers in zip(layers, numbers, strict=True)}
    )
