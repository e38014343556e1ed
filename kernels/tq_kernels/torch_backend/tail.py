"""Reading one row's exact tokens."""

import torch
from torch import Tensor

from ..store import Store


def read_tail(store: Store, row: int, side: int, positions: range) -> Tensor:
    """[heads, tokens, dim] in the store's dtype."""
    slots = store.tail_slot(torch.arange(positions.start, positions.stop, device=store.device))
    return store.rows.exact[row, :, :, store.channels(side)].index_select(0, slots).transpose(0, 1)
