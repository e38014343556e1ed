"""The cache's options, checked and with each recipe's defaults filled in."""

import numbers
from dataclasses import dataclass

from tq_kernels.format import PAGE

from .checks import require_integer

RECIPES = ("adaptive", "paper", "paper-prod")
MAX_SINKS = 4096


@dataclass(frozen=True)
class Options:
    bits: float
    key_bits: float | None
    value_bits: float | None
    recipe: str
    window: int
    sinks: int
    seed: int

    @classmethod
    def checked(
        cls,
        bits: float = 4.0,
        key_bits: float | None = None,
        value_bits: float | None = None,
        recipe: str = "adaptive",
        window: int | None = None,
        sinks: int | None = None,
        seed: int = 0,
    ) -> "Options":
        if recipe not in RECIPES:
            raise ValueError(f"Unknown recipe {recipe!r}. Use one of {', '.join(map(repr, RECIPES))}.")
        default_window, default_sinks = (64, 4) if recipe == "adaptive" else (0, 0)
        return cls(
            _ceiling("bits", bits),
            None if key_bits is None else _ceiling("key_bits", key_bits),
            None if value_bits is None else _ceiling("value_bits", value_bits),
            recipe,
            default_window if window is None else require_integer("window", window, 0),
            default_sinks if sinks is None else require_integer("sinks", sinks, 0, MAX_SINKS),
            require_integer("seed", seed, 0),
        )

    @property
    def adaptive(self) -> bool:
        return self.recipe == "adaptive"

    def packable(self, length: int) -> int:
        """How many of `length` tokens are due to be packed. Page means need whole pages."""
        due = max(0, length - self.window)
        return due // PAGE * PAGE if self.adaptive else due


def _ceiling(name: str, bits: object) -> float:
    if not isinstance(bits, numbers.Real) or not 2 <= float(bits) <= 8:
        raise ValueError(f"{name} must be a number from 2 to 8, not {bits!r}. To leave a layer exact, use skip_layers.")
    return float(bits)
