"""Generated text, for when nothing is to be downloaded: a harbour's log, in which any other fact stands out."""

import itertools
import random
from collections.abc import Iterator

_PEOPLE = ("harbour master", "pilot", "sailmaker", "cook", "clerk", "ferryman", "carpenter", "night watchman", "doctor")
_DEEDS = ("inspected", "repaired", "counted", "painted", "moved", "sold", "weighed", "borrowed", "cleaned", "ordered")
_THINGS = ("the nets", "two barrels", "a rowing boat", "the lanterns", "some timber", "the ropes", "a crate of lemons")
_PLACES = ("on the north pier", "behind the market", "in the boat shed", "near the old crane", "at the customs house")
_TIMES = ("At dawn", "Before noon", "After lunch", "Towards evening", "Late at night", "When the tide turned")
_WEATHER = ("Fog lay over the bay", "The wind came from the west", "It rained for hours", "The sea was calm")


def paragraphs(seed: int = 0) -> Iterator[str]:
    """Paragraphs without end, each of about 90 tokens."""
    choose = random.Random(seed).choice
    for day in itertools.count(1):
        events = (
            f"{choose(_TIMES)} the {choose(_PEOPLE)} {choose(_DEEDS)} {choose(_THINGS)} {choose(_PLACES)}."
            for _ in range(5)
        )
        yield f"Day {day}. {choose(_WEATHER)}. {' '.join(events)}"


def log(count: int, seed: int = 0, fact: str = "", after: int = 0) -> str:
    """`count` paragraphs, with `fact` as one more after the first `after` of them."""
    parts = list(itertools.islice(paragraphs(seed), count))
    return "\n\n".join(filter(None, [*parts[:after], fact, *parts[after:]]))
