"""Tables of plain text, and their forms for a terminal, Markdown and CSV."""

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

Table = list[list[str]]  # the first row is the header


class Cell(str):
    """A cell's text, with its fields for a CSV file. They get columns of their own, and "" is the column itself."""

    fields: dict[str, float | str]

    def __new__(cls, text: str, value: float | str | None = None, /, **fields: float | str) -> "Cell":
        cell = super().__new__(cls, text)
        cell.fields = fields if value is None else {"": value, **fields}
        return cell


def percent(share: float, digits: int = 0) -> Cell:
    return Cell(f"{share:.{digits}%}", share)


def count_of(count: int, total: int) -> Cell:
    return Cell(f"{count} of {total}", count, of=total)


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


def _inert(cell: str) -> str:
    """A spreadsheet would take such text for a formula."""
    is_number = re.fullmatch(r"[+-]?\d+(\.\d+)?(e[+-]?\d+)?", cell)
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) and not is_number else cell


def _with_fields_apart(table: Table) -> Table:
    columns = []
    for title, *cells in zip(*table, strict=True):
        fields = [getattr(cell, "fields", {} if cell == "-" else {"": cell}) for cell in cells]
        for name in dict.fromkeys(name for of_cell in fields for name in of_cell) or [""]:
            columns.append([f"{title}, {name}" if name else title, *(str(of_cell.get(name, "")) for of_cell in fields)])
    return list(map(list, zip(*columns, strict=True)))


def write_csv(path: Path, table: Table) -> None:
    table = _with_fields_apart(table)
    with path.open("w", newline="", encoding="utf-8-sig", errors="replace") as file:
        csv.writer(file).writerows([_inert(printable(cell)) for cell in row] for row in table)


@dataclass
class Section:
    title: str
    notes: list[str]
    table: Table
    details: dict[str, Table] = field(default_factory=dict)
    pairs: Table | None = None  # for the CSV alone

    def as_text(self) -> str:
        return "\n".join(["", printable(self.title), aligned(self.table), *map(printable, self.notes)])
