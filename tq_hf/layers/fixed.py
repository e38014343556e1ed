"""A layer of fixed size. Its kernels read its lengths on the device, so a step can be compiled and replayed."""

import dataclasses

from torch import Tensor

from tq_kernels import operations, registered
from tq_kernels.calls import Observed
from tq_kernels.format import PAGE, page_count
from tq_kernels.store import Count, Store
from tq_kernels.tensors import plain_tensors

from ..attention.step import LayerStep
from ..pages import placing
from ..pages.ledger import Ledger
from ..pages.rows import (
    borrow_tail,
    clear_rows,
    crop_rows,
    overwrite_rows,
    return_tail,
    with_own_pages,
    with_tail,
)
from ..spec.layers import SHORT_STEP
from .packed import PackedLayer
from .stepping import is_being_captured


class FixedLayer(PackedLayer):
    """A layer whose `own_store` is allocated once. `store` is the same, but for a longer tail during a long step.

    The host counts the tokens too. A graph adds them without it, so the next uncompiled step waits once to catch up.
    """

    is_compileable = True
    own_store: Store
    _counted: tuple[int, int] | None = None  # the length and the packed tokens, unless a graph has run since
    _is_captured = False  # by a CUDA graph of the user's own, whose replays leave no trace on the host
    _has_overflowed = False
    _length_bound = 0
    _oldest = 0  # as of the latest crop

    @property
    def max_cache_len(self) -> int:
        return self.spec.policy.max_length

    @property
    def is_empty(self) -> bool:
        """Whether the layer holds no token. It does not wait for the device."""
        return not self._length_bound

    def lengths(self) -> tuple[int, int]:
        if self.store is None or not self.store.row_count:
            return 0, 0
        if self._counted is None or self._is_captured:
            counts = self.store.rows.counts[0].tolist()
            self._counted, self._length_bound = (counts[Count.LENGTH], counts[Count.PACKED]), counts[Count.LENGTH]
            self._has_overflowed = bool(counts[Count.OVERFLOWED])
        return self._counted

    def oldest(self) -> int:
        if self.spec.history is None:
            return 0
        return max(self._oldest, (page_count(self.lengths()[1]) - self.spec.ring_pages) * PAGE)

    def _store_to_outlast_packing(self, store: Store) -> Store:
        return with_own_pages(store)

    def lengthen(self, max_cache_len: int) -> None:
        """A ring has room for any length, so only its mask gets longer."""
        self.pack_unseen()
        self.spec = dataclasses.replace(self.spec, max_length=max_cache_len)
        if self.store is not None:
            self.store = self.own_store = Store(self.store.pool, self.store.rows, self.spec.policy)
            registered.mark_static(self.store)

    def is_out_of_room(self, tokens: int) -> bool:
        """Waits for the device only near the end."""
        return self._length_bound + tokens > self.max_cache_len and self.lengths()[0] + tokens > self.max_cache_len

    def require_room(self, tokens: int) -> None:
        held, _ = self.lengths()
        registered.require_room(self.max_cache_len if self._has_overflowed else held, tokens, self.max_cache_len)

    def expect(self, tokens: int) -> int:
        """Count a step that may be a replayed graph. Returns a bound on the length, and waits only near the end."""
        if self._length_bound + tokens > self.max_cache_len:
            self.require_room(tokens)
            self._length_bound, _ = self.lengths()
        self._length_bound += tokens
        return self._length_bound - tokens

    def get_seq_length(self) -> Tensor | int:
        return 0 if self.store is None else self.store.count(Count.LENGTH)[0].long()

    def get_max_length(self) -> int:
        return self.max_cache_len

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.max_cache_len, 0

    def _adopt(self, store: Store, ledger: Ledger, *, length: int, packed: int) -> None:
        store = with_tail(store, self.spec.fixed_tail_slots, range(packed, length))
        self._hold(store)
        self._counted, self._length_bound, self._oldest = (length, packed), length, ledger.first * PAGE
        self.ledger = ledger
        self._reserve_all(store, is_new=True)
        if packed:
            self.ask_for_fit()

    def _reserve_all(self, store: Store, *, is_new: bool) -> None:
        if self.spec.history is not None:  # its columns are the ring's places from now on
            self.ledger = Ledger(self.ledger.as_ring(self.spec.ring_pages), self.ledger.capacity)
        self._reserve_the_rest(placing.following(store, self.ledger), is_new=is_new)

    def _take_pages(self, store: Store, ledger: Ledger) -> None:
        """Hold these pages, in the layer's own buffers if they fit. With new ones, a step is compiled once more."""
        exact, own_pool = store.rows.exact, self.own_store.pool
        rows, pool = store.rows._replace(exact=self.own_store.rows.exact), store.pool
        is_new = pool.codebook is not own_pool.codebook or len(pool.pages) > len(own_pool.pages)
        if not is_new:
            with plain_tensors(store.device):
                own_pool.pages[: len(pool.pages)] = pool.pages
            pool, ledger.capacity = own_pool, len(own_pool.pages)
        self.ledger, store = ledger, Store(pool, rows, store.policy)
        self._hold(store)
        self._reserve_all(store, is_new=is_new)
        self.store = self.own_store
        if exact is not store.rows.exact:  # a long step has borrowed a tail
            self.store = Store(self.own_store.pool, self.own_store.rows._replace(exact=exact), store.policy)
        if self.lengths()[1]:
            self.ask_for_fit()

    def _reserve_the_rest(self, store: Store, is_new: bool = False) -> None:
        """A graph cannot ask for a page. Where the sizes allow it, the buffers stay, and so the graph does."""
        _, packed = self.lengths()
        if self.spec.history is None:
            self.ledger.release_from(page_count(packed))
            store = placing.reserved(store, self.ledger, range(packed, store.policy.packable(self.max_cache_len)))
        else:  # every page of a ring will be written again
            store = placing.reserved(store, self.ledger, range(self.ledger.stop * PAGE))
        if not is_new and store.pool is self.own_store.pool and store.row_count == self.own_store.row_count:
            overwrite_rows(self.own_store, store)
        else:
            self.store = self.own_store = store
            registered.mark_static(store)

    def _append(self, keys: Tensor, values: Tensor, *, is_traced: bool) -> LayerStep:
        store, tokens, new = self.own_store, keys.shape[2], (keys, values)
        max_length, length, packed = store.policy.max_length, None, None
        if is_traced or is_being_captured(keys):
            self._counted = None  # compiled code repeats this assignment each time it runs
            if not is_traced:
                self._is_captured = True
            is_due = True  # the device decides
        else:
            held, packed = self.lengths()
            if self._has_overflowed or held + tokens > max_length:
                self.require_room(tokens)
            length = self._length_bound = held + tokens
            self._counted = (length, packed)
            is_due = self._has_work(length=length, packed=packed)
        if tokens > SHORT_STEP and store.tail_slots < max_length:
            store = self.store = borrow_tail(store, tokens)
            is_due = True  # which also gives the tail back
        if keys.requires_grad or values.requires_grad:
            keys, values = keys.detach(), values.detach()
        (registered if is_traced else operations).append(self.backend, store, keys, values)
        return LayerStep(
            self, store, new, start=0, stop=max_length, length=length, packed=packed, is_due=is_due, is_traced=is_traced
        )

    def _pack(self, store: Store, observed: Observed) -> None:
        counted = None if self._is_captured else self._counted  # it is None in a graph, which always packs
        if counted is None or not self.is_fitted or store.policy.packable(counted[0]) > counted[1]:
            registered.pack(self.backend, store, observed)
        if store is not self.own_store:
            return_tail(self.own_store, store)
            self.store = self.own_store
        if self._counted is not None:
            length, packed = self._counted
            if (due := store.policy.packable(length)) > packed:
                self._counted = (length, due)
                self.ask_for_fit()

    def _crop(self, store: Store, *, packed: int, kept: int) -> None:
        self._oldest = self.oldest()
        crop_rows(store, packed=packed, kept=kept)
        self._counted, self._length_bound = (kept, min(packed, kept)), kept
        if kept < packed:
            self._forget_fit()
            self._reserve_the_rest(store)

    def _select(self, selection: Store) -> None:
        if selection.row_count < self.own_store.row_count:
            if self.spec.history is None:
                self.ledger.release_from(page_count(self.lengths()[1]))
            selection = placing.compacted(selection, self.ledger)
        self._reserve_the_rest(selection)

    def _clear(self) -> None:
        self._counted, self._length_bound, self._has_overflowed = (0, 0), 0, False
        self._oldest = 0
        self._forget_fit()
        if self.store is not None:
            clear_rows(self.store)
            self._reserve_the_rest(self.store)
