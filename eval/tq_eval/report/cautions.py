"""What a reader must know of a table: what was not run, sizes that miss a ratio, and tasks that rank nothing."""

from ..running.methods import FULL
from ..running.models import OPEN_THOUGHT
from ..running.runs import Row, Run
from .scores import Methods, grouped, mean
from .table import Cell, Section

_CLOSE_ENOUGH = 0.9  # of a ratio


def share_run(run: Run, methods: Methods) -> str:
    done, total = len(next(iter(methods.values()), [])), run.expected // len(run.settings["methods"])
    return f"Unfinished: {done:,} of {total:,} samples ({done / max(1, total):.0%}). Rerun the command to go on."


def tasks_that_rank_nothing(methods: Methods, *, name: str = "", wrong_up_to: float = 0.0) -> list[str]:
    """A line for each task on which the full cache itself fails. `name` is for samples that have no task."""
    lines = []
    for task, rows in grouped(methods[FULL], "task").items():
        if failure := _failure(rows, wrong_up_to):
            lines.append(f"Caution: {task or name} may rank nothing, since the full cache's answers are {failure}.")
    return lines


def _failure(rows: list[Row], wrong_up_to: float) -> str | None:
    thinking = sum(row.get("cut_off", True) and OPEN_THOUGHT in row["response"] for row in rows)
    cut_off = sum(row.get("cut_off", False) for row in rows)
    empty = sum(not row["response"].strip() for row in rows)
    if 2 * thinking > len(rows):
        return f"cut off while thinking ({thinking} of {len(rows)}). Pass --thinking, with another --out"
    if 2 * cut_off > len(rows):
        return f"cut off at the limit on tokens ({cut_off} of {len(rows)})"
    if 2 * empty > len(rows):
        return f"empty ({empty} of {len(rows)})"
    return f"all wrong ({len(rows)})" if all(0 <= row["score"] <= wrong_up_to for row in rows) else None


def show_ratio(section: Section, methods: Methods, ratio: float) -> None:
    """The table's bits become those after the prompt, which the ratio limits. Those at the end get a column beside."""
    header, *lines = section.table
    place, misses = header.index("Bits"), []
    header.insert(place + 1, "At the end")
    for line in lines:
        rows = methods.get(line[0])
        line.insert(place + 1, "-" if rows is None else line[place])
        if rows is not None:
            bits, miss = mean(rows, "prompt_bits"), "" if line[0] == FULL else _miss(rows, 16 * ratio)
            line[place] = Cell(f"{bits:.2f}{'*' * bool(miss)}", bits, note=miss)
            misses += [f"{line[0]} is {miss}"] if miss else []
    section.notes.append(f"A ratio of {ratio:g} allows {16 * ratio:.2f} bits once a prompt is read, as under Bits.")
    if misses:
        section.notes.append(f"* Not at the ratio: {'; '.join(misses)}.")


def _miss(rows: list[Row], most_bits: float) -> str:
    if over := sum(row["prompt_bits"] > most_bits + 1e-9 for row in rows):
        return f"above it on {over} of {len(rows)}"
    bits = mean(rows, "prompt_bits")
    return f"{1 - bits / most_bits:.0%} below it" if bits < _CLOSE_ENOUGH * most_bits else ""
