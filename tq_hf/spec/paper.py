"""The two recipes of Zandieh et al., arXiv:2504.19874, for reproducing it."""

import itertools
from dataclasses import dataclass

from tq_kernels.format import KEYS, Codec, Scaling, Segment
from tq_kernels.store import UNLIMITED, Policy

from .recipe import FEWEST_CHANNELS, WIDTHS, Candidate, Ceilings, Recipe


@dataclass(frozen=True)
class PaperRecipe(Recipe):
    """The MSE variant. Tokens are packed on arrival, with channels ranked by their energy over the whole prompt."""

    window: int = 0
    sinks: int = 0

    name = "paper"
    shares_bits = False
    heeds_queries = False

    @property
    def policy(self) -> Policy:
        return Policy(window=self.window, granule=1, stretched=False, fit_tokens=UNLIMITED)

    def candidates(self, side: int, dim: int, ceilings: Ceilings) -> list[Candidate]:
        """Codecs with b bits a channel, and one more for the outliers. The more code bits, the better."""
        candidates = []
        for width, outliers in itertools.product(WIDTHS, range(0, dim - FEWEST_CHANNELS + 1, FEWEST_CHANNELS)):
            if outliers and width == max(WIDTHS):
                continue
            runs = [Segment(outliers, width + 1), Segment(dim - outliers, width)]
            segments = [segment for segment in self._coded(side, runs) if segment.channels and segment.width]
            candidates.append(Candidate(Codec(tuple(segments), dim, centred=False), -(width * dim + outliers)))
        return candidates

    def _coded(self, side: int, runs: list[Segment]) -> list[Segment]:
        return runs


@dataclass(frozen=True)
class PaperProductRecipe(PaperRecipe):
    """One bit of each key channel goes to QJL, which makes inner products unbiased."""

    name = "paper-prod"

    def _coded(self, side: int, runs: list[Segment]) -> list[Segment]:
        if side != KEYS:
            return runs
        narrower = [Segment(run.channels, run.width - 1) for run in runs]
        return [*narrower, Segment(sum(run.channels for run in runs), 1, Scaling.RESIDUAL)]
