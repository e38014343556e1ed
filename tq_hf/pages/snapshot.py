"""A packed layer's state, taken out. Copying, moving, pickling, saving and keeping a prefix all go through it."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tq_kernels.format import PAGE
from tq_kernels.pool import Codebook, Pool
from tq_kernels.store import Count, Policy, Rows, Store
from tq_kernels.tensors import plain_tensors, sent_to

from ..host.layers import Page
from .ledger import Ledger, columns_of

_AS_IN_ROWS = ("sink_positions", "order", "stretch", "query_squares", "query_counts", "logit_variance")


class Snapshot(NamedTuple):
    """A packed layer's tokens and basis, with no spare room. It shares no tensor with a layer, and never changes.

    pages:       int16 [pages, words]
    page_table:  int32 [rows, columns], in order from the position `oldest` on
    sinks, tail: [rows, tokens, heads, channels]. Free sink slots are zero, and the tail is in order.
    fitted:      bool [rows]
    fitted_at:   how many tokens the basis may depend on, or None if an older file does not say
    The rest is as in `Rows`.
    """

    codebook: Codebook
    oldest: int
    packed: int
    pages: Tensor
    page_table: np.ndarray
    sinks: Tensor
    tail: Tensor
    fitted: Tensor
    sink_positions: Tensor
    order: Tensor
    stretch: Tensor
    query_squares: Tensor
    query_counts: Tensor
    logit_variance: Tensor
    fitted_at: int | None = None

    @classmethod
    def of(cls, store: Store, ledger: Ledger, *, oldest: int, packed: int, length: int) -> "Snapshot":
        rows, table = store.rows, ledger.pages_in(columns_of(range(oldest, packed)))
        held, renumbered = np.unique(table, return_inverse=True)
        with plain_tensors(store.device):
            return cls(
                codebook=store.pool.codebook,
                oldest=oldest,
                packed=packed,
                pages=store.pool.pages.index_select(0, sent_to(store.device, held, torch.long)),
                page_table=renumbered.reshape(table.shape).astype(np.int32),
                sinks=rows.exact[:, : store.sink_slots].masked_fill((rows.sink_positions < 0)[..., None, None], 0),
                tail=rows.exact.index_select(1, store.tail_slot(torch.arange(packed, length, device=store.device))),
                fitted=store.count(Count.FITTED) != 0,
                **{name: getattr(rows, name).clone() for name in _AS_IN_ROWS},
            )

    @property
    def length(self) -> int:
        return self.packed + self.tail.shape[1]

    @property
    def kind(self) -> str:
        return "packed"

    @property
    def device(self) -> torch.device:
        return self.tail.device

    def split(self, count: int) -> tuple[list[Page], "Snapshot"]:
        """The first so many pages of its one row, and the rest."""
        in_order, table = self.pages, self.page_table[0]
        if not np.array_equal(table, np.arange(len(table))):
            in_order = in_order[table]
        pages = [{"pages": in_order[page : page + 1]} for page in range(count)]
        return pages, self._with_pages(in_order[count:], packed=self.packed - count * PAGE)

    def after(self, pages: list[Page]) -> "Snapshot":
        """The snapshot that `split` made these pages and this rest of."""
        joined = torch.cat([*(page["pages"].to(self.device) for page in pages), self.pages])
        return self._with_pages(joined, packed=self.packed + len(pages) * PAGE)

    def without_tokens(self) -> "Snapshot":
        return self._with_pages(self.pages[:0], packed=0)._replace(tail=self.tail[:, :0])

    def _with_pages(self, pages: Tensor, *, packed: int) -> "Snapshot":
        return self._replace(pages=pages, page_table=np.arange(len(pages), dtype=np.int32)[None], packed=packed)

    def opened(self, codebook: Codebook, policy: Policy, dtype: torch.dtype) -> tuple[Store, Ledger]:
        """A new store with these tokens, on the codebook's device."""
        device, sink_slots = codebook.constants.device, self.sinks.shape[1]
        ledger = Ledger(self.page_table.copy(), len(self.pages), first=self.oldest // PAGE)
        with plain_tensors(device):
            table = sent_to(device, ledger.as_ring(ledger.table.shape[1]), torch.int32)
            tail_slots = max(1, self.tail.shape[1])
            rows = Rows.empty(codebook.plan, table, sink_slots=sink_slots, tail_slots=tail_slots, dtype=dtype)
            store = Store(Pool(codebook, self.pages.to(device, copy=True)), rows, policy)
            rows.exact[:, :sink_slots] = self.sinks
            slots = store.tail_slot(torch.arange(self.packed, self.length, device=device))
            rows.exact.index_copy_(1, slots, self.tail.to(device, dtype))
            for name in _AS_IN_ROWS:
                getattr(rows, name).copy_(getattr(self, name))
            store.count(Count.LENGTH).fill_(self.length)
            store.count(Count.PACKED).fill_(self.packed)
            store.count(Count.SINKS).copy_((self.sink_positions >= 0).sum(1))
            store.count(Count.FITTED).copy_(self.fitted)
        return store, ledger
