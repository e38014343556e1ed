"""Which segments each recipe uses. A plan depends on head sizes and options alone, so no row can affect another."""

import functools
import itertools
from statistics import NormalDist, fmean

from tq_kernels.format import PAGE, Fit, Segment

from .codebooks import CURVES, curved_segment
from .options import Options

Segments = tuple[Segment, ...]

_SCALE_BITS = 16
_FEWEST_CHANNELS = 8
_WIDTHS = range(1, 9)

# The adaptive recipe's prior: channel importances are log-normal with one of these deviations, and a relative error
# costs four times as much (one bit) in keys as in values. The lower deviation guards models whose channels are alike.
_KEY_SPREADS, _VALUE_SPREADS = (0.6, 1.2), (0.25,)
_KEY_WEIGHT = 4.0


def token_bits(segments: Segments, dim: int, centred: bool) -> float:
    """What one token's keys or values cost in a page."""
    means = 16 * dim / PAGE if centred else 0
    return sum(segment.channels * segment.width + _SCALE_BITS for segment in segments) + means


@functools.cache
def plan(options: Options, key_dim: int, value_dim: int) -> tuple[Segments, Segments]:
    for dim in (key_dim, value_dim):
        if dim < _FEWEST_CHANNELS or dim % 2:
            raise ValueError(
                f"head_dim={dim} cannot be packed: it must be even and at least {_FEWEST_CHANNELS}. "
                "Leave such layers out with skip_layers."
            )
    if options.adaptive:
        keys = _adaptive_choices(key_dim, _KEY_SPREADS, _KEY_WEIGHT)
        values = _adaptive_choices(value_dim, _VALUE_SPREADS, 1.0)
    else:
        keys, values = _paper_choices(key_dim, options.recipe == "paper-prod"), _paper_choices(value_dim, False)

    def best(name: str, bits: float, *sides: tuple[dict[Segments, float], int]) -> tuple[Segments, ...]:
        dims = [dim for _, dim in sides]
        priced = [
            [(error, token_bits(one, dim, options.adaptive), one) for one, error in choices.items()]
            for choices, dim in sides
        ]
        totals = [
            (sum(errors), sum(costs) / sum(dims), chosen)
            for errors, costs, chosen in (zip(*together, strict=True) for together in itertools.product(*priced))
        ]
        affordable = [total for total in totals if total[1] <= bits + 1e-9]
        if not affordable:
            least = -(-min(cost for _, cost, _ in totals) // 0.001) / 1000
            raise ValueError(
                f"{name}={bits:g} is too few for head_dim={dims[0]}: one-bit codes with their "
                f"{'scales and means' if options.adaptive else 'norms'} cost {least:g}. Use that or more."
            )
        return min(affordable)[2]

    if options.adaptive and options.key_bits is None and options.value_bits is None:
        key_segments, value_segments = best("bits", options.bits, (keys, key_dim), (values, value_dim))
        return key_segments, value_segments
    key_ceiling = ("key_bits", options.key_bits) if options.key_bits else ("bits", options.bits)
    value_ceiling = ("value_bits", options.value_bits) if options.value_bits else ("bits", options.bits)
    return best(*key_ceiling, (keys, key_dim))[0], best(*value_ceiling, (values, value_dim))[0]


def _adaptive_choices(dim: int, spreads: tuple[float, ...], weight: float) -> dict[Segments, float]:
    """One or two segments, with the error the prior expects of each choice.

    After stretching, a segment's error is its width's distortion times (the sum of its importances)² / channels.
    """
    normal = NormalDist()
    segment = functools.cache(curved_segment)
    choices: dict[Segments, float] = {(segment(dim, width),): CURVES[width].distortion for width in _WIDTHS}
    step = max(_FEWEST_CHANNELS, 1 << (dim // 4).bit_length() - 1)
    for upper in range(step, dim - _FEWEST_CHANNELS + 1, step):
        shares = [normal.cdf(spread + normal.inv_cdf(upper / dim)) for spread in spreads]
        upper_cost = fmean(share**2 for share in shares) * dim / upper
        lower_cost = fmean((1 - share) ** 2 for share in shares) * dim / (dim - upper)
        for low, high in itertools.combinations(_WIDTHS, 2):
            error = CURVES[high].distortion * upper_cost + CURVES[low].distortion * lower_cost
            choices[segment(upper, high), segment(dim - upper, low)] = error
    return {segments: error * weight for segments, error in choices.items()}


def _paper_choices(dim: int, product: bool) -> dict[Segments, float]:
    """b bits a channel and one more for the outliers. The more code bits, the better the choice."""
    choices: dict[Segments, float] = {}
    for bits, outliers in itertools.product(_WIDTHS, range(0, dim - _FEWEST_CHANNELS + 1, _FEWEST_CHANNELS)):
        if bits < 8 or not outliers:
            runs = ((outliers, bits + 1 - product), (dim - outliers, bits - product))
            segments = tuple(Segment(channels, width) for channels, width in runs if channels and width)
            choices[segments + (Segment(dim, 1, Fit.RESIDUAL),) * product] = -(bits * dim + outliers)
    return choices
