"""Counting the calls that would make the host wait, were the tensors on a GPU."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

from torch import Tensor

_READS = ("item", "tolist", "nonzero", "cpu", "__bool__", "__int__", "__float__", "__index__")


@contextmanager
def counting_waits() -> Iterator[Counter[str]]:
    """By method: reading a tensor on the host, and indexing one by a list, which is first copied to the device."""
    waits: Counter[str] = Counter()

    def counted(name: str) -> Callable[..., Any]:
        method = getattr(Tensor, name)

        def run(tensor: Tensor, *arguments: Any, **options: Any) -> Any:
            index = arguments[0] if arguments else None
            if name in _READS or list in map(type, index if isinstance(index, tuple) else [index]):
                waits[name] += 1
            return method(tensor, *arguments, **options)

        return run

    with ExitStack() as patches:
        for name in (*_READS, "__getitem__", "__setitem__"):
            patches.enter_context(mock.patch.object(Tensor, name, counted(name)))
        yield waits
