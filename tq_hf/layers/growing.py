"""The default layer, which takes memory as it needs it. It keeps its lengths on the host too, and so never waits."""

from torch import Tensor

from tq_kernels import operations
from tq_kernels.calls import Observed
from tq_kernels.format import PAGE, page_count, round_up
from tq_kernels.store import Store

from ..attention.step import LayerStep
from ..pages import placing
from ..pages.ledger import Ledger
from ..pages.rows import crop_rows, with_tail
from ..spec.layers import spare_slots
from .packed import PackedLayer


class GrowingLayer(PackedLayer):
    length = 0
    packed = 0

    def lengths(self) -> tuple[int, int]:
        return self.length, self.packed

    def get_seq_length(self) -> int:
        return self.length

    def oldest(self) -> int:
        return 0 if self.store is None else self.ledger.first * PAGE

    def _store_to_outlast_packing(self, store: Store) -> Store:
        return store  # releasing pages makes a new one

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        start = self.spec.first_visible(self.length)
        return self.length + query_length - start, start

    def _adopt(self, store: Store, ledger: Ledger, *, length: int, packed: int) -> None:
        self._hold(store)
        self.ledger, self.length, self.packed = ledger, length, packed
        if packed:
            self.ask_for_fit()

    def _take_pages(self, store: Store, ledger: Ledger) -> None:
        self._hold(placing.following(store, ledger))
        self.ledger = ledger
        if self.packed:
            self.ask_for_fit()

    def _spare_slots(self, store: Store) -> int:
        sizes = {"page_bytes": store.pool.pages.nbytes, "slot_bytes": store.rows.exact[:, :1].nbytes}
        return spare_slots(**sizes, is_on_triton=self.backend.name == "triton")

    def _append(self, keys: Tensor, values: Tensor, *, is_traced: bool) -> LayerStep:
        store, start = self.store, self.spec.first_visible(self.length)
        assert store is not None
        in_tail = self.length - self.packed
        needed = in_tail + keys.shape[2]
        if needed > store.tail_slots:
            roomy = min(round_up(needed, self._spare_slots(store)), store.policy.window + store.policy.granule)
            tail_slots = max(needed, roomy) if in_tail else needed
            store = self.store = with_tail(store, tail_slots, range(self.packed, self.length))
        operations.append(self.backend, store, keys, values)
        length = self.length = self.length + keys.shape[2]
        is_due = self._has_work(length=length, packed=self.packed)
        return LayerStep(
            self, store, (keys, values), start=start, stop=length, length=length, packed=self.packed, is_due=is_due
        )

    def _pack(self, store: Store, observed: Observed) -> None:
        due = store.policy.packable(self.length)
        if due <= self.packed:
            if observed.query is not None and not self.is_fitted:
                operations.pack(self.backend, store, observed)
            return
        if not self.record_past:
            store = self._without_unneeded_pages(store)
        store = placing.reserved(store, self.ledger, range(max(self.packed, self.oldest()), due))
        operations.pack(self.backend, store, observed)
        tail_slots = max(1, self.length - due)
        if store.tail_slots > tail_slots + min(self._spare_slots(store), PAGE):
            store = with_tail(store, tail_slots, range(due, self.length))
        self.store, self.packed = store, due
        self.ask_for_fit()

    def _without_unneeded_pages(self, store: Store) -> Store:
        if (first := self.spec.first_needed_page(self.length)) <= self.ledger.first:
            return store
        self.ledger.release_before(first)
        return placing.compacted(store, self.ledger)

    def crop(self, tokens_to_remove: int) -> None:
        super().crop(tokens_to_remove)
        if self.spec.history is not None and self.record_past and self.store is not None:
            self._prepare_to_change()
            self.store = self._without_unneeded_pages(self.store)

    def _crop(self, store: Store, *, packed: int, kept: int) -> None:
        """Crop on a copy of what changes, so that earlier stand-ins keep their tokens."""
        if kept < packed:
            self.ledger.release_from(page_count(kept))
            store = self._after_release(store)
            self.packed = kept
            self._forget_fit()
        self.store = with_tail(store, max(1, kept - self.packed), range(self.packed, kept))
        crop_rows(self.store, packed=packed, kept=kept)
        self.length = kept

    def _select(self, selection: Store) -> None:
        self.store = self._after_release(selection)

    def _after_release(self, store: Store) -> Store:
        """Free pages will be written again, so they are left behind if an earlier stand-in may still read them."""
        if self.ledger.is_mostly_used() and not self._earlier_steps and self._step_in_use() is None:
            return placing.following(store, self.ledger)
        return placing.compacted(store, self.ledger)

    def _clear(self) -> None:
        self.store, self.length, self.packed = None, 0, 0
        self._forget_fit()
