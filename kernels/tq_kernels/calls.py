"""What the operations take besides a store and tokens.

Tokens are [batch, heads, tokens, dim], and batch entry i belongs to row i. With `Spans`, the batch has one entry.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .store import UNLIMITED


class Span(NamedTuple):
    """One row's part of a batch."""

    row: int
    entry: int  # along the batch axis
    first: int  # along the token axis
    tokens: int


class Spans:
    """A ragged batch: the rows' new tokens lie end to end along the token axis.

    table: int32 [spans, fields of a Span]
    """

    def __init__(self, rows: Sequence[int], tokens: Sequence[int], device: torch.device) -> None:
        if len(rows) != len(tokens) or len(set(rows)) != len(rows) or not rows or min(rows) < 0 or min(tokens) < 1:
            raise ValueError(f"Spans need distinct rows with at least one token each, not {rows} with {tokens}.")
        self.rows, self.tokens = list(rows), list(tokens)
        firsts = itertools.accumulate(tokens, initial=0)
        self.spans = [Span(row, 0, first, count) for row, first, count in zip(rows, firsts, tokens, strict=False)]
        self.table = torch.tensor(self.spans, dtype=torch.int32, device=device)
        self.last_row, self.longest, self.total = max(rows), max(tokens), sum(tokens)


def spans_of(spans: Spans | None, rows: int, tokens: int) -> list[Span]:
    return spans.spans if spans else [Span(row, row, 0, tokens) for row in range(rows)]


class Attention(NamedTuple):
    """How queries attend. One that may see nothing gives zeros.

    mask:        boolean or additive [batch or 1, query heads or 1, queries or 1, columns]. Column 0 is position
                 `mask_start`, and positions outside the columns are hidden.
    causal:      the queries are those of the row's newest tokens, still in its tail, and see none after their own
    lookback:    only this many of the row's newest tokens are visible
    softcap:     logits become softcap · tanh(logit / softcap) before the mask; 0 for none
    sink_logits: float32 [query heads], each an extra logit that takes weight and has no value
    """

    scale: float
    mask: Tensor | None = None
    mask_start: int = 0
    causal: bool = False
    lookback: int = UNLIMITED
    softcap: float = 0.0
    sink_logits: Tensor | None = None


class Observed(NamedTuple):
    """What an attention call showed of the newest tokens. Packing is more accurate with it.

    query: [batch, query heads, newest tokens, key dim]
    real:  bool [batch or 1, columns], false for padding. Column 0 is position `real_start`.
    """

    query: Tensor | None = None
    scale: float = 1.0
    real: Tensor | None = None
    real_start: int = 0


RECENT_QUERIES = 2048  # of one call; more would slow a long prefill, and teach nothing
