"""The built-in text. Without passages that ask for something far back, the heads that retrieve would look idle."""

import random
from importlib import resources

_NAMES = ("Amara", "Bertil", "Corvin", "Delphine", "Eskil", "Fenna", "Goran", "Halcyon", "Isidor", "Junia", "Kasimir")
_WORDS = ("walnut", "ember", "glacier", "tunic", "parsley", "anvil", "orchid", "pebble", "falcon", "violin", "cobalt")


def _read(name: str) -> str:
    return (resources.files(__package__) / "text" / f"{name}.txt").read_text(encoding="utf-8")


def _with_planted(filler: str, facts: list[str]) -> str:
    """The facts, spread over the filler's first half."""
    lines = filler.split("\n")
    for nth, fact in enumerate(facts):
        lines.insert(nth + 1 + nth * len(filler.split("\n")) // (2 * len(facts)), fact)
    return "\n".join(lines)


def _numbers(filler: str, chance: random.Random) -> str:
    facts = [f"The locker of {name} opens with {chance.randrange(10_000, 100_000)}." for name in _NAMES]
    return f"{_with_planted(filler, facts)}\nThe lockers again:\n" + "\n".join(chance.sample(facts, len(facts)))


def _records(filler: str, chance: random.Random) -> str:
    values = {f"{word}_{chance.choice(_WORDS)}": f"{chance.getrandbits(24):06x}" for word in _WORDS}
    table = "\n".join(f'    "{key}": "{value}",' for key, value in values.items())
    checks = [f'assert COLOURS["{key}"] == "{value}"' for key, value in values.items()]
    return f"COLOURS = {{\n{table}\n}}\n\n{filler}\n" + "\n".join(chance.sample(checks, len(checks)))


def _questions(filler: str, chance: random.Random) -> str:
    boats = {name: " ".join(chance.sample(_WORDS, 2)).title() for name in _NAMES}
    facts = [f"{name} owns a boat called the {boat}." for name, boat in boats.items()]
    answers = [f"Q: What is {name}'s boat called?\nA: The {boat}." for name, boat in boats.items()]
    return f"{_with_planted(filler, facts)}\n" + "\n".join(chance.sample(answers, len(answers)))


def built_in_texts() -> list[str]:
    prose, code, dialogue, chance = _read("prose"), _read("code"), _read("dialogue"), random.Random(0)
    opening = prose.split("\n\n")[1]
    return [
        prose,
        code,
        dialogue,
        _numbers(prose, chance),
        _records(code, chance),
        _questions(dialogue, chance),
        f"{prose}\nThe first paragraph, word for word:\n\n{opening}",
    ]
