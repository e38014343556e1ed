"""One update of a layer, and the way its attention takes."""

from typing import Any

import torch
from torch import Tensor

from tq_kernels import operations, registered, self_check
from tq_kernels.calls import Attention, Observed
from tq_kernels.format import KEYS, VALUES
from tq_kernels.store import UNLIMITED, Store

from .sdpa import AttentionCall

CROP_ROOM = 64  # tokens that a sliding layer holds behind its window, so that drafts can be taken back
_SLOW = (
    "TurboQuantCache is decoding each layer for attention, which is right and stays small, but is slow. "
    "The fused kernel needs attn_implementation='sdpa' (or tq_hf.enable, for Gemma 2 and gpt-oss), a model that "
    "hands its cached keys and values straight to attention, and under torch.compile a cache with max_cache_len."
)
_NOTHING = Observed()


class LayerStep:
    """The stand-ins cover the positions `start` to `stop` - 1.

    length: the layer's, new tokens included. None in a graph, which must not depend on it.
    packed: how many tokens are in pages, where the length is known
    """

    def __init__(
        self,
        layer: Any,
        new: tuple[Tensor, Tensor],
        *,
        start: int,
        stop: int,
        length: int | None,
        packed: int | None,
    ) -> None:
        self.layer = layer
        self.store: Store = layer.store
        self.new = new  # with their autograd graph
        self.new_tokens = new[KEYS].shape[2]
        self.start, self.stop, self.length, self.packed = start, stop, length, packed
        self.filled = None if length is None else length - start
        self.decoded: tuple[Tensor, Tensor] | None = None
        self.results: list[Tensor] = []  # of reading the store, in a graph
        self.is_decoded = False
        self.is_open = True  # until the layer has been packed
        self.is_stale = False  # once the layer has taken more tokens

    def dense(self, side: int) -> Tensor:
        if self.decoded is None:
            self.layer.path = "dense"
            if self.packed != 0 and not torch.compiler.is_compiling():
                self.layer.settings.warn_once(_SLOW)
            self.decoded, self.is_decoded = (self._read(KEYS, self.stop), self._read(VALUES, self.stop)), True
            self.close(Observed())
        return self.decoded[side]

    def _read(self, side: int, stop: int) -> Tensor:
        tokens = registered.read(self.layer.backend, self.store, side, self.start, stop)
        if self.length is None:
            self.results.append(tokens)
        if self.new[side].requires_grad and self.filled is not None:
            tokens[:, :, self.filled - self.new_tokens : self.filled] = self.new[side]
        return tokens

    def attend(self, call: AttentionCall) -> Tensor:
        layer, store, query = self.layer, self.store, call.query
        attention = Attention(
            scale=call.scale,
            mask=call.mask,
            mask_start=self.start,
            softcap=call.softcap,
            sink_logits=call.sink_logits,
            lookback=UNLIMITED
            if layer.sliding_size is None
            else min(UNLIMITED, layer.sliding_size - 1 + self.new_tokens),
            lengths=() if self.length is None else (self.length,),
        )
        is_double = query.dtype == torch.float64
        layer.path = "fused"
        if self.length == self.new_tokens:
            if not is_double:  # so that the kernel compiles now, and not in the middle of the answer
                self_check.fuses(layer.backend, store, query, attention, ragged=False)
            return call.over(*self.new)
        if is_double or call.dropout or call.is_causal or self.is_stale or self._needs_gradients(call):
            layer.path = "dense"
            stop = self.stop if self.length is None else self.length
            return call.over(self._read(KEYS, stop), self._read(VALUES, stop))
        if self.packed == 0 and self.is_open and self.filled:  # so the tail has not wrapped around
            keys, values = store.tail_sides
            return call.over(keys.narrow(2, self.start, self.filled), values.narrow(2, self.start, self.filled))
        output = registered.attend(layer.backend, store, query, attention)
        if self.length is None:
            self.results.append(output)
        if not layer.backend.fuses(store) or operations.is_long(layer.backend, store, query):
            layer.path = "chunked"
        return output

    def _needs_gradients(self, call: AttentionCall) -> bool:
        if not torch.is_grad_enabled():
            return False
        return any(
            one is not None and one.requires_grad for one in (*self.new, call.query, call.mask, call.sink_logits)
        )

    def observe(self, call: AttentionCall) -> None:
        observed = _NOTHING
        if self.is_open and self.layer.needs_packing():
            heeds_queries = self.layer.settings.options.recipe.heeds_queries
            observed = Observed(
                query=call.query_by_token(self.new_tokens) if heeds_queries else None,
                scale=call.scale,
                real=call.real_tokens(self.new_tokens),
                real_start=self.start,
            )
        self.close(observed)

    def close(self, observed: Observed) -> None:
        if self.is_open:
            self.is_open = False
            # Layers that share this one's tokens attend to them as they are then held, if they still are.
            sees_released = self.new_tokens > CROP_ROOM and self.layer.history is not None
            outlasting = self.layer.store_to_outlast_packing() if sees_released else None
            self.layer.pack(observed._replace(after=self.results) if self.results else observed)
            self.store = outlasting or self.layer.store
