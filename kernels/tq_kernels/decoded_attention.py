"""Attention that decodes a few KV heads at a time and gives them to SDPA.

It serves long turns, and every token on a device with no fused kernel. Heads need no merging, and nothing here waits
for the device.
"""

import itertools

import torch
from torch import Tensor

from .backend import Backend
from .calls import Attention, Part, Spans
from .format import KEYS, VALUES, divide_up
from .sdpa import grouped_sdpa, newest_causal, takes_flash
from .store import Count, Store
from .tensors import plain_tensors

_FEWEST_QUERIES = 64  # in one call of SDPA, which is slow with fewer


def attend_decoded(backend: Backend, store: Store, query: Tensor, attention: Attention, spans: Spans | None) -> Tensor:
    with plain_tensors(store.device):
        output = query.new_empty((*query.shape[:3], store.value_dim))
        if spans is None:
            length = attention.lengths[0] if attention.lengths else None
            _attend_rows(backend, store, query, _Sight(store, range(store.row_count), attention, length), output)
            return output
        for span, length in itertools.zip_longest(spans.spans, attention.lengths):
            own_query, own_output = (tensor.narrow(2, span.first, span.tokens) for tensor in (query, output))
            sight = _Sight(store, range(span.row, span.row + 1), attention, length)
            _attend_rows(backend, store, own_query, sight, own_output)
        return output


class _Sight:
    """What the queries of some rows may see. The rows have one length if the host knows it, and else each its own."""

    def __init__(self, store: Store, rows: range, attention: Attention, length: int | None) -> None:
        self.rows, self.attention, self.length = rows, attention, length
        self.counts = store.rows.counts[rows.start : rows.stop, :, None, None, None]
        if length is None:
            start, stop = 0, min(store.policy.max_length, store.most_packed + store.tail_slots)
        else:
            start, stop = max(0, length - attention.lookback), length
        if attention.mask is not None:
            start, stop = max(start, attention.mask_start), min(stop, attention.mask_start + attention.mask.shape[3])
        self.positions = range(start, stop)

    def is_only_causal(self, query: Tensor) -> bool:
        """Whether each of several queries sees every position up to its own."""
        is_causal = self.attention.causal and self.attention.mask is None
        return is_causal and self.length is not None and 1 < query.shape[2] <= len(self.positions)

    def mask(self, query: Tensor, query_heads: slice, queries: slice) -> Tensor | None:
        """The mask for these of the query's heads and tokens. An axis along which it does not vary has size one."""
        mask, allowed = self._given_mask(query, query_heads, queries), self._allowed(query, queries)
        if mask is None or allowed is None:
            return allowed if mask is None else mask
        return mask & allowed if mask.dtype == torch.bool else torch.where(allowed, mask, -torch.inf)

    def _given_mask(self, query: Tensor, query_heads: slice, queries: slice) -> Tensor | None:
        if self.attention.mask is None:
            return None
        mask = self.attention.mask[:, query_heads, queries]
        mask = mask[tuple(slice(None) if stride else slice(1) for stride in mask.stride()[:3])]
        mask = mask.narrow(3, self.positions.start - self.attention.mask_start, len(self.positions))
        # On a GPU, SDPA needs an additive mask to start at an aligned address.
        return mask if mask.dtype == torch.bool else mask.to(query.dtype, copy=not mask.is_cpu)

    def _allowed(self, query: Tensor, queries: slice) -> Tensor | None:
        tokens, device = query.shape[2], query.device
        is_causal = self.attention.causal and tokens > 1
        if self.length is not None and not is_causal:
            return None
        length = self.counts[:, Count.LENGTH] if self.length is None else self.length
        positions = torch.arange(self.positions.start, self.positions.stop, device=device).view(1, 1, 1, -1)
        later_queries = torch.arange(tokens - 1, -1, -1, device=device)[queries, None] if is_causal else 0
        allowed = positions < length - later_queries
        return allowed if self.length is not None else allowed & (positions >= length - self.attention.lookback)


def _attend_rows(backend: Backend, store: Store, query: Tensor, sight: _Sight, output: Tensor) -> None:
    group = query.shape[1] // store.heads
    head_step = _heads_at_once(store, group)
    for first_head in range(0, store.heads, head_step):
        heads = range(first_head, min(store.heads, first_head + head_step))
        _attend_heads(backend, store, query, sight, heads, output)
    if sight.length is None:
        output.masked_fill_(sight.counts[:, Count.OVERFLOWED] != 0, torch.nan)


def _heads_at_once(store: Store, group: int) -> int:
    """Half of them keeps the peak under one dense layer. A CPU takes only as many as keep its threads busy."""
    most = max(1, store.heads // 2)
    return min(most, divide_up(torch.get_num_threads(), group)) if store.device.type == "cpu" else most


def _attend_heads(backend: Backend, store: Store, query: Tensor, sight: _Sight, heads: range, output: Tensor) -> None:
    attention, group, tokens = sight.attention, query.shape[1] // store.heads, query.shape[2]
    query_heads = slice(heads.start * group, heads.stop * group)
    if not sight.positions:
        output[:, query_heads] = 0
        return
    keys = backend.decode(store, Part(KEYS, sight.rows, heads, sight.positions)).to(query.dtype)
    values = backend.decode(store, Part(VALUES, sight.rows, heads, sight.positions)).to(query.dtype)
    suits_sdpa = not attention.softcap and attention.sink_logits is None
    needs_no_mask = suits_sdpa and sight.is_only_causal(query)
    if needs_no_mask and takes_flash(query[:, query_heads], keys, values):
        most_queries = tokens
    elif suits_sdpa:  # it expands a mask to floats, which at this size are a quarter of a dense layer
        most_queries = max(_FEWEST_QUERIES, store.heads * (store.key_dim + store.value_dim) // 4)
    else:
        most_scores = 1 << (20 if query.is_cpu else 24)
        most_queries = max(1, most_scores // (keys.shape[:3].numel() * group))
    step = divide_up(tokens, divide_up(tokens, most_queries))
    for first in range(0, tokens, step):
        queries = slice(first, first + step)
        these_queries = query[:, query_heads, queries]
        if needs_no_mask:
            seen = keys.shape[2] - tokens + first + these_queries.shape[2]
            sides, causal = (keys[:, :, :seen], values[:, :, :seen]), newest_causal(these_queries.shape[2], seen)
            output[:, query_heads, queries] = grouped_sdpa(these_queries, *sides, causal, scale=attention.scale)
            continue
        mask = sight.mask(query, query_heads, queries)
        if suits_sdpa:
            output[:, query_heads, queries] = grouped_sdpa(these_queries, keys, values, mask, scale=attention.scale)
        else:
            sink_logits = None if attention.sink_logits is None else attention.sink_logits[query_heads]
            own_attention = attention._replace(mask=mask, sink_logits=sink_logits)
            output[:, query_heads, queries] = _by_products(these_queries, keys, values, own_attention)


def _by_products(query: Tensor, keys: Tensor, values: Tensor, attention: Attention) -> Tensor:
    """Attention by matrix products, for soft-capping and sink logits, which SDPA cannot express."""
    by_kv_head, by_query_head = (*keys.shape[:2], -1), (*query.shape[:3], -1)
    scaled = (query * attention.scale).reshape(*by_kv_head, query.shape[3])
    scores = (scaled @ keys.mT).view(by_query_head).float()
    if attention.softcap:
        scores.div_(attention.softcap).tanh_().mul_(attention.softcap)
    if attention.mask is not None and attention.mask.dtype == torch.bool:
        scores.masked_fill_(~attention.mask, -torch.inf)
    elif attention.mask is not None:
        scores += attention.mask
    log_total = scores.logsumexp(3, keepdim=True)
    if attention.sink_logits is not None:
        log_total = torch.logaddexp(log_total, attention.sink_logits.view(-1, 1, 1))
    weights = scores.sub_(log_total.masked_fill_(log_total == -torch.inf, 0.0)).exp_().to(values.dtype)
    return (weights.view(*by_kv_head, keys.shape[2]) @ values).view(by_query_head)
