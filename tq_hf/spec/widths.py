"""A layer's widths: more bits if its keys are too large for those asked for, and the split of bits that suits them.

A key's error becomes an error of the logits, in proportion to the sizes of keys and queries. A layer is judged by that
error at 4 bits, and gets the same extra bits whatever `bits` is.
"""

import dataclasses
import functools
import math
import statistics
from typing import NamedTuple

from tq_kernels.format import KEYS, Codec, Scaling
from tq_kernels.plan import Plan

from .adaptive import AdaptiveRecipe
from .options import Options
from .recipe import WIDTHS, Ceilings, Recipe, token_bits
from .tables import curved_segment

_MOST_HARMLESS_ERROR = 0.35  # sound layers stay below 0.3
_WANTED_ERROR = 0.2
_MOST_LATER_ERROR = 0.5  # that a layer bears once it has its widths, since new ones round its pages a second time
MOST_EXTRA_BITS = 12
_MOST_BITS_GIVEN_UP = 0.25  # by each channel of a latent
_MOST_EVEN_SPREAD = 0.65  # of the logarithms of the channels' importances. Above it, the usual split errs less


class Widths(NamedTuple):
    extra_bits: int = 0  # for the keys
    has_even_keys: bool = False  # whether their channels matter more equally than the recipe's prior assumes


def is_even(top_share: float) -> bool:
    """top_share: of the importance, in the top half of the channels. For log-normal ones it is Φ(their spread)."""
    return top_share < statistics.NormalDist().cdf(_MOST_EVEN_SPREAD)


def still_suffices(extra_bits: int, logit_error: float) -> bool:
    return extra_bits >= MOST_EXTRA_BITS or logit_error / 2**extra_bits <= _MOST_LATER_ERROR


def judged_codec(key_dim: int) -> Codec:
    return AdaptiveRecipe().codecs(Ceilings(4.0), key_dim, key_dim)[0] if key_dim >= 16 else _one_width(key_dim, 4)


def extra_bits_for(logit_error: float) -> int:
    """Each bit halves the error."""
    if not logit_error > _MOST_HARMLESS_ERROR:
        return 0
    return math.ceil(min(math.log2(logit_error / _WANTED_ERROR), MOST_EXTRA_BITS))


@functools.cache
def widened_codecs(
    recipe: Recipe, ceilings: Ceilings, *, key_dim: int, value_dim: int, extra_bits: int, is_latent: bool
) -> tuple[Codec, Codec]:
    """Past the widest code, keys get a second one, for what the first has missed.

    is_latent: whether the values are the rotary part of the keys, and so need at least as many more bits
    """
    keys, values = recipe.codecs(ceilings, key_dim, value_dim)
    key_ceiling = token_bits(keys) / key_dim + extra_bits
    # The sharper attention is, the less the values' errors average out.
    value_extra = max(3, extra_bits) if is_latent else 1 if extra_bits < 5 else 2
    value_ceiling = ceilings.value_bits or token_bits(values) / value_dim + value_extra
    keys, values = recipe.codecs(Ceilings(ceilings.bits, key_ceiling, value_ceiling), key_dim, value_dim)
    widest = _one_width(key_dim, max(WIDTHS))
    rest = round(key_ceiling - token_bits(widest) / key_dim)
    if rest < 1:
        return keys, values
    residual = curved_segment(key_dim, min(rest, max(WIDTHS)))._replace(scaling=Scaling.RESIDUAL)
    return dataclasses.replace(widest, segments=(*widest.segments, residual)), values


def with_wider_rotary_channels(options: Options, *, key_dim: int, value_dim: int) -> Options:
    """The options for a latent layer, whose values are the rotary part of every head's keys.

    Those few channels alone tell positions apart, so the latent gives up a little to give them up to two more bits.
    """
    bits, ceilings = options.ceilings.bits, options.ceilings
    if not options.may_widen or ceilings.value_bits is not None:
        return options
    more = min(2.0, 8 - bits, _MOST_BITS_GIVEN_UP * key_dim / value_dim)
    try:
        _, rotary = options.recipe.codecs(Ceilings(bits, bits, bits + more), key_dim, value_dim)
        left = bits - (token_bits(rotary) - bits * value_dim) / key_dim
        options.recipe.codecs(divided := Ceilings(bits, left, bits + more), key_dim, value_dim)
    except ValueError:  # a small latent has nothing to give
        return options
    return dataclasses.replace(options, ceilings=divided)


def key_bits(plan: Plan) -> float:
    return statistics.fmean(token_bits(codec) / codec.dim for codec in plan.head_codecs(KEYS))


def _one_width(dim: int, width: int) -> Codec:
    return Codec((curved_segment(dim, width),), dim, centred=True)
