"""One update of a layer: the way that its attention takes, and the packing that follows."""

from typing import Protocol

import torch
from torch import Tensor

from tq_kernels import operations, registered, self_check
from tq_kernels.backend import FEWEST_FUSED_TOKENS, Backend
from tq_kernels.calls import Attention, Observed
from tq_kernels.format import KEYS, VALUES
from tq_kernels.store import UNLIMITED, Store

from ..notices import Notices
from ..spec.layers import LayerSpec
from .call import AttentionCall
from .masks import is_only_causal
from .stand_ins import Step

_SLOW = (
    "TurboQuantCache is decoding each layer for attention, which is right and stays small, but is slow. "
    "The fused kernel needs attn_implementation='sdpa' (or tq_hf.enable, for Gemma 2, gpt-oss and latent attention), a "
    "model that hands its cached keys and values straight to attention, and under torch.compile a cache with "
    "max_cache_len."
)


class Owner(Protocol):
    """What a step needs of its layer."""

    spec: LayerSpec
    backend: Backend
    notices: Notices
    path: str  # how attention last ran

    def pack(self, observed: Observed, *, new_tokens: int) -> Store | None:
        """Pack what is due. Returns the store that has the step's tokens from now on, if that is another."""


class LayerStep(Step):
    """The new tokens are in the store already. The stand-ins cover the positions `start` to `stop` - 1.

    length:    the layer's, new tokens included. None in a graph, which must not depend on it.
    packed:    how many tokens are in pages, where the length is known
    is_due:    whether the layer is still to be packed
    is_traced: whether torch.compile is tracing the step
    """

    is_stale = False  # once the layer has taken more tokens
    _is_packed = _is_unpadded = False
    _decoded: tuple[Tensor, Tensor] | None = None

    def __init__(
        self,
        layer: Owner,
        store: Store,
        new: tuple[Tensor, Tensor],
        *,
        start: int,
        stop: int,
        length: int | None,
        packed: int | None,
        is_due: bool,
        is_traced: bool = False,
    ) -> None:
        self.layer, self.store = layer, store
        self.new = new  # with their autograd graph
        self.new_tokens = new[KEYS].shape[2]
        self.start, self.stop, self.length, self.packed = start, stop, length, packed
        self.filled = None if length is None else length - start
        self.is_due, self.is_traced = is_due, is_traced
        self._results: list[Tensor] = []  # of reading the store, while it is traced

    def attend(self, call: AttentionCall) -> Tensor:
        layer, store, query, sliding_size = self.layer, self.store, call.query, self.layer.spec.sliding_size
        self._is_unpadded = self._needs_no_mask(call)
        attention = Attention(
            scale=call.scale,
            mask=None if self._is_unpadded else call.mask,
            mask_start=self.start,
            causal=self._is_unpadded,
            softcap=call.softcap,
            sink_logits=call.sink_logits,
            lookback=UNLIMITED if sliding_size is None else min(UNLIMITED, sliding_size - 1 + self.new_tokens),
            lengths=() if self.length is None else (self.length,),
        )
        is_double = query.dtype == torch.float64
        layer.path = "fused"
        if self.length == self.new_tokens:  # a first prompt
            if not is_double:  # so that the kernel compiles now, and not in the middle of the answer
                self_check.fuses(layer.backend, store, query[:, :, :1], attention)
            return call.over(*self.new)
        needs_gradients = torch.is_grad_enabled() and self._has_gradients(call)
        if is_double or call.dropout or call.is_causal or self.is_stale or needs_gradients:
            layer.path = "dense"
            stop = self.stop if self.length is None else self.length
            return call.over(self._read(KEYS, stop), self._read(VALUES, stop))
        if self.packed == 0 and self.is_due and self.filled:  # so the tail has not wrapped around
            keys, values = store.tail_sides
            return call.over(keys.narrow(2, self.start, self.filled), values.narrow(2, self.start, self.filled))
        if self.is_traced:
            self._results.append(output := registered.attend(layer.backend, store, query, attention))
        else:
            output = operations.attend(layer.backend, store, query, attention)
        is_long = self.new_tokens > FEWEST_FUSED_TOKENS and operations.is_long(layer.backend, store, query)
        if is_long or not layer.backend.fuses(store):
            layer.path = "chunked"
        return output

    def _needs_no_mask(self, call: AttentionCall) -> bool:
        """Whether this is a long, later step whose mask is merely causal, and whose tokens are still in the tail."""
        if self.new_tokens <= FEWEST_FUSED_TOKENS or call.mask is None or self.filled is None:
            return False
        if self.filled == self.new_tokens or self._is_packed or self.layer.spec.sliding_size is not None:
            return False
        return is_only_causal(call.mask, new_tokens=self.new_tokens, filled=self.filled, layer=self.layer.spec.index)

    def observe(self, call: AttentionCall) -> None:
        if self.is_due:
            query = call.query_by_token(self.new_tokens) if self.layer.spec.options.recipe.heeds_queries else None
            real = None if self._is_unpadded else call.real_tokens(self.new_tokens)
            self.close(Observed(query, call.scale, real=real, real_start=self.start))

    def close(self, observed: Observed) -> None:
        if self.is_due:
            self.is_due, self._is_packed = False, True
            if self._results:
                observed = observed._replace(after=self._results)
            self.store = self.layer.pack(observed, new_tokens=self.new_tokens) or self.store

    def dense(self, side: int) -> Tensor:
        if self._decoded is None:
            self.layer.path = "dense"
            if self.packed != 0 and not self.is_traced:
                self.layer.notices.warn_once(_SLOW)
            self._decoded, self.is_decoded = (self._read(KEYS, self.stop), self._read(VALUES, self.stop)), True
            if self.eager_query is None:
                self.close(Observed())
        return self._decoded[side]

    def _read(self, side: int, stop: int) -> Tensor:
        tokens = registered.read(self.layer.backend, self.store, side, self.start, stop)
        if self.is_traced:
            self._results.append(tokens)
        if self.new[side].requires_grad and self.filled is not None:
            tokens[:, :, self.filled - self.new_tokens : self.filled] = self.new[side]
        return tokens

    def _has_gradients(self, call: AttentionCall) -> bool:
        inputs = (*self.new, call.query, call.mask, call.sink_logits)
        return any(one is not None and one.requires_grad for one in inputs)
