"""Who holds each page of a layer's pool. It lives on the host; the kernels read a copy of its table."""

import numpy as np

from tq_kernels.pool import grown_capacity


class Ledger:
    """Rows may hold the same page. One that is about to be written first gets a single holder.

    table:    int32 [rows, columns], the page for each PAGE tokens of each row
    capacity: how many pages the pool has. Those that the table does not name are free.
    """

    def __init__(self, table: np.ndarray, capacity: int) -> None:
        self.table, self.capacity = table, capacity
        self._first_unshared = table.shape[1]  # from this column on, every page is known to have one holder

    def holders(self) -> np.ndarray:
        return np.bincount(self.table.ravel(), minlength=self.capacity)

    def fork(self, chosen: list[int]) -> None:
        """The new rows hold what these held."""
        self.table = self.table[chosen]
        if len(set(chosen)) < len(chosen):
            self._first_unshared = self.table.shape[1]

    def release(self, first_column: int) -> None:
        self.table = self.table[:, :first_column]
        self._first_unshared = min(self._first_unshared, first_column)

    def is_reserved(self, columns: range) -> bool:
        return not columns or (self._first_unshared <= columns.start and columns.stop <= self.table.shape[1])

    def reserve(self, columns: range) -> tuple[list[int], list[int]]:
        """Give each row its own page in the table's last columns. Returns the pages to copy, and where to."""
        rows, width = self.table.shape
        table = np.pad(self.table, ((0, 0), (0, max(0, columns.stop - width))), constant_values=-1)
        pages = table[:, columns.start :].T.ravel()  # column by column
        has_own = np.zeros(len(pages), bool)
        has_own[np.unique(pages, return_index=True)[1]] = True  # a page stays with its first holder
        lacking = np.flatnonzero(~has_own | (pages < 0))

        held = self.holders() > 0
        self.capacity = grown_capacity(self.capacity, int(held.sum()) + len(lacking))
        free = np.flatnonzero(~np.pad(held, (0, self.capacity - len(held))))[: len(lacking)]
        sources, pages[lacking] = pages[lacking], free
        table[:, columns.start :] = pages.reshape(table.shape[1] - columns.start, rows).T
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
