"""All that a growing and a fixed layer have in common besides a step: crops, rows, copies, `keys` and `values`."""

import copy
import functools
import weakref
from abc import abstractmethod
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from tq_kernels import operations
from tq_kernels.calls import Observed
from tq_kernels.format import KEYS, VALUES
from tq_kernels.selection import select_backend
from tq_kernels.store import UNLIMITED, Store
from tq_kernels.tensors import send_by_value, sent_to

from ..host.versions import cropped_length
from ..notices import Notices
from ..pages.codebooks import Codebooks
from ..pages.ledger import Ledger
from ..pages.rows import chosen_rows, empty_store, forget_queries, with_rows
from ..pages.snapshot import Snapshot
from ..spec.layers import CROP_ROOM, LayerSpec
from ..spec.shapes import LayerShape
from .refusals import mismatch, require_tokens
from .reviewing import ReviewedLayer
from .write_back import Loan

_COPIED = ("spec", "codebooks", "notices", "path", "record_past", "had_gradients", "times_recoded", "_given_spec")


class PackedLayer(ReviewedLayer):
    kind = "packed"
    record_past = is_recurrent = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        send_by_value(cls)

    def __init__(self, spec: LayerSpec, codebooks: Codebooks, notices: Notices) -> None:
        super().__init__(spec, notices)
        self.codebooks, self._given_spec = codebooks, spec

    @abstractmethod
    def _adopt(self, store: Store, ledger: Ledger, *, length: int, packed: int) -> None:
        """Hold these tokens from now on. The store is no one else's."""

    @abstractmethod
    def _crop(self, store: Store, *, packed: int, kept: int) -> None: ...

    @abstractmethod
    def _select(self, selection: Store) -> None:
        """Hold these rows from now on. The ledger has forked them already."""

    @abstractmethod
    def _clear(self) -> None: ...

    # Getting a store.

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        spec, (batch, heads, _, key_dim) = self.spec, key_states.shape
        select_backend(spec.backend, key_states.device)  # refuses one that cannot run there
        store = empty_store(
            self.codebooks.of(spec.plan(LayerShape(heads, key_dim, value_states.shape[3])), key_states.device),
            spec.policy,
            rows=batch,
            sink_slots=spec.options.recipe.sinks,
            dtype=torch.promote_types(key_states.dtype, value_states.dtype),
        )
        self._adopt(store, Ledger(np.empty((batch, 0), np.int32), capacity=0), length=0, packed=0)

    @torch.compiler.disable(
        reason="A TurboQuantCache is allocated outside any graph. Prefill uncompiled, or call early_initialization."
    )
    def prepare_for(self, keys: Tensor, values: Tensor) -> None:
        require_tokens(self.spec.index, keys, values)
        store, dtype = self.store, torch.promote_types(keys.dtype, values.dtype)
        refusal = None if store is None else mismatch(self.spec.index, store, keys, values)
        if store is None or ((refusal or store.dtype != dtype) and not self.lengths()[0]):
            self.lazy_initialization(keys, values)
        elif refusal:
            raise ValueError(refusal)
        elif (store.device, store.dtype) != (keys.device, dtype):  # as after loading a file
            self.restore(self.snapshot(), keys.device, dtype)

    def _hold(self, store: Store) -> None:
        self.backend = self._backend_for(store)
        self.store = store
        self._forget_fit()

    # A store has one owner, so every kind of copy goes through a snapshot.

    def snapshot(self) -> Snapshot | None:
        self.pack_unseen()
        self.take_writes()
        if self.store is None:
            return None
        length, packed = self.lengths()
        snapshot = Snapshot.of(self.store, self.ledger, oldest=self.oldest(), packed=packed, length=length)
        return snapshot._replace(fitted_at=self.fitted_at)

    def restore(
        self, snapshot: Snapshot | None, device: torch.device | None = None, dtype: torch.dtype | None = None
    ) -> None:
        if snapshot is not None:
            codebook = self.codebooks.like(snapshot.codebook, device or snapshot.tail.device)
            store, ledger = snapshot.opened(codebook, self.spec.policy, dtype or snapshot.tail.dtype)
            self._adopt(store, ledger, length=snapshot.length, packed=snapshot.packed)
            self._forget_reviews()
            at_most = snapshot.length if snapshot.packed else 0
            self.fitted_at = at_most if snapshot.fitted_at is None else snapshot.fitted_at

    def without_cropped_text(self, *, refits: bool) -> "PackedLayer":
        """The layer, or a copy whose last page's mean owes nothing to cropped tokens. With `refits`, nor its basis."""
        self.pack_unseen()
        self.take_writes()
        length, packed = self.lengths()
        needs_refit = refits and self.fitted_at > length
        if not (needs_refit or packed % self.spec.policy.granule):
            return self
        twin = copy.copy(self)
        twin.unpack_cropped_page()
        if needs_refit:
            twin.refit_to_what_is_held()
        return twin

    def move(self, device: torch.device) -> None:
        self._prepare_to_change()
        if self.store is not None and self.store.device != device:
            self.restore(self.snapshot(), device)

    def __getstate__(self) -> tuple[dict[str, Any], Snapshot | None]:
        return {name: getattr(self, name) for name in _COPIED}, self.snapshot()

    def __setstate__(self, state: tuple[dict[str, Any], Snapshot | None]) -> None:
        attributes, snapshot = state
        super().__init__(attributes["spec"], attributes["notices"])
        self.__dict__.update(attributes)
        self.restore(snapshot)

    def __deepcopy__(self, memo: dict[int, Any]) -> "PackedLayer":
        twin = copy.copy(self)
        twin.codebooks, twin.notices = copy.deepcopy((self.codebooks, self.notices), memo)
        return twin

    # What a transformers layer shows.

    @property
    def is_initialized(self) -> bool:
        return self.store is not None

    @property
    def device(self) -> torch.device:
        if self.store is None:
            raise AttributeError("An empty layer has no device.")
        return self.store.device

    @property
    def dtype(self) -> torch.dtype:
        if self.store is None:
            raise AttributeError("An empty layer has no dtype.")
        return self.store.dtype

    @property
    def shape(self) -> LayerShape:
        if (store := self.store) is None:
            return LayerShape()
        return LayerShape(store.heads, store.key_dim, store.value_dim, store.dtype.itemsize, plan=store.plan)

    @property
    def keeps_history(self) -> bool:
        return self.spec.history is None

    def counted_length(self) -> int:
        return self.lengths()[0]

    def row_count(self) -> int:
        return 0 if self.store is None else self.store.row_count

    def cached_values(self) -> int:
        return 0 if self.store is None else len(self.shown()) * self.store.rows.order.numel()

    def shown(self) -> range:
        """The positions that `keys` and `values` have, as in DynamicCache."""
        length, _ = self.lengths()
        return range(0 if self.spec.history is None else self.spec.first_visible(length), length)

    def _read(self, side: int) -> Tensor | None:
        self.pack_abandoned()
        if self.store is None:
            return None
        self.take_writes()
        tokens = operations.read(self.backend, self.store, side, self.shown().start, self.shown().stop)
        self._loans = [loan for loan in self._loans if loan.is_open]
        self._loans.append(Loan(tokens, functools.partial(_write_back, weakref.ref(self), side)))
        return tokens

    def rewrite(self, side: int, tokens: Tensor) -> None:
        """Add the tokens again from the first that differs. Packed ones after it are quantized a second time."""
        self.pack_unseen()
        assert self.store is not None
        start, stop = self.shown().start, self.shown().stop
        sides = [operations.read(self.backend, self.store, held_side, start, stop) for held_side in (KEYS, VALUES)]
        changed = (sides[side] != tokens).any((0, 1, 3)).nonzero()
        if len(changed):
            sides[side], first = tokens, int(changed[0])
            self._keep_first(start + first)
            self._add(sides[KEYS][:, :, first:], sides[VALUES][:, :, first:])

    def _refuse_assignment(self, tokens: Tensor) -> NoReturn:
        raise AttributeError(
            "A TurboQuantCache layer's keys and values cannot be assigned. Write into them, or "
            "use the cache's crop, reorder_cache, batch_select_indices or reset."
        )

    keys = property(lambda self: self._read(KEYS), _refuse_assignment)
    values = property(lambda self: self._read(VALUES), _refuse_assignment)

    # Taking tokens back.

    def activate_past_recording(self, **kwargs: Any) -> None:
        self.record_past = True

    def fewest_kept(self) -> int:
        """The shortest length that a crop can leave."""
        return self.oldest() + self.spec.sliding_size - 1 if self.spec.sliding_size and self.oldest() else 0

    def reset(self) -> None:
        self._prepare_to_change()
        self._clear()
        self._forget_reviews()
        self.path, self.had_gradients, self.fitted_at, self._is_judged = "unused", False, 0, False
        if self.store is None:  # a fixed layer keeps its buffers, and so its widths
            self.spec = self._given_spec

    def require_croppable(self, tokens_to_remove: int) -> None:
        if self.spec.history is not None and int(tokens_to_remove):
            self.pack_unseen()
            length, fewest = self.lengths()[0], self.fewest_kept()
            if cropped_length(length, tokens_to_remove) < fewest:
                raise RuntimeError(
                    f"Layer {self.spec.index} has released the tokens behind its sliding window, so a crop can remove "
                    f"at most {length - fewest}. To go back further, call activate_past_recording() first, on a cache "
                    "without max_cache_len."
                )

    def crop(self, tokens_to_remove: int) -> None:
        if self.store is not None and int(tokens_to_remove):
            self._prepare_to_change()
            self.require_croppable(tokens_to_remove)
            self._keep_first(cropped_length(self.lengths()[0], tokens_to_remove))

    def _keep_first(self, kept: int) -> None:
        store, (length, packed) = self.store, self.lengths()
        assert store is not None
        if kept >= length:
            return
        if self.record_past and length - kept <= CROP_ROOM:  # rejected drafts are no secret, and their queries help
            self.fitted_at = min(self.fitted_at, kept) if self.fitted_at <= length else self.fitted_at
        else:
            forget_queries(store)  # they are summed, so those of the tokens that go cannot be taken out
            self._forget_reviews()
            self.fitted_at = UNLIMITED if self.fitted_at > kept else self.fitted_at
        if kept < packed and not store.policy.packable(kept) and not self.oldest():
            # A fresh cache would have packed nothing yet. The basis and the mean came from tokens that are going.
            tokens = self._decoded(store, start=0, stop=kept)
            self._clear()
            self.fitted_at = 0
            self._add(*tokens)
        else:
            self._crop(store, packed=packed, kept=kept)
            if kept < packed:
                self.ask_for_fit()
            if length - kept > CROP_ROOM:  # after every rejected draft, it would code the same tokens over and over
                self.unpack_cropped_page()

    def unpack_cropped_page(self) -> None:
        """Move a cropped last page back to the tail, since its mean came partly from tokens that are gone."""
        store, (length, packed) = self.store, self.lengths()
        if store is not None and (rest := packed % store.policy.granule):
            tokens = self._decoded(store, start=packed - rest, stop=length)
            self._crop(store, packed=packed, kept=packed - rest)
            self.ask_for_fit()
            self._add(*tokens)

    def _decoded(self, store: Store, *, start: int, stop: int) -> list[Tensor]:
        return [operations.read(self.backend, store, side, start, stop) for side in (KEYS, VALUES)]

    def _add(self, keys: Tensor, values: Tensor) -> None:
        self.prepare_for(keys, values)
        store, (length, packed) = self._append(keys, values, is_traced=False).store, self.lengths()
        if self.spec.policy.packable(length) > packed and not self._read_fit_report():
            self.note_fit(length)
        self._pack(store, Observed())

    # Choosing rows.

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.select([row for row in range(self.row_count()) for _ in range(repeats)])

    def batch_select_indices(self, indices: Any) -> None:
        if self.store is not None:
            self.select(chosen_rows(indices, self.store.row_count))

    def select(self, chosen: list[int]) -> None:
        """The new rows get copies of these rows' exact tokens, and share their pages."""
        self._prepare_to_change()
        if self.store is not None:
            self.ledger.fork(chosen)
            self._select_in_review(chosen)
            self._select(with_rows(self.store, sent_to(self.device, chosen, torch.long)))

    def offload(self) -> NoReturn:
        raise NotImplementedError("TurboQuantCache does not offload layers. Lower `bits` to make it smaller.")

    prefetch = offload


def _write_back(layer: "weakref.ref[PackedLayer]", side: int, tokens: Tensor) -> None:
    if (alive := layer()) is not None:
        alive.rewrite(side, tokens)
