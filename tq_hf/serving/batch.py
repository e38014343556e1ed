"""One forward of a ragged batch over the stores of a serving engine."""

from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from tq_kernels import operations
from tq_kernels.backend import Backend
from tq_kernels.calls import Attention, Observed, Spans
from tq_kernels.format import PAGE
from tq_kernels.store import Store
from tq_kernels.tensors import sent_to

from ..cache import editing
from ..cache.sdpa import AttentionCall
from ..recipes.recipe import Recipe


class Request(NamedTuple):
    """Its part in one forward."""

    row: int
    past: int
    tokens: int
    shared_end: int = 0  # where the pages end that a request with the same prompt could take over

    @property
    def length(self) -> int:
        return self.past + self.tokens

    def parts(self) -> list["Request"]:
        """Cut where a repeat of the prompt would resume, so that both compute the rest in the same way."""
        if not self.past < self.shared_end < self.length:
            return [self]
        return [
            self._replace(tokens=self.shared_end - self.past),
            self._replace(past=self.shared_end, tokens=self.length - self.shared_end),
        ]


class Chunk(NamedTuple):
    """Several tokens of one request's prompt."""

    request: Request
    places: slice  # among the batch's tokens
    spans: Spans


class Batch:
    """Requests that decode share one kernel call a layer. A prompt's chunk runs by itself, as it does in `generate`."""

    def __init__(self, requests: list[Request], recipe: Recipe, device: torch.device, has_basis: bool) -> None:
        self.heeds_queries, policy = recipe.heeds_queries, recipe.policy
        self.chunks: list[Chunk] = []
        decoding, places, first = [], [], 0
        for request in requests:
            if request.tokens == 1:
                decoding.append(request)
                places.append(first)
            else:
                for part in request.parts():
                    start = first + part.past - request.past
                    spans = Spans([part.row], [part.tokens], device)
                    self.chunks.append(Chunk(part, slice(start, start + part.tokens), spans))
            first += request.tokens
        self.spans = Spans([own.row for own in decoding], [1] * len(decoding), device) if decoding else None
        self.lengths = [own.length for own in decoding]
        self.places = sent_to(device, places, torch.long) if self.chunks and decoding else None

        def is_fitted(length: int) -> bool:
            return has_basis or policy.packable(length) > recipe.sinks

        # A row gathers its queries until it is fitted.
        self.needs_packing = any(
            policy.packable(own.length) > policy.packable(own.past) or not is_fitted(own.past) for own in decoding
        )
        self.fits_a_row = any(is_fitted(own.length) and not is_fitted(own.past) for own in requests)


class BatchStep:
    """Everything happens in `attend`, where the queries are known."""

    filled: int | None = None
    is_decoded = False

    def __init__(self, batch: Batch, backend: Backend, store: Store, keys: Tensor, values: Tensor) -> None:
        self.batch, self.backend, self.store, self.keys, self.values = batch, backend, store, keys, values

    def dense(self, side: int) -> NoReturn:
        raise NotImplementedError(
            "This model does not hand its keys and values straight to SDPA, so it cannot be batched with a compressed "
            "cache. Use generate."
        )

    def observe(self, call: AttentionCall) -> None:
        pass

    def attend(self, call: AttentionCall) -> Tensor:
        query, batch = call.query, self.batch
        if query.shape[2] != self.keys.shape[2]:  # for a single token, transformers may have folded the query heads
            unfolded = query.reshape(1, -1, 1, query.shape[3])
            return self.attend(call._replace(query=unfolded)).view(*query.shape[:3], -1)
        if not batch.chunks:
            return self._run_decoding(query, self.keys, self.values, call.scale)
        output = query.new_empty((*query.shape[:3], self.store.value_dim))
        if batch.places is not None:
            own_query, keys, values = (own.index_select(2, batch.places) for own in (query, self.keys, self.values))
            output.index_copy_(2, batch.places, self._run_decoding(own_query, keys, values, call.scale))
        for chunk in batch.chunks:
            output[:, :, chunk.places] = self._run_chunk(chunk, call)
        return output

    def _observed(self, query: Tensor, scale: float) -> Observed:
        return Observed(query if self.batch.heeds_queries else None, scale)

    def _run_decoding(self, query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        backend, store, batch = self.backend, self.store, self.batch
        operations.append(backend, store, keys, values, batch.spans)
        output = operations.attend(backend, store, query, Attention(scale, lengths=batch.lengths), batch.spans)
        if batch.needs_packing:
            operations.pack(backend, store, self._observed(query, scale), batch.spans)
        return output

    def _run_chunk(self, chunk: Chunk, call: AttentionCall) -> Tensor:
        request, places, spans = chunk
        query, keys, values = call.query[:, :, places], self.keys[:, :, places], self.values[:, :, places]
        row = slice(request.row, request.row + 1)
        longer = editing.borrow_tail(self.store, request.tokens, row)
        operations.append(self.backend, longer, keys, values, spans)
        if request.past == 0:
            output = call._replace(query=query, is_causal=True).over(keys, values)
        else:
            policy = self.store.policy
            if request.past == request.shared_end and policy.window and policy.granule == PAGE:
                # The window has kept the last shared page exact until now, but a repeat would find it packed.
                operations.pack(self.backend, longer, self._observed(query, call.scale), spans)
            attention = Attention(call.scale, causal=True, lengths=(request.length,))
            output = operations.attend(self.backend, longer, query, attention, spans)
        operations.pack(self.backend, longer, self._observed(query, call.scale), spans)
        editing.return_tail(self.store, longer, row)
        return output
