"""What a recipe decides, and the search for its best codecs under a ceiling."""

import functools
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from tq_kernels.format import KEYS, PAGE, VALUES, Codec
from tq_kernels.store import Policy

FEWEST_CHANNELS = 8
WIDTHS = range(1, 9)


class Ceilings(NamedTuple):
    """Bits a packed value, scales and means included. A side without its own gets `bits`."""

    bits: float
    key_bits: float | None = None
    value_bits: float | None = None


class Candidate(NamedTuple):
    codec: Codec
    error: float  # the lower, the better


def token_bits(codec: Codec) -> float:
    """What one token's keys or values cost in a page."""
    return 16 * codec.used_words / PAGE


@dataclass(frozen=True)
class Recipe(ABC):
    """A way to choose codecs. Its codecs depend on head sizes and ceilings alone."""

    window: int
    sinks: int

    name: ClassVar[str]
    shares_bits: ClassVar[bool]  # whether one side may spend what the other saves
    heeds_queries: ClassVar[bool]

    @property
    @abstractmethod
    def policy(self) -> Policy: ...

    @abstractmethod
    def candidates(self, side: int, dim: int, ceilings: Ceilings) -> list[Candidate]: ...

    def codecs(self, ceilings: Ceilings, key_dim: int, value_dim: int) -> tuple[Codec, Codec]:
        return _best_codecs(self, ceilings, key_dim, value_dim)


def require_packable(dim: int) -> None:
    if dim < FEWEST_CHANNELS or dim % 2:
        raise ValueError(
            f"head_dim={dim} cannot be packed: it must be even and at least {FEWEST_CHANNELS}. "
            "Leave such layers out with skip_layers."
        )


@functools.cache
def _best_codecs(recipe: Recipe, ceilings: Ceilings, key_dim: int, value_dim: int) -> tuple[Codec, Codec]:
    require_packable(key_dim)
    require_packable(value_dim)
    keys, values = recipe.candidates(KEYS, key_dim, ceilings), recipe.candidates(VALUES, value_dim, ceilings)
    if recipe.shares_bits and ceilings.key_bits is None and ceilings.value_bits is None:
        key_codec, value_codec = _best_within("bits", ceilings, [keys, values])
    else:
        (key_codec,) = _best_within("key_bits" if ceilings.key_bits else "bits", ceilings, [keys])
        (value_codec,) = _best_within("value_bits" if ceilings.value_bits else "bits", ceilings, [values])
    return key_codec, value_codec


class _Priced(NamedTuple):
    error: float
    bits: float
    codec: Codec


def _best_within(option: str, ceilings: Ceilings, sides: Sequence[list[Candidate]]) -> list[Codec]:
    """One codec for each side, with the least error of all that the option's ceiling allows on average."""
    ceiling, first = getattr(ceilings, option), sides[0][0].codec
    channels = sum(side[0].codec.dim for side in sides)
    priced = [[_Priced(error, token_bits(codec), codec) for codec, error in side] for side in sides]

    def bits(choice: tuple[_Priced, ...]) -> float:
        return sum(one.bits for one in choice) / channels

    affordable = [choice for choice in itertools.product(*priced) if bits(choice) <= ceiling + 1e-9]
    if not affordable:
        least = math.ceil(1000 * min(map(bits, itertools.product(*priced)))) / 1000
        raise ValueError(
            f"{option}={ceiling:g} is too few for head_dim={first.dim}: one-bit codes with their "
            f"{'scales and means' if first.centred else 'norms'} cost {least:g}. Use that or more."
        )
    best = min(
        affordable,
        key=lambda choice: (sum(one.error for one in choice), bits(choice), [one.codec.segments for one in choice]),
    )
    return [one.codec for one in best]
