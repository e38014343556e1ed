"""95% intervals that stay within each measure's range. Where samples have tasks, each task counts equally."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

FEWEST_SAMPLES = 5
_NEGLIGIBLE = 1e-9  # a task's KL, over the mean of all
Tasks = Sequence[Sequence[float]]  # each task's values


class Interval(NamedTuple):
    low: float
    high: float


class _Mean(NamedTuple):
    value: float
    variance: float
    freedom: float  # by Welch's rule
    samples: float  # of equally weighted samples that would be as precise

    @classmethod
    def of(cls, tasks: Tasks) -> "_Mean":
        overall = [value for task in tasks for value in task]
        spreads = [task if len(task) > 1 else overall for task in tasks]  # one record shows no spread of its own
        variances = [float(np.var(spread, ddof=1)) for spread in spreads]
        parts = [variance / len(task) / len(tasks) ** 2 for task, variance in zip(tasks, variances, strict=True)]
        shares = [part / (sum(parts) or 1) for part in parts]
        inverse_freedom = sum(share**2 / (len(spread) - 1) for share, spread in zip(shares, spreads, strict=True))
        freedom = 1 / max(inverse_freedom, 1 / (len(overall) - 1))
        return cls(
            fmean(map(fmean, tasks)), sum(parts), freedom, len(tasks) ** 2 / sum(1 / len(task) for task in tasks)
        )

    @property
    def half_width(self) -> float:
        return _quantile(self.freedom) * math.sqrt(self.variance)


def _quantile(freedom: float) -> float:
    """The 97.5% quantile of Student's t."""
    return float(stdtrit(freedom, 0.975))


def is_too_small(tasks: Tasks) -> bool:
    return sum(map(len, tasks)) < FEWEST_SAMPLES


def of_unbounded(tasks: Tasks) -> Interval:
    """The interval of a mean, by Student's t."""
    mean = _Mean.of(tasks)
    return Interval(mean.value - mean.half_width, mean.value + mean.half_width)


def of_score(tasks: Tasks) -> Interval:
    """The interval of a score from 0 to 1. For scores of 0 or 1 alone, it is near Agresti and Coull's."""
    return _with_added_samples(_Mean.of(tasks), {0: 2, 1: 2})


def of_score_difference(tasks: Tasks) -> Interval:
    """The interval of a difference from -1 to 1. For scores of 0 or 1 alone, it is near Agresti and Min's."""
    return _with_added_samples(_Mean.of(tasks), {-1: 0.5, 0: 1, 1: 0.5})


def _with_added_samples(mean: _Mean, weights: dict[int, float]) -> Interval:
    """Made-up samples at the range's ends stand for those that a small sample may have missed."""
    count = mean.samples + sum(weights.values())
    centre = (mean.samples * mean.value + sum(value * weight for value, weight in weights.items())) / count
    squares = mean.samples * ((mean.samples - 1) * mean.variance + (mean.value - centre) ** 2)
    squares += sum(weight * (value - centre) ** 2 for value, weight in weights.items())
    half_width = _quantile(count - 1) * math.sqrt(squares) / count
    low, high = min(mean.value, centre - half_width), max(mean.value, centre + half_width)
    return Interval(max(low, min(weights)), min(high, max(weights)))


def of_positive(tasks: Tasks) -> Interval:
    """The mean is above zero."""
    mean = fmean(map(fmean, tasks))
    relative = [np.array(task) / mean for task in tasks]
    return _around(mean, deviations=relative, sizes=relative)


def of_ratio(tasks: Tasks, reference: Tasks) -> Interval:
    """The interval of the ratio of two positive means over the same samples."""
    own_mean, other_mean = (fmean(map(fmean, side)) for side in (tasks, reference))
    pairs = [
        (np.array(task) / own_mean, np.array(other) / other_mean) for task, other in zip(tasks, reference, strict=True)
    ]
    deviations, sizes = [ours - other for ours, other in pairs], [(ours + other) / 2 for ours, other in pairs]
    return _around(own_mean / other_mean, deviations=deviations, sizes=sizes)


def _around(estimate: float, *, deviations: list[np.ndarray], sizes: list[np.ndarray]) -> Interval:
    """The interval around an estimate, by Student's t on its logarithm.

    The arrays are each task's, relative to the estimate.

    A KL's spread grows with its size, so tasks share one relative spread. Two samples a task then tell enough.
    """
    if all(len(deviation) == 1 for deviation in deviations):
        deviations, sizes = [np.concatenate(deviations)], [np.concatenate(sizes)]
    counts, scales = np.array(list(map(len, deviations))), np.array([max(size.mean(), _NEGLIGIBLE) for size in sizes])
    freedom = int((counts - 1).sum())
    relative_variance = (counts * np.array(list(map(np.var, deviations))) / scales**2).sum() / freedom
    variance = relative_variance * (scales**2 / counts).sum() / len(counts) ** 2
    factor = math.exp(min(_quantile(freedom) * math.sqrt(variance), 50))
    return Interval(estimate / factor, estimate * factor)
