"""The order of samples, and stopping in time. Whenever a run stops, what it has done is a fair sample of the whole."""

import contextlib
import itertools
import math
import threading
import time
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from typing import Any, TypeVar

from torch.nn.modules.module import register_module_forward_pre_hook

Item = TypeVar("Item")
Other = TypeVar("Other")
Work = Generator[None, None, None]  # it yields after each prompt

_GOLDEN = (math.sqrt(5) - 1) / 2


def evenly(ordered: Sequence[Item], start: float = 0.5) -> list[Item]:
    """The same items, such that any number of the first lie evenly over the given order."""
    left = list(range(len(ordered)))
    places = []
    for step in range(len(ordered)):
        wanted = (start + step * _GOLDEN) % 1 * len(ordered) - 0.5
        places.append(min(left, key=lambda place: abs(place - wanted)))
        left.remove(places[-1])
    return [ordered[place] for place in places]


def in_rounds(groups: Sequence[Sequence[Item]]) -> list[Item]:
    """One of each group in turn. Each is sorted by length, and they start at different lengths."""
    orders = [evenly(group, start=(0.5 + nth * _GOLDEN) % 1) for nth, group in enumerate(groups)]
    return [item for round_ in itertools.zip_longest(*orders) for item in round_ if item is not None]


def across_grid(rows: Sequence[Item], columns: Sequence[Other]) -> list[tuple[Item, Other]]:
    """Each next cell is in a row and a column that have had the fewest."""
    left, cells = list(itertools.product(evenly(rows), evenly(columns))), []
    by_row: Counter[Item] = Counter()
    by_column: Counter[Other] = Counter()
    while left:
        row, column = cell = min(left, key=lambda cell: by_row[cell[0]] + by_column[cell[1]])
        left.remove(cell)
        cells.append(cell)
        by_row[row] += 1
        by_column[column] += 1
    return cells


class _OutOfTime(Exception):
    pass


def deadline_in(hours: float | None) -> float | None:
    return None if hours is None else time.monotonic() + 3600 * hours


def work_through(works: Sequence[Work], deadline: float | None = None) -> None:
    """The works get equal time, until they are done. The deadline drops the prompt that is under way."""
    seconds = dict.fromkeys(works, 0.0)
    with contextlib.ExitStack() as stack, contextlib.suppress(_OutOfTime), _stopping_models_at(deadline):
        for work in works:
            stack.callback(work.close)
        while seconds and (deadline is None or time.monotonic() < deadline):
            work, started = min(seconds, key=seconds.__getitem__), time.monotonic()
            try:
                next(work)
                seconds[work] += time.monotonic() - started
            except StopIteration:
                del seconds[work]


@contextlib.contextmanager
def _stopping_models_at(deadline: float | None) -> Iterator[None]:
    """Make any module's forward raise after the deadline. One prompt can take many minutes on a CPU."""
    if deadline is None:
        yield
        return

    def stop(*arguments: Any) -> None:
        raise _OutOfTime

    hooks = []
    timer = threading.Timer(deadline - time.monotonic(), lambda: hooks.append(register_module_forward_pre_hook(stop)))
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        for hook in hooks:
            hook.remove()
