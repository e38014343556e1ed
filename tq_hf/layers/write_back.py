"""Noticing writes into a layer's decoded `keys` or `values`, as tree decoding makes them."""

import weakref
from collections.abc import Callable

from torch import Tensor

from tq_kernels.torch_private import write_count


class Loan:
    """Calls `write_back` with a lent tensor's contents once they have changed: when asked, or when it is dropped."""

    def __init__(self, tokens: Tensor, write_back: Callable[[Tensor], None]) -> None:
        alias, seen = tokens.detach(), write_count(tokens)  # the two share their storage and their count of writes

        def collect() -> None:
            nonlocal seen
            if write_count(alias) != seen:
                seen = write_count(alias)
                write_back(alias)

        # Only the finalizer holds the alias, so the memory goes when the borrower lets go.
        self._finalizer = weakref.finalize(tokens, collect)
        self._finalizer.atexit = False

    @property
    def is_open(self) -> bool:
        return self._finalizer.alive

    def collect(self) -> None:
        if (pending := self._finalizer.peek()) is not None:
            _, collect, _, _ = pending
            collect()

    def close(self) -> None:
        self._finalizer.detach()
