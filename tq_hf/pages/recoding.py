"""Coding a layer's pages anew, in another basis or at other widths. Their tokens are then rounded twice."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tq_kernels import operations
from tq_kernels.backend import Backend
from tq_kernels.calls import Observed, Part
from tq_kernels.format import KEYS, PAGE, VALUES, page_count
from tq_kernels.pool import Codebook, Pool
from tq_kernels.store import UNLIMITED, Count, Rows, Store

from .judging import energy_about_page_means
from .ledger import Ledger, columns_of

_PAGES_AT_ONCE = 16  # so that no dense layer is made


def history_energy(backend: Backend, store: Store, pages: Sequence[int], *, packed: int) -> Tensor:
    """The energy [rows, heads, channels] of the real tokens in these pages."""
    rows, spans = range(store.row_count), [range(page * PAGE, (page + 1) * PAGE) for page in pages]
    tokens = torch.cat([torch.cat(_decoded(backend, store, rows, span), 3) for span in spans], 2).transpose(1, 2)
    positions = torch.cat([torch.arange(span.start, span.stop, device=store.device) for span in spans])
    # Padding lies before a row's sinks, and a row with a free slot for one has packed nothing after them.
    last_sinks = store.rows.sink_positions[:, -1:] if store.sink_slots else positions.new_full((store.row_count, 1), -1)
    counted = (positions > last_sinks) & (positions < packed) & (store.count(Count.FITTED)[:, None] != 0)
    return energy_about_page_means(tokens, counted)


def _decoded(backend: Backend, store: Store, rows: range, positions: range) -> list[Tensor]:
    return [backend.decode(store, Part(side, rows, range(store.heads), positions)) for side in (KEYS, VALUES)]


def recoded(
    backend: Backend, store: Store, ledger: Ledger, target: Store, *, rows: Sequence[int], held: range
) -> tuple[Pool, Ledger]:
    """These rows' packed positions in the target's codecs and basis. Other rows keep their pages.

    The target differs from the store in nothing else. If its codecs differ, the rows must be all of them.
    """
    columns = columns_of(held)
    table = ledger.pages_in(columns).copy() if columns else np.empty((store.row_count, 0), np.int32)
    others = np.setdiff1d(np.arange(store.row_count), rows)
    kept, renumbered = np.unique(table[others], return_inverse=True)
    table[others] = renumbered.reshape(table[others].shape)
    pool = Pool.empty(target.pool.codebook, len(kept) + len(rows) * len(columns))
    if len(kept):
        pool.pages[: len(kept)] = store.pool.pages[torch.as_tensor(kept, device=store.device).long()]
    if not columns:
        return pool, Ledger(table, capacity=0, first=held.start // PAGE)
    for nth, row in enumerate(rows):
        first = len(kept) + nth * len(columns)
        table[row] = np.arange(first, first + len(columns))
        _code_row(backend, store, _one_row(target, row, pool.codebook, pool.pages[first:][: len(columns)]), row, held)
    return pool, Ledger(table, len(pool.pages), first=held.start // PAGE)


def _one_row(target: Store, row: int, codebook: Codebook, pages: Tensor) -> Store:
    """An empty store over these pages, with that row's basis, which packs every whole page at once."""
    table = torch.arange(len(pages), dtype=torch.int32, device=target.device)[None]
    sizes = {"sink_slots": target.sink_slots, "tail_slots": min(len(pages), _PAGES_AT_ONCE) * PAGE}
    rows = Rows.empty(codebook.plan, table, **sizes, dtype=target.dtype)
    rows.order[0], rows.stretch[0], rows.counts[0, Count.FITTED] = target.rows.order[row], target.rows.stretch[row], 1
    return Store(Pool(codebook, pages), rows, target.policy._replace(window=0, max_length=UNLIMITED, is_ring=0))


def _code_row(backend: Backend, store: Store, scratch: Store, row: int, held: range) -> None:
    """The scratch store's position 0 is the first that is held."""
    sinks = [position for position in store.rows.sink_positions[row].tolist() if position >= 0]
    positions = torch.arange(held.start, page_count(held.stop) * PAGE, device=store.device)
    is_sink = torch.isin(positions, positions.new_tensor(sinks))
    last_sink = max(sinks, default=-1) if len(sinks) == store.sink_slots else held.stop
    real = (is_sink | (positions > last_sink)) & (positions < held.stop)  # so the same tokens become its sinks
    scratch.rows.counts[0, Count.SINKS] = sum(position < held.start for position in sinks)
    for start in range(held.start, held.stop, _PAGES_AT_ONCE * PAGE):
        span = range(start, min(start + _PAGES_AT_ONCE * PAGE, page_count(held.stop) * PAGE))
        keys, values = _decoded(backend, store, range(row, row + 1), span)
        operations.append(backend, scratch, keys, values)
        operations.pack(backend, scratch, Observed(real=real[None]))
