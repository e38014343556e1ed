"""What the operations take besides a store and tokens.

Tokens are [batch, heads, tokens, dim], and batch entry i belongs to row i. With `Spans`, the batch has one entry.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .format import PAGE
from .store import UNLIMITED, Store
from .tensors import sent_to


class Span(NamedTuple):
    """One row's part of a batch."""

    row: int
    entry: int  # along the batch axis
    first: int  # along the token axis
    tokens: int


class Spans:
    """A ragged batch: the rows' new tokens lie end to end along the token axis.

    table: int32 [spans, fields of a Span]
    form:  what a prepared call depends on; which rows they are is not part of it
    """

    def __init__(self, rows: Sequence[int], tokens: Sequence[int], device: torch.device) -> None:
        if len(rows) != len(tokens) or len(set(rows)) != len(rows) or not rows or min(rows) < 0 or min(tokens) < 1:
            raise ValueError(f"Spans need distinct rows with at least one token each, not {rows} with {tokens}.")
        self.rows, self.tokens = list(rows), list(tokens)
        firsts = itertools.accumulate(tokens, initial=0)
        self.spans = [Span(row, 0, first, count) for row, first, count in zip(rows, firsts, tokens, strict=False)]
        self.table = sent_to(device, self.spans, torch.int32)
        self.last_row, self.longest, self.total = max(rows), max(tokens), sum(tokens)
        self.form = (len(rows), self.longest, self.total, self.table.device)


def spans_of(spans: Spans | None, rows: int, tokens: int) -> list[Span]:
    return spans.spans if spans else [Span(row, row, 0, tokens) for row in range(rows)]


class Part(NamedTuple):
    """What to decode of a store."""

    side: int
    rows: range
    heads: range
    positions: range


class Attention(NamedTuple):
    """How queries attend. One that may see nothing gives zeros.

    mask:        boolean or additive [batch or 1, query heads or 1, queries or 1, columns]. Column 0 is position
                 `mask_start`, and positions outside the columns are hidden.
    causal:      the queries are those of the row's newest tokens, still in its tail, and see none after their own
    lookback:    only this many of the row's newest tokens are visible
    softcap:     logits become softcap · tanh(logit / softcap) before the mask; 0 for none
    sink_logits: float32 [query heads], each an extra logit that takes weight and has no value
    lengths:     where the host knows them, each span's length, or with no spans the one that all rows have
    """

    scale: float
    mask: Tensor | None = None
    mask_start: int = 0
    causal: bool = False
    lookback: int = UNLIMITED
    softcap: float = 0.0
    sink_logits: Tensor | None = None
    lengths: Sequence[int] = ()


def most_pages(store: Store, attention: Attention, spans: Spans | None) -> int:
    """A bound on each row's pages that seldom changes. A server's page table is as wide as the model's context."""
    if spans is None or not attention.lengths:
        return store.table_width
    return min(store.table_width, 1 << (max(attention.lengths) // PAGE).bit_length())


class Observed(NamedTuple):
    """What an attention call showed of the newest tokens. Packing is more accurate with it.

    query: [batch, query heads, newest tokens, key dim]
    real:  bool [batch or 1, columns], false for padding. Column 0 is position `real_start`.
    after: what was just read from the store. Unless a graph must compute that first, it packs into a copy of the store.
    """

    query: Tensor | None = None
    scale: float = 1.0
    real: Tensor | None = None
    real_start: int = 0
    after: Sequence[Tensor] = ()


RECENT_QUERIES = 2048  # of one call; more would slow a long prefill, and teach nothing
