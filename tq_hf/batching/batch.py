"""One forward of a ragged batch over the stores of a serving engine."""

from abc import ABC, abstractmethod
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from tq_kernels import operations
from tq_kernels.backend import Backend
from tq_kernels.calls import Attention, Observed, Spans
from tq_kernels.format import PAGE
from tq_kernels.store import UNLIMITED, Policy, Store
from tq_kernels.tensors import sent_to

from ..attention.call import AttentionCall
from ..attention.stand_ins import Step
from ..pages.rows import borrow_tail, return_tail
from ..spec.recipe import Recipe


class Request(NamedTuple):
    """A request's part in one forward."""

    row: int
    past: int
    tokens: int
    shared_end: int = 0  # where the pages end that a request with the same prompt could take over
    resumed: int = 0  # how many tokens it has taken over

    @property
    def length(self) -> int:
        return self.past + self.tokens

    def sight(self, sliding_size: int | None, device: torch.device) -> Tensor:
        """Bool [1, 1, tokens, keys]: what each new token sees of the positions from `first_visible` on."""
        queries = torch.arange(self.past, self.length, device=device)[:, None]
        keys = torch.arange(self.first_visible(sliding_size), self.length, device=device)
        return ((keys <= queries) & (keys > queries - (sliding_size or self.length)))[None, None]

    def first_visible(self, sliding_size: int | None) -> int:
        return 0 if sliding_size is None else max(0, self.past - sliding_size + 1)

    def parts(self) -> list["Request"]:
        """Cut where a repeat of the prompt would resume, so that both compute the rest in the same way."""
        if not self.past < self.shared_end < self.length:
            return [self]
        return [
            self._replace(tokens=self.shared_end - self.past),
            self._replace(past=self.shared_end, tokens=self.length - self.shared_end),
        ]


def attend_to_exact(
    call: AttentionCall, keys: Tensor, values: Tensor, request: Request, sliding_size: int | None
) -> Tensor:
    """The keys and values are all those that the request's new tokens see."""
    sees_all = request.length <= (sliding_size or request.length)
    if request.tokens == 1 or (request.past == 0 and sees_all and call.own_attention is None):
        return call._replace(is_causal=request.tokens > 1).over(keys, values)
    mask = request.sight(sliding_size, keys.device)
    if call.own_attention is not None:  # which is eager, and adds its mask
        mask = torch.zeros_like(mask, dtype=call.query.dtype).masked_fill_(~mask, torch.finfo(call.query.dtype).min)
    return call._replace(mask=mask, is_causal=False).over(keys, values)


class Chunk(NamedTuple):
    """Several tokens of one request's prompt."""

    request: Request
    places: slice  # among the batch's tokens
    spans: Spans


class Batch:
    """Requests that decode share one kernel call a layer. A prompt's chunk runs by itself, as it does in `generate`."""

    def __init__(self, requests: list[Request], recipe: Recipe, device: torch.device, has_basis: bool) -> None:
        self.requests, self.heeds_queries, policy = requests, recipe.heeds_queries, recipe.policy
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
        self.spans = Spans([decoder.row for decoder in decoding], [1] * len(decoding), device) if decoding else None
        self.lengths = [decoder.length for decoder in decoding]
        self.places = sent_to(device, places, torch.long) if self.chunks and decoding else None

        def is_fitted(length: int) -> bool:
            return has_basis or policy.packable(length) > recipe.sinks

        # A row gathers its queries until it is fitted.
        self._gathers_queries = not all(is_fitted(decoder.past) for decoder in decoding)
        self._needs_packing: dict[Policy, bool] = {}
        self.fits_a_row = any(is_fitted(request.length) and not is_fitted(request.past) for request in requests)

    def needs_packing(self, policy: Policy) -> bool:
        """Whether a request that decodes does."""
        if policy not in self._needs_packing:
            is_due = any(policy.packable(length) > policy.packable(length - 1) for length in self.lengths)
            self._needs_packing[policy] = is_due or self._gathers_queries
        return self._needs_packing[policy]


class ServedStep(Step, ABC):
    """One layer's part in a forward. Everything happens in `attend`, where the queries are known."""

    def __init__(self, batch: Batch, keys: Tensor, values: Tensor, sliding_size: int | None) -> None:
        self.batch, self.keys, self.values, self.sliding_size = batch, keys, values, sliding_size

    def dense(self, side: int) -> NoReturn:
        raise NotImplementedError(
            "This model does not hand its keys and values straight to SDPA, so it cannot be batched with a compressed "
            "cache. Use generate."
        )

    def attend(self, call: AttentionCall) -> Tensor:
        query = call.query
        if query.shape[2] == self.keys.shape[2]:
            return self._attend(call)
        # For a single token, transformers may have folded the query heads.
        return self._attend(call._replace(query=query.reshape(1, -1, 1, query.shape[3]))).view(*query.shape[:3], -1)

    @abstractmethod
    def _attend(self, call: AttentionCall) -> Tensor: ...


class PackedStep(ServedStep):
    def __init__(
        self, batch: Batch, keys: Tensor, values: Tensor, sliding_size: int | None, backend: Backend, store: Store
    ) -> None:
        super().__init__(batch, keys, values, sliding_size)
        self.backend, self.store = backend, store

    def _attend(self, call: AttentionCall) -> Tensor:
        query, batch = call.query, self.batch
        if not batch.chunks:
            return self._run_decoding(call, self.keys, self.values)
        output = query.new_empty((*query.shape[:3], self.store.value_dim))
        if batch.places is not None:
            own_query, keys, values = (
                tokens.index_select(2, batch.places) for tokens in (query, self.keys, self.values)
            )
            output.index_copy_(2, batch.places, self._run_decoding(call._replace(query=own_query), keys, values))
        for chunk in batch.chunks:
            output[:, :, chunk.places] = self._run_chunk(chunk, call._replace(query=query[:, :, chunk.places]))
        return output

    def _observed(self, call: AttentionCall) -> Observed:
        return Observed(call.query if self.batch.heeds_queries else None, call.scale)

    def _attention(self, call: AttentionCall, tokens: int, lengths: list[int]) -> Attention:
        lookback = UNLIMITED if self.sliding_size is None else min(UNLIMITED, self.sliding_size - 1 + tokens)
        return Attention(
            call.scale, lookback=lookback, softcap=call.softcap, sink_logits=call.sink_logits, lengths=lengths
        )

    def _run_decoding(self, call: AttentionCall, keys: Tensor, values: Tensor) -> Tensor:
        backend, store, batch = self.backend, self.store, self.batch
        operations.append(backend, store, keys, values, batch.spans)
        output = operations.attend(backend, store, call.query, self._attention(call, 1, batch.lengths), batch.spans)
        if batch.needs_packing(store.policy):
            operations.pack(backend, store, self._observed(call), batch.spans)
        return output

    def _run_chunk(self, chunk: Chunk, call: AttentionCall) -> Tensor:
        request, places, spans = chunk
        keys, values, row = self.keys[:, :, places], self.values[:, :, places], slice(request.row, request.row + 1)
        longer = borrow_tail(self.store, request.tokens, row)
        operations.append(self.backend, longer, keys, values, spans)
        if request.past == 0:
            output = attend_to_exact(call, keys, values, request, self.sliding_size)
        else:
            policy = self.store.policy
            if request.past == request.shared_end and policy.window and policy.granule == PAGE:
                # The window has kept the last shared page exact until now, but a repeat would find it packed.
                operations.pack(self.backend, longer, self._observed(call), spans)
            attention = self._attention(call, request.tokens, [request.length])._replace(causal=True)
            if self.sliding_size is not None and request.length > self.sliding_size:
                mask, start = request.sight(self.sliding_size, keys.device), request.first_visible(self.sliding_size)
                attention = attention._replace(mask=mask, mask_start=start)
            output = operations.attend(self.backend, longer, call.query, attention, spans)
        operations.pack(self.backend, longer, self._observed(call), spans)
        return_tail(self.store, longer, row)
        return output
