"""Things that are built on first use and then shared by all threads.

`functools.cache` lets two threads each build one and keeps only the later. Compiled code or a buffer that the earlier
thread is still using would then be freed.
"""

import functools
import os
import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

_Built = TypeVar("_Built")
_lock = threading.RLock()  # one for everything, since a build can start another


def _forget_other_threads() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)


class Once(dict[Hashable, Any]):
    def built(self, key: Hashable, build: Callable[[], _Built]) -> _Built:
        if key not in self:
            with _lock:
                if key not in self:
                    self[key] = build()
        return self[key]


def once(build: Callable[..., _Built]) -> Callable[..., _Built]:
    """Remember the result for each set of positional arguments."""
    results = Once()

    @functools.wraps(build)
    def remembered(*arguments: Hashable) -> _Built:
        return results.built(arguments, lambda: build(*arguments))

    return remembered
