"""Moving one row's tokens from its tail into pages."""

import torch
from torch import Tensor

from ..calls import RECENT_QUERIES, Observed, Span
from ..format import HIDDEN, KEYS, PAGE, VALUES, Codec, Scaling, page_count
from ..store import Count, Store
from ..tensors import chunks, norms
from .codes import quantize, write_tokens
from .fit import by_token, fit, page_means
from .tail import columns_of, read_tail


def pack_row(store: Store, observed: Observed, span: Span) -> None:
    row, counts = span.row, store.rows.counts[span.row]
    length, packed, sinks, fitted, overflowed, _ = counts.tolist()
    tail, due = range(packed, length), range(packed, store.policy.packable(length))
    if overflowed:
        return
    if not fitted and observed.query is not None:
        _count_queries(store, observed, span, length)
    if not due:
        return
    if not _has_pages(store, row, due):
        counts[Count.OVERFLOWED] = 1
        return

    real = _real(observed, span, tail, store.device)
    new_sinks = real[: len(due)].nonzero()[: store.sink_slots - sinks, 0]
    slots = slice(sinks, sinks + len(new_sinks))
    store.rows.exact[row, slots] = store.rows.exact[row, store.tail_slot(packed + new_sinks)]
    store.rows.sink_positions[row, slots] = packed + new_sinks
    is_sink = torch.zeros_like(real).index_fill(0, new_sinks, True)
    counted = real & ~is_sink
    if not fitted and counted[: len(due)].any():
        fit(store, row, tail, counted)
        counts[Count.FITTED] = 1
    for side in (KEYS, VALUES):
        for positions in chunks(due.start, due.stop, store.heads * store.plan.codec(side).dim, store.device):
            in_tail = slice(positions.start - packed, positions.stop - packed)
            tokens = read_tail(store, row, side, positions).float()
            for codec, heads in store.plan.heads_by_codec(side).items():
                _write(store, row, side, codec, heads, positions, tokens[heads], counted[in_tail], is_sink[in_tail])
    counts[Count.SINKS] = slots.stop
    counts[Count.PACKED] = due.stop


def _page_ids(store: Store, row: int, positions: range) -> Tensor:
    return store.rows.page_table[row, columns_of(store, positions)].long()


def _has_pages(store: Store, row: int, positions: range) -> bool:
    if page_count(positions.stop) > store.table_width + (positions.start // PAGE if store.policy.is_ring else 0):
        return False
    ids = _page_ids(store, row, positions)
    return bool(((ids >= 0) & (ids < len(store.pool.pages))).all())


def _real(observed: Observed, span: Span, positions: range, device: torch.device) -> Tensor:
    if observed.real is None:
        return torch.ones(len(positions), dtype=torch.bool, device=device)
    flags = observed.real[span.entry]
    columns = torch.arange(positions.start, positions.stop, device=device) - observed.real_start
    return (columns >= 0) & (columns < len(flags)) & flags[columns.clamp(0, len(flags) - 1)]


def _count_queries(store: Store, observed: Observed, span: Span, length: int) -> None:
    assert observed.query is not None
    tokens = min(span.tokens, RECENT_QUERIES, length)
    queries = observed.query[span.entry].narrow(1, span.first + span.tokens - tokens, tokens)
    squares = queries.float().square().unflatten(0, (store.heads, -1)).mean(1)
    real = _real(observed, span, range(length - tokens, length), store.device)
    store.rows.query_squares[span.row] += torch.where(real[:, None], squares, 0).sum(1) * observed.scale**2
    store.rows.query_counts[span.row] += real.sum()


def _write(
    store: Store,
    row: int,
    side: int,
    codec: Codec,
    heads: list[int],
    positions: range,
    tokens: Tensor,
    counted: Tensor,
    is_sink: Tensor,
) -> None:
    """Code float32 tokens [heads, tokens, dim] of heads that share a codec."""
    numbers, ids, slot = [2 * head + side for head in heads], _page_ids(store, row, positions), positions.start % PAGE
    strips, tables = store.pool.gather(numbers, ids), store.pool.codebook.tables(codec)
    if codec.centred:
        means = page_means(tokens, counted, positions.start, [codec] * len(heads)).bfloat16().nan_to_num(0.0, 0.0, 0.0)
        opened = 1 if slot else 0  # after a crop, the first page's older tokens depend on its mean
        strips.mean[:, opened:] = means[:, opened:]
        tokens = tokens - by_token(strips.mean, positions)
    order = store.rows.order[row, heads, None, store.channels(side)].long()
    stretch = store.rows.stretch[row, heads, None, store.channels(side)]
    uncoded = tokens.masked_fill(is_sink[:, None], 0.0).take_along_dim(order, 2) / stretch
    for index, segment in enumerate(codec.segments):
        rotation = tables.rotation.narrow(0, codec.first_coord(index), segment.channels)
        codes, scales = quantize(uncoded @ rotation.T, segment, tables.levels[index], slot)
        if segment.scaling is Scaling.RESIDUAL:
            scales = norms(uncoded)
        elif codec.segments[-1].scaling is Scaling.RESIDUAL:
            uncoded = uncoded - (tables.levels[index][codes] * scales.bfloat16().unsqueeze(2)) @ rotation
        if side == KEYS and index == 0:
            scales = scales.masked_fill(is_sink, HIDDEN)
        write_tokens(strips, codec, index, slot, codes, scales)
    store.pool.scatter(numbers, ids, strips)
