"""The benchmark's plot. It is written as SVG, since the benchmark must run where matplotlib is not installed."""

import itertools
from html import escape
from typing import Any

_WIDTH, _LINE, _LEFT, _BAR = 720, 18, 180, 440


def bar_chart(title: str, rows: list[dict[str, Any]]) -> str:
    """A group of bars for each case: the median, with a line over the range."""
    shapes, y = [f'<text x="10" y="22" font-size="15">{escape(title)}: shorter is better</text>'], 30
    for case, group in itertools.groupby(rows, lambda row: row["case"]):
        of_group, y = list(group), y + 3 * _LINE // 2
        shapes.append(f'<text x="10" y="{y}" font-weight="bold">{escape(case)}</text>')
        scale = _BAR / max(row["highest"] for row in of_group)
        for row in of_group:
            y += _LINE
            median, lowest, highest = (scale * row[name] for name in ("median", "lowest", "highest"))
            colour = "#2a78c8" if row["contender"].startswith("ours") else "#a5adb8"
            figure = f"{1e3 * row['median']:.4g} ms" if row["unit"] == "seconds" else f"{row['median'] / 1e6:.4g} MB"
            shapes += [
                f'<text x="{_LEFT - 8}" y="{y}" text-anchor="end">{escape(row["contender"])}</text>',
                f'<rect x="{_LEFT}" y="{y - 11}" width="{median:.1f}" height="13" fill="{colour}"/>',
                f'<path d="M{_LEFT + lowest:.1f} {y - 4.5}H{_LEFT + highest:.1f}" stroke="black"/>',
                f'<text x="{_LEFT + highest + 6:.1f}" y="{y}">{figure}</text>',
            ]
    size = f'width="{_WIDTH}" height="{y + _LINE}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([opening, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])
