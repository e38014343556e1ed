"""Passages of a user's text, as tokens."""

import random
from typing import Any

from .errors import UserError

_CITIES = ("Lisbon", "Oslo", "Cairo", "Lima", "Hanoi", "Quito", "Perth", "Dakar", "Riga", "Osaka", "Tunis", "Bern")


def spread_over(model: Any, text: str, *, count: int, length: int) -> list[list[int]]:
    tokens, begin = model.encode(text, special=False), model.encode("")[:1]
    if len(tokens) < count * length:
        raise UserError(
            f"The text has {len(tokens):,} tokens, but {count} passages need {count * length:,}. "
            "Use a longer text, or fewer or shorter passages."
        )
    stride = len(tokens) // count
    return [(begin + tokens[nth * stride : (nth + 1) * stride])[:length] for nth in range(count)]


def with_recall(model: Any, filler: list[int], chance: random.Random, *, repeated: int) -> list[int]:
    """Twelve numbers are planted in the first 60% of the passage, and up to so many last tokens repeat them."""
    facts = [f" Parcel for {city} has tracking number {chance.randrange(10**6, 10**7)}." for city in _CITIES]
    passage = list(filler)
    for nth in reversed(range(len(facts))):
        place = (nth + 1) * len(filler) // 25
        passage[place:place] = model.encode(facts[nth], special=False)
    ending = model.encode("\nTo repeat:" + "".join(chance.sample(facts, len(facts))), special=False)[:repeated]
    return passage[: len(filler) - len(ending)] + ending
