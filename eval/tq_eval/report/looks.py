"""How each method is shown. It is the same in every table and plot of a report."""

from collections.abc import Iterable, Mapping
from typing import Any

from matplotlib import colormaps

from ..inputs.errors import UserError
from ..running.methods import Name

_MARKERS = "osD^vP*X<>"
_COLOURS = [*colormaps["tab10"].colors, *colormaps["tab20b"].colors[::2]]  # type: ignore[attr-defined]
_FIRST = ("turboquant", "kivi", "snapkv", "paper", "pyramidkv")  # these keep their colours from report to report


def literal(text: str) -> str:
    """Text as matplotlib must be given it.

    Two dollars would open a formula, and a legend hides a leading underscore.
    """
    return (" " if text.startswith("_") else "") + text.replace("$", r"\$")


class Looks:
    """A family of methods has a colour, and each of its methods a marker."""

    def __init__(self, methods: Iterable[str], labels: Mapping[str, str]) -> None:
        self._families: dict[str, list[str]] = {}
        for method in sorted(set(methods)):
            self._families.setdefault(Name.parse(method).family, []).append(method)
        self._labels = labels
        self._places: dict[str, int] = {}  # among the colours, by family
        for family in self._families:
            head = family.partition(":")[0]
            is_first = head in _FIRST and _FIRST.index(head) not in self._places.values()
            self._places[family] = (
                _FIRST.index(head) if is_first else max([len(_FIRST) - 1, *self._places.values()]) + 1
            )
        known = {*self._families, *(method for members in self._families.values() for method in members)}
        for name in sorted(labels.keys() - known):
            raise UserError(f"--label {name}: the report has only {', '.join(sorted(known))}.")

    def label(self, text: str) -> str:
        """The label of a method. Any other text stays as it is."""
        family = next((family for family, members in self._families.items() if text in members), "")
        if text in self._labels or family not in self._labels:
            return self._labels.get(text, text)
        return f"{self._labels[family]}, {Name.parse(text).argument}".removesuffix(", ")

    def of_method(self, method: str) -> dict[str, Any]:
        """Arguments for a matplotlib line."""
        family = Name.parse(method).family
        place, member = self._places[family], self._families[family].index(method)
        return {
            "color": _COLOURS[place % len(_COLOURS)],
            "marker": _MARKERS[(member + place // len(_COLOURS)) % len(_MARKERS)],
            "label": literal(self.label(method)),
        }
