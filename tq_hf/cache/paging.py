"""Carrying out a ledger's decisions in a store. The store that is passed in keeps its own table and counts."""

import numpy as np
import torch

from tq_kernels.format import PAGE, page_count
from tq_kernels.pool import Pool
from tq_kernels.store import Store
from tq_kernels.tensors import plain_tensors, sent_to

from . import editing
from .ledger import Ledger


def _columns(positions: range) -> range:
    return range(positions.start // PAGE, page_count(positions.stop) if positions else 0)


def pages_of(store: Store, positions: range) -> np.ndarray:
    """int32 [rows, pages]: those that hold these packed positions."""
    if not positions or not store.row_count:
        return np.empty((store.row_count, len(_columns(positions))), np.int32)
    return store.rows.page_table.cpu().numpy().take(_columns(positions), axis=1, mode="wrap")


def ledger_of(store: Store, positions: range) -> Ledger:
    return Ledger(pages_of(store, positions), len(store.pool.pages), first=positions.start // PAGE)


def reserved(store: Store, ledger: Ledger, positions: range) -> Store:
    """A store in which each row can pack these positions, the last that it has pages for."""
    columns = _columns(positions)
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
    """With a new pool of just the pages that are held."""
    with plain_tensors(store.device):
        pages = store.pool.pages.index_select(0, sent_to(store.device, ledger.compact(), torch.long))
    return following(store, ledger, Pool(store.pool.codebook, pages))


def following(store: Store, ledger: Ledger, pool: Pool | None = None) -> Store:
    with plain_tensors(store.device):
        table = sent_to(store.device, ledger.as_ring(ledger.table.shape[1]), torch.int32)
        rows = editing.with_own_counts(store.rows)._replace(page_table=table)
    return Store(pool or store.pool, rows, store.policy)
