"""Who holds each page of a layer's pool. It lives on the host; the kernels read a copy of its table."""

import numpy as np

from tq_kernels.format import PAGE, page_count
from tq_kernels.pool import grown_capacity


def columns_of(positions: range) -> range:
    return range(positions.start // PAGE, page_count(positions.stop) if positions else 0)


class Ledger:
    """Rows may hold the same page. One that is about to be written first gets a single holder.

    table:    int32 [rows, columns], the page for each PAGE tokens of each row
    first:    the number of the table's first column; a sliding layer has released those before it
    capacity: how many pages the pool has. Those that the table does not name are free.
    """

    def __init__(self, table: np.ndarray, capacity: int, first: int = 0) -> None:
        self.table, self.capacity, self.first = table, capacity, first
        self._first_unshared = self.stop  # from this column on, every page is known to have one holder

    @property
    def stop(self) -> int:
        return self.first + self.table.shape[1]

    def holders(self) -> np.ndarray:
        return np.bincount(self.table[self.table >= 0], minlength=self.capacity)

    def pages_in(self, columns: range) -> np.ndarray:
        """Each row's pages in these columns, which wrap around as a fixed ring's do."""
        return self.table.take(np.arange(columns.start, columns.stop) - self.first, axis=1, mode="wrap")

    def as_ring(self, width: int) -> np.ndarray:
        """The table as the kernels read it: column c lies at c % width. Places with no page have -1."""
        ring = np.full((len(self.table), width), -1, np.int32)
        ring[:, np.arange(self.first, self.stop) % max(1, width)] = self.table
        return ring

    def fork(self, chosen: list[int]) -> None:
        """The new rows hold what these held."""
        self.table = self.table[chosen]
        if len(set(chosen)) < len(chosen):
            self._first_unshared = self.stop

    def release_from(self, column: int) -> None:
        self.table = self.table[:, : column - self.first]
        self._first_unshared = min(self._first_unshared, column)

    def release_before(self, column: int) -> None:
        self.table, self.first = self.table[:, column - self.first :], column

    def is_reserved(self, columns: range) -> bool:
        return not columns or (self._first_unshared <= columns.start and columns.stop <= self.stop)

    def reserve(self, columns: range) -> tuple[list[int], list[int]]:
        """Give each row its own page in the table's last columns. Returns the pages to copy, and where to."""
        added = np.full((len(self.table), max(0, columns.stop - self.stop)), -1, np.int32)
        table = np.concatenate([self.table, added], axis=1)
        reserved = table[:, columns.start - self.first :].T  # a view, column by column
        pages = reserved.flatten()
        has_own = np.zeros(len(pages), bool)
        has_own[np.unique(pages, return_index=True)[1]] = True  # a page stays with its first holder
        lacking = np.flatnonzero(~has_own | (pages < 0))

        self.capacity = grown_capacity(self.capacity, int(np.count_nonzero(self.holders())) + len(lacking))
        free = np.flatnonzero(self.holders() == 0)[: len(lacking)]
        sources, pages[lacking] = pages[lacking], free
        reserved[:] = pages.reshape(reserved.shape)
        self.table, self._first_unshared = table, min(self._first_unshared, columns.start)
        return sources[sources >= 0].tolist(), free[sources >= 0].tolist()

    def is_mostly_used(self) -> bool:
        """Beams free up to a page a row at every page, and take them again at the next."""
        free = self.capacity - int(np.count_nonzero(self.holders()))
        return free <= max(len(self.table) - 1, self.capacity // 8)

    def compact(self) -> list[int]:
        """Give up the free pages. Returns the others, in their new order."""
        kept, renumbered = np.unique(self.table, return_inverse=True)
        self.table, self.capacity = renumbered.reshape(self.table.shape).astype(np.int32), len(kept)
        return kept.tolist()
