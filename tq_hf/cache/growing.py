"""The default layer, which takes memory as it needs it. It keeps its lengths on the host too, and so never waits."""

from typing import Any

import torch
from torch import Tensor

from tq_kernels import operations
from tq_kernels.calls import Observed
from tq_kernels.format import KEYS, PAGE, VALUES, page_count, round_up
from tq_kernels.store import Store

from . import editing, paging
from .layer import PackedLayer
from .ledger import Ledger
from .step import LayerStep

_FEWEST_SPARE_SLOTS = 16
_FEWEST_SPARE_SLOTS_WITH_TRITON = 64  # there the host sets the pace, and a resize takes it as long as ten steps
_SPARE_SHARE = 1 / 64  # of the pages' bytes


class GrowingLayer(PackedLayer):
    length = 0
    packed = 0

    def lengths(self) -> tuple[int, int]:
        return self.length, self.packed

    def get_seq_length(self) -> int:
        return self.length

    def oldest(self) -> int:
        return 0 if self.store is None else self.ledger.first * PAGE

    def _first_needed_page(self, length: int) -> int:
        return 0 if self.history is None else max(0, page_count(self.policy.packable(length)) - self.ring_pages)

    def extent(self, tokens: int) -> tuple[int, int]:
        packed = self.policy.packable(tokens)
        return page_count(packed) - self._first_needed_page(tokens), max(1, tokens - packed)

    def store_to_outlast_packing(self) -> Store:
        assert self.store is not None
        return self.store  # releasing pages makes a new one

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        start = self.first_visible(self.length)
        return self.length + query_length - start, start

    def adopt(self, store: Store, *, length: int, packed: int, oldest: int = 0, ledger: Ledger | None = None) -> None:
        self._hold(store)
        self.length, self.packed = length, packed
        self.ledger = ledger or paging.ledger_of(store, range(oldest, packed))
        if packed:
            self.ask_for_fit()

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if torch.compiler.is_compiling():
            return _update_outside_graph(self, key_states, value_states)
        return super().update(key_states, value_states)

    def _spare_slots(self, store: Store) -> int:
        """What the tail may have beyond its tokens. It grows with the pages, so a long layer soon stops resizing it."""
        fewest = _FEWEST_SPARE_SLOTS_WITH_TRITON if self.backend.name == "triton" else _FEWEST_SPARE_SLOTS
        slot_bytes = store.rows.exact[:, :1].nbytes
        return max(fewest, int(_SPARE_SHARE * store.pool.pages.nbytes / max(1, slot_bytes)))

    def _append(self, keys: Tensor, values: Tensor) -> LayerStep:
        store, start = self._prepare_for(keys, values), self.first_visible(self.length)
        in_tail = self.length - self.packed
        needed = in_tail + keys.shape[2]
        if needed > store.tail_slots:
            roomy = min(round_up(needed, self._spare_slots(store)), store.policy.window + store.policy.granule)
            tail_slots = max(needed, roomy) if in_tail else needed
            store = self.store = editing.with_tail(store, tail_slots, range(self.packed, self.length))
        operations.append(self.backend, store, keys, values)
        self.length += keys.shape[2]
        return LayerStep(self, (keys, values), start=start, stop=self.length, length=self.length, packed=self.packed)

    def needs_packing(self) -> bool:
        return self.store is not None and self._is_due(self.store, length=self.length, packed=self.packed)

    def _pack(self, store: Store, observed: Observed) -> None:
        due = store.policy.packable(self.length)
        if due <= self.packed:
            if observed.query is not None and not self.is_fitted:
                operations.pack(self.backend, store, observed)
            return
        if not self.record_past:
            store = self._without_unneeded_pages(store)
        store = paging.reserved(store, self.ledger, range(max(self.packed, self.oldest()), due))
        operations.pack(self.backend, store, observed)
        tail_slots = max(1, self.length - due)
        if store.tail_slots > tail_slots + min(self._spare_slots(store), PAGE):
            store = editing.with_tail(store, tail_slots, range(due, self.length))
        self.store, self.packed = store, due
        self.ask_for_fit()

    def _without_unneeded_pages(self, store: Store) -> Store:
        if (first := self._first_needed_page(self.length)) <= self.ledger.first:
            return store
        self.ledger.release_before(first)
        return paging.compacted(store, self.ledger)

    def crop(self, tokens_to_remove: int) -> None:
        super().crop(tokens_to_remove)
        if self.history is not None and self.record_past and self.store is not None:
            self._prepare_to_change()
            self.store = self._without_unneeded_pages(self.store)

    def _crop(self, store: Store, *, packed: int, kept: int) -> None:
        """On a copy of what changes, so that earlier stand-ins keep their tokens."""
        if kept < packed:
            self.ledger.release_from(page_count(kept))
            store = self._after_release(store)
            self.packed = kept
            self._forget_fit()
        self.store = editing.with_tail(store, max(1, kept - self.packed), range(self.packed, kept))
        editing.crop(self.store, packed=packed, kept=kept)
        self.length = kept

    def _select(self, selection: Store) -> None:
        self.store = self._after_release(selection)

    def _after_release(self, store: Store) -> Store:
        """Free pages will be written again, so they are left behind if an earlier stand-in may still read them."""
        if self.ledger.is_mostly_used() and not self._earlier_steps and self._step_in_use() is None:
            return paging.following(store, self.ledger)
        return paging.compacted(store, self.ledger)

    def _clear(self) -> None:
        self.store, self.length, self.packed = None, 0, 0
        self._forget_fit()


@torch.compiler.disable(
    reason="A growing TurboQuantCache cannot be part of a graph. Set max_cache_len to fix its size."
)
def _update_outside_graph(layer: GrowingLayer, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    step = layer.begin_step(keys, values)
    return step.dense(KEYS), step.dense(VALUES)
