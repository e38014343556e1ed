"""Where a row's tokens lie."""

import torch
from torch import Tensor

from ..format import PAGE, page_count
from ..store import Store


def columns_of(store: Store, positions: range) -> Tensor:
    """The columns of the page table that hold these positions."""
    return torch.arange(positions.start // PAGE, page_count(positions.stop), device=store.device) % store.table_width


def read_tail(store: Store, row: int, side: int, positions: range) -> Tensor:
    """Exact tokens [heads, tokens, dim] in the store's dtype."""
    slots = store.tail_slot(torch.arange(positions.start, positions.stop, device=store.device))
    return store.rows.exact[row, :, :, store.channels(side)].index_select(0, slots).transpose(0, 1)
