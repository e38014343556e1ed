"""The cache's options, checked and with each recipe's defaults filled in."""

import dataclasses
import numbers
from dataclasses import dataclass
from typing import Any

from tq_kernels.format import Codec
from tq_kernels.plan import Plan, plan_of

from ..checks import require_integer
from .adaptive import AdaptiveRecipe
from .paper import PaperProductRecipe, PaperRecipe
from .recipe import Ceilings, Recipe, token_bits

RECIPES = {recipe.name: recipe for recipe in (AdaptiveRecipe(), PaperRecipe(), PaperProductRecipe())}
MAX_SINKS = 4096
MAX_TOKENS = 1 << 28  # positions are 32-bit integers in the kernels

Tier = tuple[Codec, Codec]  # for keys, and for values


@dataclass(frozen=True)
class Allocation:
    """A few tiers, from the fewest bits to the most; and each head's tier."""

    tiers: tuple[Tier, ...]
    heads_by_layer: dict[int, tuple[int, ...]]

    @classmethod
    def of(cls, tiers_by_layer: dict[int, list[Tier]]) -> "Allocation":
        """An allocation from the tier of each head."""
        in_use = dict.fromkeys(tier for head_tiers in tiers_by_layer.values() for tier in head_tiers)
        tiers = tuple(sorted(in_use, key=lambda tier: sum(map(token_bits, tier))))
        return cls(tiers, {layer: tuple(map(tiers.index, head_tiers)) for layer, head_tiers in tiers_by_layer.items()})

    def plan(self, layer: int, heads: int, key_dim: int, value_dim: int) -> Plan:
        head_tiers, (keys, values) = self.heads_by_layer[layer], self.tiers[0]
        if (len(head_tiers), keys.dim, values.dim) != (heads, key_dim, value_dim):
            raise ValueError(
                f"The profile has {len(head_tiers)} KV heads of size {keys.dim} in layer {layer}, but the model "
                f"gave {heads} of size {key_dim}. A profile cannot be used under tensor parallelism, or with another "
                "model."
            )
        strips = [codec for tier in head_tiers for codec in self.tiers[tier]]
        return plan_of(strips, known=[codec for tier in self.tiers for codec in tier], known_tiers=self.tiers)


@dataclass(frozen=True)
class Options:
    ceilings: Ceilings
    recipe: Recipe
    seed: int
    allocation: Allocation | None = None  # a profile's; the heads that it does not cover get the recipe's codecs

    @classmethod
    def checked(
        cls,
        *,
        bits: float = 4.0,
        key_bits: float | None = None,
        value_bits: float | None = None,
        recipe: str | Recipe = "adaptive",
        window: int | None = None,
        sinks: int | None = None,
        seed: int = 0,
    ) -> "Options":
        if not isinstance(recipe, Recipe):
            if not isinstance(recipe, str) or recipe not in RECIPES:
                raise ValueError(f"Unknown recipe {recipe!r}. Use one of {', '.join(map(repr, RECIPES))}.")
            recipe = RECIPES[recipe]
        ceilings = Ceilings(
            bits=_ceiling("bits", bits),
            key_bits=None if key_bits is None else _ceiling("key_bits", key_bits),
            value_bits=None if value_bits is None else _ceiling("value_bits", value_bits),
        )
        if window is not None:  # a longer one packs nothing either
            recipe = dataclasses.replace(recipe, window=min(require_integer("window", window, 0), MAX_TOKENS))
        if sinks is not None:
            recipe = dataclasses.replace(recipe, sinks=require_integer("sinks", sinks, 0, MAX_SINKS))
        return cls(ceilings, recipe, require_integer("seed", seed, 0))

    @property
    def may_widen(self) -> bool:
        """Whether a layer may get extra bits. `key_bits` and the paper's recipes mean exactly what they say."""
        return isinstance(self.recipe, AdaptiveRecipe) and self.ceilings.key_bits is None

    def arguments(self) -> dict[str, Any]:
        """What `checked` makes these options from."""
        recipe = {"recipe": self.recipe.name, "window": self.recipe.window, "sinks": self.recipe.sinks}
        return {**self.ceilings._asdict(), **recipe, "seed": self.seed}

    def plan(self, layer: int, heads: int, key_dim: int, value_dim: int) -> Plan:
        if self.allocation is None or layer not in self.allocation.heads_by_layer:
            return plan_of(self.recipe.codecs(self.ceilings, key_dim, value_dim) * heads)
        return self.allocation.plan(layer, heads, key_dim, value_dim)


def _ceiling(name: str, bits: object) -> float:
    if not isinstance(bits, numbers.Real) or not 2 <= float(bits) <= 8:
        raise ValueError(f"{name} must be a number from 2 to 8, not {bits!r}. To leave a layer exact, use skip_layers.")
    return float(bits)
