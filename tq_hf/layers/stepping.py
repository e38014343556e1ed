"""A token's way through a packed layer: `update`, attention, and `pack` if that is due."""

import weakref
from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicLayer

from tq_kernels.backend import Backend
from tq_kernels.calls import Observed
from tq_kernels.format import KEYS, PAGE, VALUES, packable
from tq_kernels.store import Store

from ..attention.stand_ins import stand_ins
from ..attention.step import LayerStep
from ..notices import Notices
from ..pages.reports import FitReport
from ..spec.layers import CROP_ROOM, LayerSpec
from .write_back import Loan

_NO_GRADIENTS = (
    "TurboQuantCache holds earlier tokens as constants, so gradients reach only the tokens of the current forward. "
    "To train cached keys or values, as in prefix tuning, use DynamicCache. For inference, use torch.no_grad()."
)


def is_being_captured(tensor: Tensor) -> bool:
    """Whether work on this tensor's device now goes into a CUDA graph."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def can_wait(tensor: Tensor | None) -> bool:
    """Whether the host may read from this tensor's device now."""
    if torch.compiler.is_compiling():
        return False
    return tensor is None or not is_being_captured(tensor)


class SteppingLayer(DynamicLayer):
    """A step whose attention never comes is packed by `pack_unseen`."""

    backend: Backend
    store: Store | None = None
    path = "unused"
    is_due = False  # between an `update` and its `pack`
    is_fitted = False  # whether every row is known to be
    next_review: float = PAGE  # the length from which `review` has work
    had_gradients = False
    has_linear_projection: bool | None = None  # from its latent to keys and values, once that has been tried
    real_tokens: Tensor | None = None  # bool [rows, length], of the forward that is running
    _fit_report: FitReport | None = None
    _latest_step: "weakref.ref[LayerStep] | None" = None

    def __init__(self, spec: LayerSpec, notices: Notices) -> None:
        """DynamicLayer's is not called, since it assigns `keys`."""
        self.spec, self.notices = spec, notices
        self.is_sliding = spec.sliding_size is not None
        self._earlier_steps: weakref.WeakSet[LayerStep] = weakref.WeakSet()  # whose stand-ins outlived their step
        self._loans: list[Loan] = []  # of `keys` and `values`

    @abstractmethod
    def lengths(self) -> tuple[int, int]:
        """How many tokens each row has seen, and how many of those are packed."""

    @abstractmethod
    def prepare_for(self, keys: Tensor, values: Tensor) -> None:
        """Have a store that these tokens can be appended to, room aside."""

    @abstractmethod
    def review(self, observed: Observed, *, length: int, packed: int, new_tokens: int) -> None:
        """Judge the basis and the widths by the tail, before any of it is packed."""

    @abstractmethod
    def note_fit(self, length: int) -> None:
        """A row may be about to fit its basis on so many tokens."""

    @abstractmethod
    def _append(self, keys: Tensor, values: Tensor, *, is_traced: bool) -> LayerStep: ...

    @abstractmethod
    def _pack(self, store: Store, observed: Observed) -> None: ...

    @abstractmethod
    def _store_to_outlast_packing(self, store: Store) -> Store:
        """A store that keeps the present tokens, for a step that sees some which are about to be released."""

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        is_traced = torch.compiler.is_compiling()
        if is_traced and not self.is_compileable:
            return _update_outside_graph(self, key_states, value_states)
        step = self.begin_step(key_states, value_states, is_traced=is_traced)
        if self.spec.needs_plain_tensors:
            return step.dense(KEYS), step.dense(VALUES)
        return stand_ins(step, key_states, value_states, step.stop - step.start, step.store.dtype)

    def begin_step(self, keys: Tensor, values: Tensor, *, is_traced: bool = False) -> LayerStep:
        if self.is_due or (not is_traced and self._loans):
            self._prepare_to_change()
        if not _takes(self.store, keys, values, in_any_dtype=is_traced):
            self.prepare_for(keys, values)
        step = self._append(keys, values, is_traced=is_traced)
        self.is_due = step.is_due
        if not is_traced:
            if self.had_gradients and torch.is_grad_enabled():
                self.notices.warn_once(_NO_GRADIENTS)
            self.had_gradients = self.had_gradients or keys.requires_grad or values.requires_grad
            if (earlier := self._step_in_use()) is not None:
                earlier.is_stale = True
                self._earlier_steps.add(earlier)
            self._latest_step = weakref.ref(step)
        return step

    def _has_work(self, *, length: int, packed: int) -> bool:
        """Whether `pack` has tokens to move or to review, or queries to gather for the fit."""
        policy = self.spec.policy
        has_tokens_due = packable(length, policy.window, policy.granule) > packed
        return has_tokens_due or length >= self.next_review or not (self.is_fitted or self._read_fit_report())

    def pack(self, observed: Observed, *, new_tokens: int = 0) -> Store | None:
        if not self.is_due or self.store is None:
            return None
        self.is_due = False
        if can_wait(self.store.rows.counts):
            observed, (length, packed) = self._with_known_padding(observed), self.lengths()
            self.review(observed, length=length, packed=packed, new_tokens=new_tokens)
            if self.spec.policy.packable(length) > packed and not self._read_fit_report():
                self.note_fit(length)
        # Layers that share this one's tokens attend to them as they are then held, if they still are.
        sees_released = new_tokens > CROP_ROOM and self.spec.history is not None
        outlasting = self._store_to_outlast_packing(self.store) if sees_released else None
        self._pack(self.store, observed)
        return outlasting or self.store

    def _with_known_padding(self, observed: Observed) -> Observed:
        real, self.real_tokens = self.real_tokens, None
        if real is None or self.store is None or observed.real is not None or observed.query is not None:
            return observed
        is_this_steps = real.shape == (self.store.row_count, self.lengths()[0])
        return observed._replace(real=real.to(self.store.device), real_start=0) if is_this_steps else observed

    def pack_unseen(self) -> None:
        """Pack now, without the queries and the padding that attention would have shown."""
        if self.is_due:
            step = None if torch.compiler.is_compiling() else self._step_in_use()
            if step is None:
                self.pack(Observed())
            else:
                step.close(Observed())

    def pack_abandoned(self) -> None:
        """Pack now if attention can no longer come. Looking at a cache must not change its results."""
        if self._step_in_use() is None:
            self.pack_unseen()

    def _step_in_use(self) -> LayerStep | None:
        """The latest step, while someone holds its stand-ins."""
        return None if self._latest_step is None else self._latest_step()

    def take_writes(self) -> None:
        """Store what has been written into `keys` and `values`."""
        for loan in self._loans:
            loan.collect()

    def _prepare_to_change(self) -> None:
        """Pack what is due, and take back what was lent.

        As in DynamicCache, `keys` and `values` that were read before a change are mere copies after it.
        """
        self.pack_unseen()
        if not torch.compiler.is_compiling() and self._loans:
            self.take_writes()
            for loan in self._loans:
                loan.close()
            self._loans = []

    def ask_for_fit(self) -> None:
        """Ask whether every row is fitted, after tokens have been packed.

        On a GPU, the answer comes in a later step.
        """
        if not self.is_fitted and self.store is not None and self.store.row_count and self.store.device.type != "meta":
            self._fit_report = self._fit_report or FitReport(self.store)
            self._read_fit_report()

    def _read_fit_report(self) -> bool:
        outcome = None if self._fit_report is None else self._fit_report.outcome()
        if outcome is not None:
            self._fit_report, self.is_fitted = None, outcome.is_fitted
            if self.spec.options.ceilings.key_bits:
                self.notices.warn_if_noisy(self.spec.index, outcome.logit_error)
        return self.is_fitted

    def _forget_fit(self) -> None:
        self.is_fitted, self._fit_report = False, None


def _takes(store: Store | None, keys: Tensor, values: Tensor, *, in_any_dtype: bool) -> bool:
    if store is None or keys.dim() != 4:
        return False
    lead = (store.row_count, store.heads, keys.shape[2])
    has_its_shape = keys.shape == (*lead, store.key_dim) and values.shape == (*lead, store.value_dim)
    return (
        has_its_shape and keys.device == values.device == store.device and (in_any_dtype or keys.dtype == store.dtype)
    )


@torch.compiler.disable(
    reason="A growing TurboQuantCache cannot be part of a graph. Set max_cache_len to fix its size."
)
def _update_outside_graph(layer: SteppingLayer, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    step = layer.begin_step(keys, values)
    return step.dense(KEYS), step.dense(VALUES)
