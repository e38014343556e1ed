"""What a growing and a fixed compressed layer have in common."""

import copy
import functools
import weakref
from abc import abstractmethod
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

from tq_kernels import operations
from tq_kernels.backend import Backend
from tq_kernels.calls import Observed
from tq_kernels.format import KEYS, PAGE, VALUES, page_count
from tq_kernels.selection import backend_for_store, runs_on, select_backend
from tq_kernels.store import Policy, Store
from tq_kernels.tensors import send_by_value, sent_to

from . import editing
from .compat import cropped_length
from .fit_report import FitReport
from .lazy import stand_ins
from .ledger import Ledger
from .loans import Loan
from .settings import Settings
from .step import CROP_ROOM, LayerStep

_NO_GRADIENTS = (
    "TurboQuantCache holds earlier tokens as constants, so gradients reach only the tokens of the current forward. "
    "To train cached keys or values, as in prefix tuning, use DynamicCache. For inference, use torch.no_grad()."
)


class PackedLayer(DynamicLayer):
    """With a sliding size, attention is shown only the tokens within it. With a `history`, older pages are released.

    A step is `update`, attention, then `pack`. A step whose attention never comes is packed by `pack_unseen`.
    """

    backend: Backend
    ledger: Ledger
    history: int | None = None  # how many of the newest tokens it holds at least, if not all
    record_past = False
    is_fitted = False  # whether every row is known to be
    _fit_report: FitReport | None = None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        send_by_value(cls)

    def __init__(self, settings: Settings, index: int, sliding_size: int | None, *, releases: bool = False) -> None:
        """DynamicLayer's is not called, since it assigns `keys`."""
        self.settings = settings
        self.index = index
        self.sliding_size = sliding_size
        self.is_sliding = sliding_size is not None
        if releases and sliding_size is not None:
            self.history = sliding_size + CROP_ROOM
        self.store: Store | None = None
        self.path = "unused"
        self.is_unpacked = False  # between `update` and `pack`
        self.had_gradients = False
        self._latest_step: weakref.ref[LayerStep] | None = None
        self._earlier_steps: weakref.WeakSet[LayerStep] = weakref.WeakSet()  # whose stand-ins outlived their step
        self._loans: list[Loan] = []

    # What the two kinds do differently.

    @abstractmethod
    def lengths(self) -> tuple[int, int]:
        """How many tokens each row has seen, and how many of those are packed."""

    @abstractmethod
    def oldest(self) -> int:
        """The first position that is still held."""

    @abstractmethod
    def extent(self, tokens: int) -> tuple[int, int]:
        """How many pages and tail slots a row has after a prompt of so many tokens."""

    @abstractmethod
    def adopt(self, store: Store, *, length: int, packed: int, oldest: int = 0, ledger: Ledger | None = None) -> None:
        """Hold these tokens from now on. The store is no one else's. By default, the ledger is read from its table."""

    @abstractmethod
    def store_to_outlast_packing(self) -> Store:
        """With the tokens as they are now, for a step that sees some which are about to be released."""

    @abstractmethod
    def needs_packing(self) -> bool: ...

    @abstractmethod
    def _append(self, keys: Tensor, values: Tensor) -> LayerStep: ...

    @abstractmethod
    def _pack(self, store: Store, observed: Observed) -> None: ...

    @abstractmethod
    def _crop(self, store: Store, *, packed: int, kept: int) -> None: ...

    @abstractmethod
    def _select(self, selection: Store) -> None:
        """Hold these rows from now on. The ledger has forked them already."""

    @abstractmethod
    def _clear(self) -> None: ...

    @property
    def policy(self) -> Policy:
        return self.settings.options.recipe.policy._replace(is_ring=int(self.history is not None))

    @property
    def ring_pages(self) -> int:
        """So many always hold the packed part of the history. A partly filled page has displaced a whole one."""
        assert self.history is not None
        return page_count(self.history - self.policy.window) + (self.policy.granule < PAGE)

    def first_visible(self, length: int) -> int:
        """To the token that comes after so many."""
        return 0 if self.sliding_size is None else max(0, length - self.sliding_size + 1)

    def shown(self) -> range:
        """The positions that `keys` and `values` have, as in DynamicCache."""
        length, _ = self.lengths()
        return range(0 if self.history is None else self.first_visible(length), length)

    def fewest_kept(self) -> int:
        """By a crop."""
        return self.oldest() + self.sliding_size - 1 if self.sliding_size and self.oldest() else 0

    def activate_past_recording(self, **kwargs: Any) -> None:
        self.record_past = True

    # A step.

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        options, (batch, heads, _, key_dim) = self.settings.options, key_states.shape
        select_backend(self.settings.backend, key_states.device)  # refuses one that cannot run there
        plan = options.plan(self.index, heads, key_dim, value_states.shape[3])
        store = editing.empty(
            self.settings.codebook(plan, key_states.device),
            self.policy,
            rows=batch,
            sink_slots=options.recipe.sinks,
            dtype=torch.promote_types(key_states.dtype, value_states.dtype),
        )
        self.adopt(store, length=0, packed=0)

    def _hold(self, store: Store) -> None:
        name = self.settings.backend if runs_on(self.settings.backend, store.device) else "auto"  # as while parked
        self.backend = backend_for_store(name, store)
        self.store = store
        self._forget_fit()

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        step = self.begin_step(key_states, value_states)
        if self.settings.needs_plain_tensors:
            return step.dense(KEYS), step.dense(VALUES)
        return stand_ins(step, key_states, value_states, step.stop - step.start, step.store.dtype)

    def begin_step(self, keys: Tensor, values: Tensor) -> LayerStep:
        if keys.dim() != 4 or keys.shape[:-1] != values.shape[:-1] or keys.device != values.device:
            raise ValueError(
                f"Layer {self.index} needs keys and values of [batch, heads, tokens, dim] on one device that differ "
                f"in dim at most, not {tuple(keys.shape)} and {tuple(values.shape)}. Leave it out with skip_layers."
            )
        self._prepare_to_change()
        step = self._append(keys, values)
        self.is_unpacked = True
        if not torch.compiler.is_compiling():
            if self.had_gradients and torch.is_grad_enabled():
                self.settings.warn_once(_NO_GRADIENTS)
            self.had_gradients = self.had_gradients or keys.requires_grad or values.requires_grad
            if (earlier := self._step_in_use()) is not None:
                earlier.is_stale = True
                self._earlier_steps.add(earlier)
            self._latest_step = weakref.ref(step)
        return step

    def _step_in_use(self) -> LayerStep | None:
        """The latest step, while someone holds its stand-ins."""
        return None if self._latest_step is None else self._latest_step()

    def pack(self, observed: Observed) -> None:
        if self.is_unpacked and self.store is not None:
            self.is_unpacked = False
            self._pack(self.store, observed)

    def pack_unseen(self) -> None:
        """Pack now, without the queries and the padding that attention would have shown."""
        if self.is_unpacked:
            step = None if torch.compiler.is_compiling() else self._step_in_use()
            if step is None:
                self.pack(Observed())
            else:
                step.close(Observed())

    def pack_abandoned(self) -> None:
        """The same, but only if attention can no longer come. Looking at a cache must not change its results."""
        if self._step_in_use() is None:
            self.pack_unseen()

    def _mismatch(self, store: Store, keys: Tensor, values: Tensor) -> str | None:
        (batch, heads, _, key_dim), value_dim = keys.shape, values.shape[3]
        if (batch, heads, key_dim, value_dim) == (store.row_count, store.heads, store.key_dim, store.value_dim):
            return None
        sizes = (
            ("batch size", store.row_count, batch),
            ("KV head count", store.heads, heads),
            ("key size", store.key_dim, key_dim),
            ("value size", store.value_dim, value_dim),
        )
        name, held, given = next((name, held, given) for name, held, given in sizes if held != given)
        cure = "For other inputs or another model, use a new cache."
        if name == "batch size":
            cure = f"To expand a prefix for beams or samples, call batch_repeat_interleave. {cure}"
        return f"Layer {self.index} of this cache holds {name} {held}, but was given {name} {given}. {cure}"

    def _prepare_for(self, keys: Tensor, values: Tensor) -> Store:
        """A store that these tokens can be appended to, room aside."""
        store = self.store
        mismatch = None if store is None else self._mismatch(store, keys, values)
        if store is None or ((mismatch or store.dtype != keys.dtype) and not self.lengths()[0]):
            self.lazy_initialization(keys, values)
        elif mismatch:
            raise ValueError(mismatch)
        elif store.device != keys.device:  # as after loading a cache for a model that is spread over devices
            self.move(keys.device)
        assert self.store is not None
        dtype = keys.dtype if keys.dtype == values.dtype else torch.promote_types(keys.dtype, values.dtype)
        if self.store.dtype != dtype:  # as after loading a file that was written in another
            length, packed = self.lengths()
            converted = editing.with_tail(self.store, self.store.tail_slots, range(packed, length), dtype)
            self.adopt(converted, length=length, packed=packed, oldest=self.oldest(), ledger=self.ledger)
        return self.store

    def _is_due(self, store: Store, *, length: int, packed: int) -> bool:
        """Whether `pack` has work: tokens to move, or queries to gather for the fit."""
        return store.policy.packable(length) > packed or not (self.is_fitted or self._read_fit_report())

    def ask_for_fit(self) -> None:
        """After tokens have been packed. On a GPU, the answer comes in a later step."""
        if not self.is_fitted and self.store is not None and self.store.row_count and self.store.device.type != "meta":
            self._fit_report = self._fit_report or FitReport(self.store)
            self._read_fit_report()

    def _read_fit_report(self) -> bool:
        outcome = None if self._fit_report is None else self._fit_report.outcome()
        if outcome is not None:
            self._fit_report, self.is_fitted = None, outcome.is_fitted
            self.settings.warn_if_noisy(self.index, outcome.logit_error)
        return self.is_fitted

    def _forget_fit(self) -> None:
        self.is_fitted, self._fit_report = False, None

    # The rest of a transformers layer.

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

    def _read(self, side: int) -> Tensor | None:
        self.pack_abandoned()
        if self.store is None:
            return None
        self.take_writes()
        tokens = operations.read(self.backend, self.store, side, self.shown().start, self.shown().stop)
        self._loans = [loan for loan in self._loans if loan.is_open]
        self._loans.append(Loan(tokens, functools.partial(_write_back, weakref.ref(self), side)))
        return tokens

    def take_writes(self) -> None:
        """Store what has been written into `keys` and `values`."""
        for loan in self._loans:
            loan.collect()

    def rewrite(self, side: int, tokens: Tensor) -> None:
        """Add the tokens again from the first that differs. Packed ones after it are quantized a second time."""
        self.pack_unseen()
        assert self.store is not None
        start, stop = self.shown().start, self.shown().stop
        sides = [operations.read(self.backend, self.store, own, start, stop) for own in (KEYS, VALUES)]
        changed = (sides[side] != tokens).any((0, 1, 3)).nonzero()
        if len(changed):
            sides[side], first = tokens, int(changed[0])
            self._keep_first(start + first)
            self._add(sides[KEYS][:, :, first:], sides[VALUES][:, :, first:])

    def _prepare_to_change(self) -> None:
        """As in DynamicCache, `keys` and `values` that were read before a change are mere copies after it."""
        self.pack_unseen()
        if not torch.compiler.is_compiling() and self._loans:
            self.take_writes()
            for loan in self._loans:
                loan.close()
            self._loans = []

    def _refuse_assignment(self, tokens: Tensor) -> NoReturn:
        raise AttributeError(
            "A TurboQuantCache layer's keys and values cannot be assigned. Write into them, or "
            "use the cache's crop, reorder_cache, batch_select_indices or reset."
        )

    keys = property(lambda self: self._read(KEYS), _refuse_assignment)
    values = property(lambda self: self._read(VALUES), _refuse_assignment)

    def reset(self) -> None:
        self._prepare_to_change()
        self._clear()
        self.path, self.had_gradients = "unused", False

    def require_croppable(self, tokens_to_remove: int) -> None:
        if self.history is not None and int(tokens_to_remove):
            self.pack_unseen()
            length, fewest = self.lengths()[0], self.fewest_kept()
            if cropped_length(length, tokens_to_remove) < fewest:
                raise RuntimeError(
                    f"Layer {self.index} has released the tokens behind its sliding window, so a crop can remove at "
                    f"most {length - fewest}. To go back further, call activate_past_recording() first, on a cache "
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
        if not (self.record_past and length - kept <= CROP_ROOM):  # the queries of rejected drafts are worth keeping
            editing.forget_queries(store)  # they are summed, so those of the tokens that go cannot be taken out
        if kept < packed and not store.policy.packable(kept) and not self.oldest():
            # A fresh cache would have packed nothing yet. The basis and the mean came from tokens that are going.
            tokens = self._decoded(store, start=0, stop=kept)
            self._clear()
            self._add(*tokens)
        else:
            self._crop(store, packed=packed, kept=kept)
            if length - kept > CROP_ROOM:  # after every rejected draft, it would code the same tokens over and over
                self.unpack_cropped_page()

    def unpack_cropped_page(self) -> None:
        """Its mean came partly from tokens that are gone, so those that stay go back to the tail."""
        store, (length, packed) = self.store, self.lengths()
        if store is not None and (rest := packed % store.policy.granule):
            tokens = self._decoded(store, start=packed - rest, stop=length)
            self._crop(store, packed=packed, kept=packed - rest)
            self._add(*tokens)

    def _decoded(self, store: Store, *, start: int, stop: int) -> list[Tensor]:
        return [operations.read(self.backend, store, side, start, stop) for side in (KEYS, VALUES)]

    def _add(self, keys: Tensor, values: Tensor) -> None:
        self._pack(self._append(keys, values).store, Observed())

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.store is not None:
            self.select_rows([row for row in range(self.store.row_count) for _ in range(repeats)])

    def batch_select_indices(self, indices: Any) -> None:
        if self.store is not None:
            self.select_rows(chosen_rows(indices, self.store.row_count))

    def select_rows(self, chosen: list[int]) -> None:
        """The new rows get copies of these rows' exact tokens, and share their pages."""
        self._prepare_to_change()
        if self.store is not None:
            self.ledger.fork(chosen)
            self._select(editing.selected(self.store, sent_to(self.device, chosen, torch.long)))

    def move(self, device: torch.device) -> None:
        self._prepare_to_change()
        if self.store is not None and self.store.device != device:
            length, packed = self.lengths()
            codebook = self.settings.codebook(self.store.plan, device)
            moved = editing.mapped(self.store, lambda tensor: tensor.to(device), codebook)
            self.adopt(moved, length=length, packed=packed, oldest=self.oldest(), ledger=self.ledger)

    def offload(self) -> NoReturn:
        raise NotImplementedError("TurboQuantCache does not offload layers. Lower `bits` to make it smaller.")

    prefetch = offload

    # A store has one owner: every kind of copy gets its own.

    def __copy__(self) -> "PackedLayer":
        twin = type(self).__new__(type(self))
        twin.__setstate__(self.__getstate__())
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> "PackedLayer":
        twin = copy.copy(self)
        twin.settings = copy.deepcopy(self.settings, memo)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        self.pack_unseen()
        self.take_writes()
        state = {
            name: value
            for name, value in vars(self).items()
            if not isinstance(value, Store | Backend | Ledger | weakref.WeakSet)
        }
        if self.store is not None:
            state["contents"] = (self.store.pool, self.store.rows, self.store.policy, self.lengths())
            state["oldest_held"] = self.oldest()
        return state | {"store": None, "_latest_step": None, "_loans": [], "_fit_report": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        contents, oldest = state.pop("contents", None), state.pop("oldest_held", 0)
        if "window" in state:  # its name in earlier pickles
            state["sliding_size"] = state.pop("window")
        self.__dict__.update(state, _earlier_steps=weakref.WeakSet())
        if contents is not None:
            pool, rows, policy, (length, packed) = contents
            store = editing.mapped(Store(pool, rows, policy), Tensor.clone)
            self.adopt(store, length=length, packed=packed, oldest=oldest)


def chosen_rows(indices: Any, row_count: int) -> list[int]:
    """From anything that can index a tensor's first axis."""
    return (
        torch.arange(row_count, device="cpu")[indices.cpu() if isinstance(indices, Tensor) else indices]
        .reshape(-1)
        .tolist()
    )


def _write_back(layer: "weakref.ref[PackedLayer]", side: int, tokens: Tensor) -> None:
    if (alive := layer()) is not None:
        alive.rewrite(side, tokens)
