"""The default recipe. docs/architecture.md gives the reason for each of its parts."""

import functools
import itertools
from dataclasses import dataclass
from statistics import NormalDist, fmean

from tq_kernels.format import CURVES, KEYS, PAGE, Codec
from tq_kernels.store import Policy

from .recipe import FEWEST_CHANNELS, WIDTHS, Candidate, Recipe
from .tables import curved_segment

# The prior: channel importances are log-normal with one of these deviations, and a relative error costs four times as
# much (one bit) in keys as in values. The lower deviation guards models whose channels are alike.
_KEY_SPREADS, _VALUE_SPREADS = (0.6, 1.2), (0.25,)
_KEY_WEIGHT = 4.0
_FIT_TOKENS = 4096  # more would slow a long prefill, and teach nothing


def split_points(dim: int) -> list[int]:
    """The ranks at which a codec may change its width. Powers of two suit the GPU's tiles."""
    step = max(FEWEST_CHANNELS, 1 << ((dim // 4).bit_length() - 1))
    return list(range(step, dim - FEWEST_CHANNELS + 1, step))


@dataclass(frozen=True)
class AdaptiveRecipe(Recipe):
    window: int = 64
    sinks: int = 4

    name = "adaptive"
    shares_bits = True
    heeds_queries = True

    @property
    def policy(self) -> Policy:
        return Policy(window=self.window, granule=PAGE, stretched=True, fit_tokens=_FIT_TOKENS)

    def candidates(self, side: int, dim: int) -> list[Candidate]:
        """One or two segments, with the error that the prior expects.

        After stretching, a segment's error is its width's distortion times (the sum of its importances)² / channels.
        """
        spreads, weight = (_KEY_SPREADS, _KEY_WEIGHT) if side == KEYS else (_VALUE_SPREADS, 1.0)
        normal, segment = NormalDist(), functools.cache(curved_segment)
        candidates = [
            Candidate(Codec((segment(dim, width),), dim, centred=True), CURVES[width].distortion * weight)
            for width in WIDTHS
        ]
        for upper in split_points(dim):
            shares = [normal.cdf(spread + normal.inv_cdf(upper / dim)) for spread in spreads]
            upper_cost = fmean(share**2 for share in shares) * dim / upper
            lower_cost = fmean((1 - share) ** 2 for share in shares) * dim / (dim - upper)
            for low, high in itertools.combinations(WIDTHS, 2):
                codec = Codec((segment(upper, high), segment(dim - upper, low)), dim, centred=True)
                error = CURVES[high].distortion * upper_cost + CURVES[low].distortion * lower_cost
                candidates.append(Candidate(codec, error * weight))
        return candidates
