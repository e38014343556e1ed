"""The report: one self-contained HTML page, and the same in Markdown with PNG files beside it."""

import base64
import json
import re
from pathlib import Path

import jinja2

from ..errors import UserError
from ..runs import SETTINGS, Run
from .plots import plots_of
from .sections import section_of
from .table import escaped, markdown


def write_report(folder: Path) -> Path:
    runs = [Run.open(settings.parent) for settings in sorted(folder.rglob(SETTINGS))]
    if not runs:
        raise UserError(f"There is no run under {folder}. Give the --out folder of a task.")
    parts, lines = [], ["# tq-eval report"]
    for run in runs:
        section, place = section_of(run), run.folder.relative_to(folder).as_posix()
        section.title += f": {run.settings['model']}" if "model" in run.settings else ""
        section.title += f" ({place})" if "/" in place else ""
        recorded = (run.settings | run.environment).items()
        section.details["Settings"] = [["Name", "Value"], *([name, json.dumps(value)] for name, value in recorded)]
        images = {}
        for kind, figure in plots_of(run):
            file = folder / re.sub(r"[^\w.-]", "-", f"{run.task if place == '.' else place}-{kind}.png")
            figure.savefig(file)
            images[file.name] = base64.b64encode(file.read_bytes()).decode()
        parts.append((section, images))
        lines += [f"## {escaped(section.title)}", markdown(section.table), " ".join(map(escaped, section.notes))]
        lines += [f"![{escaped(name)}]({name})" for name in images]
        lines += [f"### {title}\n\n{markdown(table)}" for title, table in section.details.items()]
    templates = jinja2.Environment(loader=jinja2.PackageLoader("tq_eval.report", ""), autoescape=True)
    (folder / "report.md").write_text("\n\n".join(lines) + "\n", encoding="utf-8", errors="replace")
    page = folder / "report.html"
    page.write_text(templates.get_template("page.jinja").render(parts=parts), encoding="utf-8", errors="replace")
    return page
