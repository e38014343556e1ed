"""Tables of plain text, and their forms for a terminal and for Markdown."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

Table = list[list[str]]  # the first row is the header


def printable(text: str) -> str:
    """One line, with no control characters for a terminal to obey."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def aligned(table: Sequence[Sequence[str]]) -> str:
    cells = [list(map(printable, row)) for row in table]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in cells)


def escaped(text: str) -> str:
    """Markdown that shows as this text: no markup, HTML, formula or automatic link."""
    text = re.sub(r"[\\`*_\[\]|~$#@]|:(?=//)|(?<=www)\.", r"\\\g<0>", printable(text))
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def markdown(table: Table) -> str:
    rows = [list(map(escaped, row)) for row in table]
    return "\n".join(f"| {' | '.join(row)} |" for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]])


@dataclass
class Section:
    title: str
    notes: list[str]
    table: Table
    details: dict[str, Table] = field(default_factory=dict)

    def as_text(self) -> str:
        return "\n".join(["", printable(self.title), aligned(self.table), *map(printable, self.notes)])
