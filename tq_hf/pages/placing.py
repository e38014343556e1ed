"""Carrying out a ledger's decisions in a store. The store that is passed in keeps its own table and counts."""

import torch

from tq_kernels.pool import Pool
from tq_kernels.store import Store
from tq_kernels.tensors import plain_tensors, sent_to

from .ledger import Ledger, columns_of
from .rows import with_own_counts


def reserved(store: Store, ledger: Ledger, positions: range) -> Store:
    """A store in which each row can pack these positions, the last that it has pages for."""
    columns = columns_of(positions)
    if ledger.is_reserved(columns):
        return store
    sources, targets = ledger.reserve(columns)
    with plain_tensors(store.device):
        pool = store.pool if ledger.capacity == len(store.pool.pages) else store.pool.resized(ledger.capacity)
        if sources:
            source_ids, target_ids = (sent_to(store.device, ids, torch.long) for ids in (sources, targets))
            pool.pages[target_ids] = pool.pages[source_ids]
    return following(store, ledger, pool)


def compacted(store: Store, ledger: Ledger) -> Store:
    """The store with a new pool of just the pages that are held."""
    with plain_tensors(store.device):
        pages = store.pool.pages.index_select(0, sent_to(store.device, ledger.compact(), torch.long))
    return following(store, ledger, Pool(store.pool.codebook, pages))


def following(store: Store, ledger: Ledger, pool: Pool | None = None) -> Store:
    with plain_tensors(store.device):
        table = sent_to(store.device, ledger.as_ring(ledger.table.shape[1]), torch.int32)
        rows = with_own_counts(store.rows)._replace(page_table=table)
    return Store(pool or store.pool, rows, store.policy)
