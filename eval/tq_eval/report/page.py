"""The report: one self-contained HTML page, and the same in Markdown with PNG and CSV files beside it."""

import base64
import json
import re
from pathlib import Path

import jinja2

from ..inputs.errors import UserError
from ..running.runs import SETTINGS, Run
from .scores import by_method
from .sections import reporter, section_of
from .table import escaped, markdown, write_csv


def write_report(folder: Path, against: str = "full") -> Path:
    runs = [Run.open(settings.parent) for settings in sorted(folder.rglob(SETTINGS))]
    if not runs:
        raise UserError(f"There is no run under {folder}. Give the --out folder of a task.")
    parts, lines = [], ["# tq-eval report"]
    for run in runs:
        section, place = section_of(run, against), run.folder.relative_to(folder).as_posix()
        section.title += f": {run.settings['model']}" if "model" in run.settings else ""
        section.title += f" ({place})" if "/" in place else ""
        recorded = (run.settings | run.environment).items()
        section.details["Settings"] = [["Name", "Value"], *([name, json.dumps(value)] for name, value in recorded)]
        stem, images, methods = re.sub(r"[^\w.-]", "-", run.task if place == "." else place), {}, by_method(run)
        write_csv(folder / f"{stem}.csv", section.table)
        columns = list(dict.fromkeys(name for row in run.rows() for name in row if name != "kl_by_token"))
        samples = [[str(row.get(name, "")) for name in columns] for row in run.rows()]
        write_csv(folder / f"{stem}-samples.csv", [columns, *samples])
        with reporter(run) as module:
            figures = {f"{stem}-{kind}": figure for kind, figure in (module.plots(run, methods) if methods else ())}
            alike = [own for own in runs if own.task == run.task]
            if run is alike[-1] and hasattr(module, "plots_across"):
                figures |= {f"{run.task}-{kind}": figure for kind, figure in module.plots_across(alike)}
        for name, figure in figures.items():
            file = folder / f"{name}.png"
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
