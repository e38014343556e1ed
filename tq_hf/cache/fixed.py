"""A layer of fixed size. Its kernels read its lengths on the device, so a step can be compiled and replayed."""

import torch
from torch import Tensor

from tq_kernels import registered
from tq_kernels.calls import Observed
from tq_kernels.format import PAGE, page_count
from tq_kernels.store import Count, Policy, Store

from . import editing, paging
from .before_graphs import Prefill
from .layer import PackedLayer
from .ledger import Ledger
from .settings import Settings
from .step import LayerStep

SHORT_STEP = 16  # tokens that the tail always has room for; a longer step borrows a longer one


def tail_slots(policy: Policy) -> int:
    return min(policy.max_length, policy.window + policy.granule - 1 + SHORT_STEP)


def can_wait(tensor: Tensor | None) -> bool:
    """Whether the host may read from this tensor's device now."""
    if torch.compiler.is_compiling():
        return False
    return tensor is None or not tensor.is_cuda or not torch.cuda.is_current_stream_capturing()


class FixedLayer(PackedLayer):
    """`own_store` is allocated once. `store` is the same, but for a longer tail during a long step.

    The host counts the tokens too. A graph adds them without it, so the next uncompiled step waits once to catch up.
    """

    is_compileable = True
    own_store: Store
    _counted: tuple[int, int] | None = None  # the length and the packed tokens, unless a graph has run since
    _is_captured = False  # by a CUDA graph of the user's own, whose replays leave no trace on the host
    _has_overflowed = False
    _oldest = 0  # as of the latest crop

    def __init__(
        self, settings: Settings, index: int, sliding_size: int | None, max_cache_len: int, *, releases: bool = False
    ) -> None:
        super().__init__(settings, index, sliding_size, releases=releases and (sliding_size or 0) <= max_cache_len)
        self.max_cache_len = max_cache_len
        self._length_bound = 0

    @property
    def policy(self) -> Policy:
        return super().policy._replace(max_length=self.max_cache_len)

    def lengths(self) -> tuple[int, int]:
        if self.store is None or not self.store.row_count:
            return 0, 0
        if self._counted is None or self._is_captured:
            counts = self.store.rows.counts[0].tolist()
            self._counted, self._length_bound = (counts[Count.LENGTH], counts[Count.PACKED]), counts[Count.LENGTH]
            self._has_overflowed = bool(counts[Count.OVERFLOWED])
        return self._counted

    def oldest(self) -> int:
        if self.history is None:
            return 0
        return max(self._oldest, (page_count(self.lengths()[1]) - self.ring_pages) * PAGE)

    def extent(self, tokens: int) -> tuple[int, int]:
        policy = self.policy
        if self.history is None:
            return page_count(policy.packable(self.max_cache_len)), tail_slots(policy)
        return self.ring_pages, tail_slots(policy)

    def store_to_outlast_packing(self) -> Store:
        assert self.store is not None
        return editing.with_own_pages(self.store)

    def lengthen(self, max_cache_len: int) -> None:
        """A ring has room for any length, so only its mask gets longer."""
        self.pack_unseen()
        self.max_cache_len = max_cache_len
        if self.store is not None:
            self.store = self.own_store = Store(self.store.pool, self.store.rows, self.policy)
            registered.mark_static(self.store)

    def is_ready_for(self, prefill: Prefill) -> bool:
        store, wanted = self.store, (prefill.rows, prefill.model.device, prefill.model.dtype)
        return store is not None and (store.row_count, store.device, store.dtype) == wanted

    def is_out_of_room(self, tokens: int) -> bool:
        """Waits for the device only near the end."""
        return self._length_bound + tokens > self.max_cache_len and self.lengths()[0] + tokens > self.max_cache_len

    def require_room(self, tokens: int) -> None:
        held, _ = self.lengths()
        registered.require_room(self.max_cache_len if self._has_overflowed else held, tokens, self.max_cache_len)

    def expect(self, tokens: int) -> int:
        """Before a step that may be a replayed graph. Returns a bound on the length, and waits only near the end."""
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

    def adopt(self, store: Store, *, length: int, packed: int, oldest: int = 0, ledger: Ledger | None = None) -> None:
        policy = self.policy
        store = editing.with_tail(Store(store.pool, store.rows, policy), tail_slots(policy), range(packed, length))
        self._hold(store)
        self._counted, self._length_bound, self._oldest = (length, packed), length, oldest
        self.ledger = ledger or paging.ledger_of(store, range(self.oldest(), packed))
        if self.history is not None:  # its columns are the ring's places from now on
            self.ledger = Ledger(self.ledger.as_ring(self.ring_pages), self.ledger.capacity)
        self._reserve_the_rest(paging.following(store, self.ledger), is_new=True)
        if packed:
            self.ask_for_fit()

    def _reserve_the_rest(self, store: Store, is_new: bool = False) -> None:
        """A graph cannot ask for a page. Where the sizes allow it, the buffers stay, and so the graph does."""
        _, packed = self.lengths()
        if self.history is None:
            self.ledger.release_from(page_count(packed))
            store = paging.reserved(store, self.ledger, range(packed, store.policy.packable(self.max_cache_len)))
        else:  # every page of a ring will be written again
            store = paging.reserved(store, self.ledger, range(self.ledger.stop * PAGE))
        if not is_new and store.pool is self.own_store.pool and store.row_count == self.own_store.row_count:
            editing.overwrite_rows(self.own_store, store)
        else:
            self.store = self.own_store = store
            registered.mark_static(store)

    def _append(self, keys: Tensor, values: Tensor) -> LayerStep:
        tokens, length, packed = keys.shape[2], None, None
        if can_wait(keys):
            self._prepare_for(keys, values)
            self.require_room(tokens)
            held, packed = self.lengths()
            length = self._length_bound = held + tokens
            self._counted = (length, packed)
        else:
            if self.store is None or self._mismatch(self.store, keys, values) or self.store.device != keys.device:
                _prepare_outside_graph(self, keys, values)
            self._counted = None  # compiled code repeats this assignment each time it runs
            if not torch.compiler.is_compiling():
                self._is_captured = True

        store = self.own_store
        if tokens > SHORT_STEP and store.tail_slots < self.max_cache_len:
            store = self.store = editing.borrow_tail(store, tokens)
        new = (keys, values)
        if keys.requires_grad or values.requires_grad:
            keys, values = keys.detach(), values.detach()
        registered.append(self.backend, store, keys, values)
        return LayerStep(self, new, start=0, stop=self.max_cache_len, length=length, packed=packed)

    def needs_packing(self) -> bool:
        if self._counted is None:
            return True  # the device decides
        length, packed = self._counted
        return self._is_due(self.own_store, length=length, packed=packed)

    def _pack(self, store: Store, observed: Observed) -> None:
        if self.needs_packing():
            registered.pack(self.backend, store, observed)
        if store is not self.own_store:
            editing.return_tail(self.own_store, store)
            self.store = self.own_store
        if self._counted is not None:
            length, packed = self._counted
            if (due := store.policy.packable(length)) > packed:
                self._counted = (length, due)
                self.ask_for_fit()

    def _crop(self, store: Store, *, packed: int, kept: int) -> None:
        self._oldest = self.oldest()
        editing.crop(store, packed=packed, kept=kept)
        self._counted, self._length_bound = (kept, min(packed, kept)), kept
        if kept < packed:
            self._forget_fit()
            self._reserve_the_rest(store)

    def _select(self, selection: Store) -> None:
        if selection.row_count < self.own_store.row_count:
            if self.history is None:
                self.ledger.release_from(page_count(self.lengths()[1]))
            selection = paging.compacted(selection, self.ledger)
        self._reserve_the_rest(selection)

    def _clear(self) -> None:
        self._counted, self._length_bound, self._has_overflowed = (0, 0), 0, False
        self._oldest = 0
        self._forget_fit()
        if self.store is not None:
            editing.clear(self.store)
            self._reserve_the_rest(self.store)


@torch.compiler.disable(
    reason="A TurboQuantCache is allocated outside any graph. Prefill uncompiled, or call cache.early_initialization."
)
def _prepare_outside_graph(layer: FixedLayer, keys: Tensor, values: Tensor) -> None:
    layer._prepare_for(keys, values)
