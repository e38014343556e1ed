"""One forward of a ragged batch over the stores of a serving engine."""

from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from tq_kernels import operations
from tq_kernels.backend import Backend
from tq_kernels.calls import Attention, Observed, Spans
from tq_kernels.store import Rows, Store

from ..cache import editing
from ..cache.sdpa import AttentionCall


class Request(NamedTuple):
    """Its part in one forward."""

    row: int
    past: int
    tokens: int


class Batch:
    """Requests that decode share one kernel call a layer. A prompt's chunk runs by itself, as it does in `generate`."""

    def __init__(self, requests: list[Request], device: torch.device) -> None:
        self.chunks: list[tuple[Request, slice]] = []
        rows, places, first = [], [], 0
        for request in requests:
            if request.tokens == 1:
                rows.append(request.row)
                places.append(first)
            else:
                self.chunks.append((request, slice(first, first + request.tokens)))
            first += request.tokens
        self.decoding = Spans(rows, [1] * len(rows), device) if rows else None
        self.decoding_places = torch.tensor(places, dtype=torch.long, device=device) if self.chunks else slice(None)


class BatchStep:
    """Everything happens in `attend`, where the queries are known."""

    filled: int | None = None
    is_decoded = False

    def __init__(self, batch: Batch, backend: Backend, store: Store, new: tuple[Tensor, Tensor], heeds_queries: bool):
        self.batch, self.backend, self.store, self.heeds_queries = batch, backend, store, heeds_queries
        self.keys, self.values = new

    def dense(self, side: int) -> NoReturn:
        raise NotImplementedError(
            "This model does not hand its keys and values straight to SDPA, so it cannot be batched with a compressed "
            "cache. Use generate."
        )

    def observe(self, call: AttentionCall) -> None:
        pass

    def attend(self, call: AttentionCall) -> Tensor:
        # For a single token, transformers may have folded the query heads.
        query = call.query_by_token(self.keys.shape[2])
        assert query is not None
        output = query.new_empty((*query.shape[:3], self.store.value_dim))
        if self.batch.decoding is not None:
            places = self.batch.decoding_places
            output[:, :, places] = self._run(self.store, call._replace(query=query), places, self.batch.decoding)
        for request, places in self.batch.chunks:
            output[:, :, places] = self._run_chunk(request, call, places)
        return output.view(*call.query.shape[:3], -1)

    def _run_chunk(self, request: Request, call: AttentionCall, places: slice) -> Tensor:
        """The row borrows a tail that is long enough for the chunk."""
        rows = Rows(*(tensor[request.row : request.row + 1] for tensor in self.store.rows))
        own = Store(self.store.pool, rows, self.store.policy)
        exact = editing.exact_with_tail(own, own.tail_slots + request.tokens)
        longer = Store(own.pool, rows._replace(exact=exact), own.policy)
        output = self._run(longer, call, places, None, is_first=request.past == 0)
        rows.exact.copy_(editing.exact_with_tail(longer, own.tail_slots))
        return output

    def _run(
        self, store: Store, call: AttentionCall, places: Tensor | slice, spans: Spans | None, is_first: bool = False
    ) -> Tensor:
        query, keys, values = call.query[:, :, places], self.keys[:, :, places], self.values[:, :, places]
        operations.append(self.backend, store, keys, values, spans)
        if is_first:
            output = call._replace(query=query, is_causal=True).over(keys, values)
        else:
            output = operations.attend(self.backend, store, query, Attention(call.scale, causal=True), spans)
        operations.pack(self.backend, store, Observed(query if self.heeds_queries else None, call.scale), spans)
        return output
