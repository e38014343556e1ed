"""The report: one self-contained HTML page, and the same in Markdown and LaTeX with their files beside it."""

import base64
import json
import re
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import jinja2
import matplotlib

from ..inputs.errors import UserError
from ..running.runs import SETTINGS, Run
from . import latex
from .looks import Looks
from .plots import Figure
from .scores import by_method
from .sections import reporter, section_of
from .table import Cell, Section, Table, escaped, markdown, write_csv


class _Part(NamedTuple):
    section: Section
    images: dict[str, str]  # PNG files in base64, by name
    latex: str


def write_report(folder: Path, against: str = "full", labels: Mapping[str, str] = MappingProxyType({})) -> Path:
    runs = [Run.open(settings.parent) for settings in sorted(folder.rglob(SETTINGS))]
    if not runs:
        raise UserError(f"There is no run under {folder}. Give the --out folder of a task.")
    looks = Looks((method for run in runs for method in run.settings["methods"]), labels)
    parts = [_write_part(folder, run, runs, looks, against) for run in runs]
    templates = jinja2.Environment(loader=jinja2.PackageLoader("tq_eval.report", ""), autoescape=True)
    _write(folder / "report.md", "\n\n".join(["# tq-eval report", *map(_as_markdown, parts)]) + "\n")
    _write(folder / "report.tex", latex.document([part.latex for part in parts]))
    _write(folder / "report.html", templates.get_template("page.jinja").render(parts=parts))
    return folder / "report.html"


def _write(path: Path, text: str) -> None:
    path.write_text(text, encoding="utf-8", errors="replace")


def _write_part(folder: Path, run: Run, runs: list[Run], looks: Looks, against: str) -> _Part:
    def labelled(table: Table) -> Table:
        return [list(map(looks.label, row)) for row in table]

    section, place = section_of(run, against), run.folder.relative_to(folder).as_posix()
    section.title += f": {run.settings['model']}" if "model" in run.settings else ""
    section.title += f" ({place})" if "/" in place else ""
    section.table, section.details = (
        labelled(section.table),
        {name: labelled(detail) for name, detail in section.details.items()},
    )
    recorded = (run.settings | run.environment).items()
    section.details["Settings"] = [["Name", "Value"], *([name, json.dumps(value)] for name, value in recorded)]

    stem = _file_name(run.task if place == "." else place)
    write_csv(folder / f"{stem}.csv", section.table)
    write_csv(folder / f"{stem}-samples.csv", _samples(run))
    if section.pairs is not None:
        write_csv(folder / f"{stem}-pairs.csv", labelled(section.pairs))
    table_files = {}
    for title, table in ({"": section.table} | section.details).items():
        table_files[title] = f"{stem}{title and '-'}{_file_name(title.lower())}.tex"
        _write(folder / table_files[title], latex.tabular(table))
    images, figures = {}, _figures(run, runs, looks, stem)
    for name, figure in figures.items():
        figure.savefig(folder / f"{name}.png")
        with matplotlib.rc_context({"pdf.fonttype": 42}):  # many journals refuse the default, Type 3
            figure.savefig(folder / f"{name}.pdf")
        images[f"{name}.png"] = base64.b64encode((folder / f"{name}.png").read_bytes()).decode()
    pdf_files = [f"{name}.pdf" for name in figures]
    return _Part(section, images, latex.section(section.title, section.notes, tables=table_files, figures=pdf_files))


def _file_name(text: str) -> str:
    return re.sub(r"[^\w.-]", "-", text)


def _samples(run: Run) -> Table:
    rows = run.rows()
    columns = list(dict.fromkeys(name for row in rows for name in row if name != "kl_by_token"))
    return [columns, *([_sample_cell(row.get(name)) for name in columns] for row in rows)] if rows else [["method"]]


def _sample_cell(value: Any) -> str:
    if isinstance(value, list | dict):
        parts = value.items() if isinstance(value, dict) else enumerate(value)
        return Cell("", None, **{str(name): part for name, part in parts})
    return "" if value is None else Cell(str(value), int(value) if isinstance(value, bool) else value)


def _figures(run: Run, runs: list[Run], looks: Looks, stem: str) -> dict[str, Figure]:
    methods, alike = by_method(run), [other for other in runs if other.task == run.task]
    with reporter(run) as module:
        figures = {f"{stem}-{kind}": figure for kind, figure in (module.plots(run, methods, looks) if methods else ())}
        if run is alike[-1] and hasattr(module, "plots_across"):
            figures |= {f"{run.task}-{kind}": figure for kind, figure in module.plots_across(alike, looks)}
    return figures


def _as_markdown(part: _Part) -> str:
    section = part.section
    lines = [f"## {escaped(section.title)}", markdown(section.table), " ".join(map(escaped, section.notes))]
    lines += [f"![{escaped(name)}]({name})" for name in part.images]
    return "\n\n".join(lines + [f"### {title}\n\n{markdown(table)}" for title, table in section.details.items()])
