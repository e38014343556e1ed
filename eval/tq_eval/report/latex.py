"""Tables as LaTeX. They need no package, though T1 fonts show every character better."""

import unicodedata

from .table import Table, printable

_SPELLINGS = {
    **{letter: f"\\{letter}" for letter in "#$%&_{}"},
    **{letter: f"{{{letter}}}" for letter in "[]*"},  # they would be an argument of the line break before them
    **{letter: f"{letter}{{}}" for letter in "-',!?"},  # they would form ligatures
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "`": r"\textasciigrave{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "×": r"$\times$", "−": "$-$"},
}
_LONGEST_UNWRAPPED = 40  # characters of a cell
_PREAMBLE = r"""\documentclass{article}
\usepackage[margin=2cm]{geometry}
\usepackage{graphicx}
\setlength{\parindent}{0pt}
\setlength{\parskip}{1ex}
\begin{document}"""


def escaped(text: str) -> str:
    """A character that pdfLaTeX may not know is shown by its number."""
    return "".join(map(_spelling, printable(text)))


def _spelling(letter: str) -> str:
    is_accented = letter <= "ÿ" and unicodedata.normalize("NFD", letter)[0].isascii()
    return _SPELLINGS.get(letter, letter if is_accented else f"{{[}}U+{ord(letter):04X}{{]}}")


def tabular(table: Table) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    columns = ["p{8cm}" if width > _LONGEST_UNWRAPPED else "r" if place else "l" for place, width in enumerate(widths)]
    header, *rows = (" & ".join(map(escaped, row)) + r" \\" for row in table)
    lines = [rf"\begin{{tabular}}{{{''.join(columns)}}}", r"\hline", header, r"\hline", *rows, r"\hline"]
    return "\n".join([*lines, r"\end{tabular}", ""])


def section(title: str, notes: list[str], *, tables: dict[str, str], figures: list[str]) -> str:
    """A section of the report. `tables` has the files by their titles, of which the first has none."""
    fitted = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}"
    main, *others = (
        (caption and rf"\subsection*{{{escaped(caption)}}}") + rf"{fitted}{{\input{{{file}}}}}"
        for caption, file in tables.items()
    )
    pictures = [rf"\includegraphics[width=\linewidth,height=9cm,keepaspectratio]{{{file}}}" for file in figures]
    return "\n\n".join([rf"\section*{{{escaped(title)}}}", main, escaped(" ".join(notes)), *pictures, *others])


def document(sections: list[str]) -> str:
    return "\n\n".join([_PREAMBLE, *sections, r"\end{document}", ""])
