"""Making, resizing and cropping the stores of a cache, whose rows all have the same length."""

from typing import Any

import torch
from torch import Tensor

from tq_kernels.format import PAGE, ZERO_BYTE
from tq_kernels.pool import Codebook, Pool
from tq_kernels.store import Count, Policy, Rows, Store
from tq_kernels.tensors import plain_tensors


def empty_store(codebook: Codebook, policy: Policy, *, rows: int, sink_slots: int, dtype: torch.dtype) -> Store:
    """A store with no pages, and one tail slot."""
    device = codebook.constants.device
    with plain_tensors(device):
        table = torch.empty((rows, 0), dtype=torch.int32, device=device)
        state = Rows.empty(codebook.plan, table, sink_slots=sink_slots, tail_slots=1, dtype=dtype)
        return Store(Pool.empty(codebook), state, policy)


def _exact_with_tail(store: Store, tail_slots: int, rows: slice = slice(None)) -> Tensor:
    """A copy of these rows' exact tokens with this many tail slots, which must be enough for the tokens in them."""
    exact, packed = store.rows.exact[rows], store.count(Count.PACKED)[rows, None]
    slots = torch.arange(store.sink_slots + tail_slots, device=store.device)
    positions = packed + (slots - store.sink_slots - packed) % tail_slots
    sources = torch.where(slots < store.sink_slots, slots, store.tail_slot(positions))
    sources += torch.arange(len(exact), device=store.device)[:, None] * exact.shape[1]
    return exact.flatten(0, 1).index_select(0, sources.flatten()).unflatten(0, sources.shape)


def borrow_tail(store: Store, tokens: int, rows: slice = slice(None)) -> Store:
    """The same store with room for a long step, in all rows or in one. `return_tail` ends the loan."""
    with plain_tensors(store.device):
        exact = _exact_with_tail(store, store.tail_slots + tokens, rows).expand(store.row_count, -1, -1, -1)
    if torch.compiler.is_compiling():
        exact = exact.clone()  # Inductor fails on an operator that writes into a view of symbolic size
    return Store(store.pool, store.rows._replace(exact=exact), store.policy)


def return_tail(store: Store, longer: Store, rows: slice = slice(None)) -> None:
    """End the loan of a longer tail, once the long step has been packed."""
    with plain_tensors(store.device):
        store.rows.exact[rows] = _exact_with_tail(longer, store.tail_slots, rows)


def with_own_counts(rows: Rows) -> Rows:
    return rows._replace(counts=rows.counts.clone(), sink_positions=rows.sink_positions.clone())


def with_own_pages(store: Store) -> Store:
    """A copy of the store that keeps its packed tokens, whatever is packed into the original."""
    with plain_tensors(store.device):
        return Store(Pool(store.pool.codebook, store.pool.pages.clone()), with_own_counts(store.rows), store.policy)


def with_tail(store: Store, tail_slots: int, tail: range) -> Store:
    """A store with a copy of the sinks and of these positions of the tail.

    Tokens added to it leave the old one's as they were, though the two share their pages.
    """
    rows, sinks = store.rows, store.sink_slots
    with plain_tensors(store.device):
        exact = rows.exact.new_zeros((store.row_count, sinks + tail_slots, *rows.exact.shape[2:]))
        exact[:, :sinks] = rows.exact[:, :sinks]
        position = tail.start
        while position < tail.stop:  # up to where either ring wraps around
            source, target = position % store.tail_slots, position % tail_slots
            count = min(tail.stop - position, store.tail_slots - source, tail_slots - target)
            exact.narrow(1, sinks + target, count).copy_(rows.exact.narrow(1, sinks + source, count))
            position += count
        rows = with_own_counts(rows)._replace(exact=exact)
    return Store(store.pool, rows, store.policy)


def with_rows(store: Store, chosen: Tensor) -> Store:
    """A store with a copy of the chosen rows, which may repeat, and the same pool."""
    with plain_tensors(store.device):
        return Store(store.pool, Rows(*(tensor.index_select(0, chosen) for tensor in store.rows)), store.policy)


def overwrite_rows(target: Store, source: Store) -> None:
    with plain_tensors(target.device):
        for tensor, other in zip(target.rows, source.rows, strict=True):
            tensor.copy_(other)


def small_state(rows: Rows) -> dict[str, Tensor]:
    """What a row has besides its exact tokens and its pages."""
    return {name: tensor for name, tensor in rows._asdict().items() if name not in ("exact", "page_table")}


def clear_rows(store: Store, rows: slice = slice(None)) -> None:
    """Empty these rows, in place."""
    with plain_tensors(store.device):
        table = store.rows.page_table[:1]
        fresh = Rows.empty(store.plan, table, sink_slots=store.sink_slots, tail_slots=0, dtype=store.dtype)
        for name, tensor in small_state(fresh).items():
            getattr(store.rows, name)[rows] = tensor


def forget_queries(store: Store) -> None:
    with plain_tensors(store.device):
        store.rows.query_squares.zero_()
        store.rows.query_counts.zero_()


def crop_rows(store: Store, *, packed: int, kept: int) -> None:
    """Keep the first `kept` tokens, in place."""
    rows = store.rows
    with plain_tensors(store.device):
        store.count(Count.LENGTH).fill_(kept)
        if kept >= packed:
            return
        store.count(Count.PACKED).fill_(kept)
        rows.sink_positions.masked_fill_(rows.sink_positions >= kept, -1)
        store.count(Count.SINKS).copy_((rows.sink_positions >= 0).sum(1))
        # A row with a free sink slot has only padding left in its pages, so it can be fitted afresh.
        store.count(Count.FITTED).mul_(store.count(Count.SINKS) == store.sink_slots)
        if kept % PAGE:  # a dropped NaN must not linger
            pages = rows.page_table[:, kept // PAGE % store.table_width].long()
            for strip in range(len(store.plan.strips)):
                scales = store.pool.strip(strip).scales
                scales[pages, :, kept % PAGE :] = 0 if scales.is_floating_point() else ZERO_BYTE


def chosen_rows(indices: Any, row_count: int) -> list[int]:
    """Row numbers from anything that can index a tensor's first axis."""
    return (
        torch.arange(row_count, device="cpu")[indices.cpu() if isinstance(indices, Tensor) else indices]
        .reshape(-1)
        .tolist()
    )
