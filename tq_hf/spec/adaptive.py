"""The default recipe. docs/architecture.md gives the reason for each of its parts."""

import dataclasses
import functools
import itertools
from dataclasses import dataclass
from statistics import NormalDist, fmean

from tq_kernels.format import KEYS, PAGE, Codec
from tq_kernels.store import Policy

from .recipe import FEWEST_CHANNELS, WIDTHS, Candidate, Ceilings, Recipe
from .tables import curved_segment

# The prior: channel importances are log-normal with one of these deviations, and a relative error costs four times as
# much (one bit) in keys as in values. The lower deviation guards models whose channels are alike.
_KEY_SPREADS, _VALUE_SPREADS = (0.6, 1.2), (0.25,)
_EVEN_KEY_SPREADS = (0.5,)  # for a layer whose keys are found to be so
_KEY_WEIGHT = 4.0
_PLAIN_FROM = 4  # bits. Below that, trellis codes and scales of one byte are worth their time in the inner loop
_FIT_TOKENS = 4096  # more would slow a long prefill, and teach nothing


def split_points(dim: int) -> list[int]:
    """The ranks at which a codec may change its width. Powers of two suit the GPU's tiles."""
    step = max(FEWEST_CHANNELS, 1 << ((dim // 4).bit_length() - 1))
    return list(range(step, dim - FEWEST_CHANNELS + 1, step))


@dataclass(frozen=True)
class AdaptiveRecipe(Recipe):
    window: int = 64
    sinks: int = 4
    key_spreads: tuple[float, ...] = _KEY_SPREADS

    name = "adaptive"
    shares_bits = True
    heeds_queries = True

    @property
    def policy(self) -> Policy:
        return Policy(window=self.window, granule=PAGE, stretched=True, fit_tokens=_FIT_TOKENS)

    def for_even_keys(self) -> "AdaptiveRecipe":
        return dataclasses.replace(self, key_spreads=_EVEN_KEY_SPREADS)

    def candidates(self, side: int, dim: int, ceilings: Ceilings) -> list[Candidate]:
        """One or two segments, with the error that the prior expects.

        After stretching, a segment's error is its noise times (the sum of its importances)² / channels.
        """
        is_compact = ((ceilings.key_bits or ceilings.bits) + (ceilings.value_bits or ceilings.bits)) / 2 < _PLAIN_FROM
        key_spreads = _KEY_SPREADS if is_compact else self.key_spreads  # below 4 bits, another split gains nothing
        spreads, weight = (key_spreads, _KEY_WEIGHT) if side == KEYS else (_VALUE_SPREADS, 1.0)
        segment = functools.partial(curved_segment, trellis=is_compact, scale_bytes=1 if is_compact else 2)
        normal, whole = NormalDist(), [segment(dim, width) for width in WIDTHS]
        candidates = [Candidate(Codec((segment,), dim, centred=True), segment.noise * weight) for segment in whole]
        for upper in split_points(dim):
            shares = [normal.cdf(spread + normal.inv_cdf(upper / dim)) for spread in spreads]
            upper_cost = fmean(share**2 for share in shares) * dim / upper
            lower_cost = fmean((1 - share) ** 2 for share in shares) * dim / (dim - upper)
            for low, high in itertools.combinations(WIDTHS, 2):
                first, second = segment(upper, high), segment(dim - upper, low)
                error = first.noise * upper_cost + second.noise * lower_cost
                candidates.append(Candidate(Codec((first, second), dim, centred=True), error * weight))
        return candidates
