"""Attention over a few decoded pages at a time. Its memory does not depend on the length of the history."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..backend import Backend
from ..calls import Attention, Span, Spans, spans_of
from ..format import KEYS, VALUES
from ..reading import RowReader, chunks, read_tail
from ..store import Count, Store
from ..tensors import largest_finite, plain_tensors

_LOWEST = -1e30  # a running maximum that is still finite when every score so far is -inf


def attend_in_chunks(
    backend: Backend, store: Store, query: Tensor, attention: Attention, spans: Spans | None
) -> Tensor:
    limit, counts = largest_finite(query.dtype), store.rows.counts.tolist()
    with plain_tensors(store.device):
        output = query.new_empty((*query.shape[:3], store.value_dim))
        for span in spans_of(spans, store.row_count, query.shape[2]):
            own, target = (tensor[span.entry].narrow(1, span.first, span.tokens) for tensor in (query, output))
            if counts[span.row][Count.OVERFLOWED]:
                target.fill_(torch.nan)
                continue
            length, packed = counts[span.row][Count.LENGTH], counts[span.row][Count.PACKED]
            softmax = _Softmax(own, store, attention, span, length)
            for positions, keys, values in _history(backend, store, span.row, _visible(attention, length), packed):
                softmax.add(positions, keys, values)
            target.copy_(softmax.result().clamp_(-limit, limit))
    return output


def _visible(attention: Attention, length: int) -> range:
    start = max(0, length - attention.lookback)
    if attention.mask is None:
        return range(start, length)
    return range(max(start, attention.mask_start), min(length, attention.mask_start + attention.mask.shape[3]))


def _history(
    backend: Backend, store: Store, row: int, visible: range, packed: int
) -> Iterator[tuple[range, Tensor, Tensor]]:
    """Positions, with their float32 keys and values [heads, tokens, dim]."""
    size = store.heads * max(store.key_dim, store.value_dim)
    keys, values = RowReader(backend, store, row, KEYS), RowReader(backend, store, row, VALUES)
    for positions in chunks(visible.start, min(packed, visible.stop), size, store.device):
        yield positions, keys.packed(positions), values.packed(positions)
    for positions in chunks(max(packed, visible.start), visible.stop, size, store.device):
        yield (
            positions,
            read_tail(store, row, KEYS, positions).float(),
            read_tail(store, row, VALUES, positions).float(),
        )


class _Softmax:
    """The running softmax of one row's queries [query heads, queries, dim]. Sums are relative to e^peak."""

    def __init__(self, query: Tensor, store: Store, attention: Attention, span: Span, length: int) -> None:
        self.attention, self.span, self.length = attention, span, length
        self.query = (query.float() * attention.scale).unflatten(0, (store.heads, -1))  # heads, group, queries, dim
        self.peak = self.query.new_full((*self.query.shape[:3], 1), _LOWEST)
        self.total = torch.zeros_like(self.peak)
        self.sums = self.query.new_zeros((*self.query.shape[:3], store.value_dim))
        if attention.sink_logits is not None:
            logits = attention.sink_logits.view(store.heads, -1, 1, 1)
            self.peak.clamp_min_(logits)
            self.total += (logits - self.peak).exp()

    def add(self, positions: range, keys: Tensor, values: Tensor) -> None:
        heads, group, count, _ = self.query.shape
        most_scores = 1 << (25 if keys.is_cuda else 20)
        step = max(1, most_scores // (heads * group * len(positions)))
        for first in range(0, count, step):
            queries = slice(first, min(count, first + step))
            scores = (self.query[:, :, queries].flatten(1, 2) @ keys.mT).unflatten(1, (group, -1))
            self._restrict(scores, queries, positions)
            peak = torch.maximum(self.peak[:, :, queries], scores.amax(3, keepdim=True))
            weights, decay = scores.sub_(peak).exp_(), (self.peak[:, :, queries] - peak).exp_()
            self.peak[:, :, queries] = peak
            self.total[:, :, queries].mul_(decay).add_(weights.sum(3, keepdim=True))
            self.sums[:, :, queries].mul_(decay).add_((weights.flatten(1, 2) @ values).unflatten(1, (group, -1)))

    def _restrict(self, scores: Tensor, queries: slice, positions: range) -> None:
        attention, device = self.attention, scores.device
        if attention.softcap:
            scores.div_(attention.softcap).tanh_().mul_(attention.softcap)
        if attention.mask is not None:
            mask = attention.mask[self.span.entry, :, queries]
            mask = mask.narrow(2, positions.start - attention.mask_start, len(positions)).unflatten(0, scores.shape[:2])
            if mask.dtype == torch.bool:
                scores.masked_fill_(~mask, -torch.inf)
            else:
                scores += mask
        if attention.causal:
            own = torch.arange(queries.start, queries.stop, device=device) + self.length - self.span.tokens
            later = torch.arange(positions.start, positions.stop, device=device) > own[:, None]
            scores.masked_fill_(later, -torch.inf)

    def result(self) -> Tensor:
        return (self.sums / torch.where(self.total == 0, 1.0, self.total)).flatten(0, 1)
