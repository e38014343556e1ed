"""A layer of fixed size. Its lengths live only on the device, so a step can be compiled, and replayed as it is."""

import torch
from torch import Tensor

from tq_kernels import registered
from tq_kernels.calls import Observed
from tq_kernels.format import page_count
from tq_kernels.store import Count, Policy, Store
from tq_kernels.tensors import plain_tensors

from . import editing
from .layer import PackedLayer
from .settings import Settings
from .step import LayerStep

SHORT_STEP = 16  # tokens that the tail always has room for; a longer step borrows a longer one


def tail_slots(policy: Policy) -> int:
    return min(policy.max_length, policy.window + policy.granule - 1 + SHORT_STEP)


def _can_wait(device: torch.device) -> bool:
    """Whether the host may read from the device now."""
    if torch.compiler.is_compiling():
        return False
    return device.type != "cuda" or not torch.cuda.is_current_stream_capturing()


class FixedLayer(PackedLayer):
    """`own_store` is allocated once. `store` is the same, but for a longer tail during a long step."""

    is_compileable = True
    own_store: Store

    def __init__(self, settings: Settings, index: int, window: int | None, max_cache_len: int) -> None:
        super().__init__(settings, index, window)
        self.max_cache_len = max_cache_len
        self._length_bound = 0

    @property
    def policy(self) -> Policy:
        return super().policy._replace(max_length=self.max_cache_len)

    def lengths(self) -> tuple[int, int]:
        if self.store is None or not self.store.row_count:
            return 0, 0
        counts = self.store.rows.counts[0].tolist()
        return counts[Count.LENGTH], counts[Count.PACKED]

    def get_seq_length(self) -> Tensor | int:
        return 0 if self.store is None else self.store.count(Count.LENGTH)[0].long()

    def get_max_length(self) -> int:
        return self.max_cache_len

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        """`generate` asks before every step, also one that is a replayed graph. Only near the end does this wait."""
        if self.store is not None and _can_wait(self.store.device):
            self._length_bound += query_length
            if self._length_bound > self.max_cache_len:
                registered.require_room(self.store, query_length)
                self._length_bound = self.lengths()[0] + query_length
        return self.max_cache_len, 0

    def adopt(self, store: Store, *, length: int, packed: int) -> None:
        policy = self.policy
        store = editing.with_tail(Store(store.pool, store.rows, policy), tail_slots(policy))
        self.own_store = editing.with_pages(store, page_count(policy.packable(self.max_cache_len)))
        self._hold(self.own_store)
        self._length_bound = length
        codebook = self.own_store.pool.codebook
        for tensor in (self.own_store.pool.pages, *self.own_store.rows, codebook.constants, codebook.entries):
            torch._dynamo.mark_static_address(tensor)

    def _append(self, keys: Tensor, values: Tensor) -> LayerStep:
        tokens, length, packed = keys.shape[2], None, None
        if _can_wait(keys.device):
            registered.require_room(self._prepare_for(keys, values), tokens)
            held, in_pages = self.lengths()
            self._length_bound = held + tokens
            if tokens != 1 or keys.requires_grad or values.requires_grad:
                length, packed = held + tokens, in_pages
        elif self.store is None or self._mismatch(self.store, keys, values) or self.store.device != keys.device:
            _prepare_outside_graph(self, keys, values)

        store = self.own_store
        if tokens > SHORT_STEP and store.tail_slots < self.max_cache_len:
            with plain_tensors(store.device):
                exact = editing.exact_with_tail(store, store.tail_slots + tokens)
            store = self.store = Store(store.pool, store.rows._replace(exact=exact), store.policy)
        registered.append(self.backend, store, keys.detach(), values.detach())
        return LayerStep(self, (keys, values), start=0, stop=self.max_cache_len, length=length, packed=packed)

    def needs_packing(self) -> bool:
        return True  # the device decides

    def _pack(self, store: Store, observed: Observed) -> None:
        registered.pack(self.backend, store, observed)
        if store is not self.own_store:
            with plain_tensors(store.device):
                self.own_store.rows.exact.copy_(editing.exact_with_tail(store, self.own_store.tail_slots))
            self.store = self.own_store
            if _can_wait(store.device):
                self._warn_if_noisy(store)

    def _crop(self, store: Store, *, length: int, packed: int, kept: int) -> None:
        editing.crop(store, length=length, packed=packed, kept=kept)

    def _select(self, selection: Store) -> None:
        if selection.row_count == self.own_store.row_count:
            editing.overwrite(self.own_store, selection)
        else:
            length, packed = self.lengths()
            self.adopt(selection, length=length, packed=packed)

    def _clear(self) -> None:
        if self.store is not None:
            editing.clear(self.store)
        self._length_bound = 0


@torch.compiler.disable(
    reason="A TurboQuantCache is allocated outside any graph. Prefill uncompiled, or call cache.early_initialization."
)
def _prepare_outside_graph(layer: FixedLayer, keys: Tensor, values: Tensor) -> None:
    layer._prepare_for(keys, values)
