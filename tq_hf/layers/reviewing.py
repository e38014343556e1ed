"""A layer looks at its tokens before it packs them, and changes its widths or its basis if those do not suit them."""

import dataclasses
import math
import random
from abc import abstractmethod
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch

from tq_kernels.backend import Backend
from tq_kernels.calls import Observed
from tq_kernels.format import KEYS, PAGE, VALUES
from tq_kernels.plan import Plan
from tq_kernels.pool import Pool
from tq_kernels.selection import backend_for_store, runs_on
from tq_kernels.store import Rows, Store
from tq_kernels.tensors import plain_tensors
from tq_kernels.torch_backend.fit import best_basis

from ..pages import judging
from ..pages.codebooks import Codebooks
from ..pages.judging import Energies, Findings
from ..pages.ledger import Ledger, columns_of
from ..pages.recoding import history_energy, recoded
from ..pages.reports import Report
from ..spec.layers import SHORT_STEP
from ..spec.shapes import LayerShape
from ..spec.widths import Widths, extra_bits_for, is_even, key_bits, still_suffices
from .stepping import SteppingLayer

# Rounding a token twice doubles its error's variance, so a basis is replaced only if it costs more than that.
_MOST_MISFIT = 2.5
# Over thousands of positions, slow rotary channels trade their energy. In ordinary text that gives a misfit of up to 4.
_LONG_HISTORY, _MOST_LATE_MISFIT = 2048, 6.0
_SAMPLED_PAGES = 8  # of a history, for a new basis
_BLUR = 0.1  # of the logarithm of each energy behind a saved basis


class _Look(NamedTuple):
    findings: Report
    energies: Energies
    rows: list[int]  # for each of the layer's rows, the one that it was then


class ReviewedLayer(SteppingLayer):
    """A long step is judged at once.

    Otherwise a page is judged as soon as its tokens are there. That is `window` steps before it is packed, so a GPU's
    findings come in time with no wait.
    """

    ledger: Ledger
    codebooks: Codebooks
    times_recoded = 0
    fitted_at = 0  # its basis may depend on so many tokens. More than it has, if some of those were cropped
    _is_judged = False  # since it was empty
    _look: _Look | None = None

    @property
    @abstractmethod
    def shape(self) -> LayerShape: ...

    @abstractmethod
    def oldest(self) -> int:
        """The first position that is still held."""

    @abstractmethod
    def _take_pages(self, store: Store, ledger: Ledger) -> None:
        """Hold this store's pool and basis from now on. Its exact tokens are the layer's own."""

    def review(self, observed: Observed, *, length: int, packed: int, new_tokens: int) -> None:
        store, policy = self.store, self.spec.policy
        if policy.granule != PAGE or store is None or store.device.type == "meta" or not store.row_count:
            self.next_review = math.inf  # the paper's recipes mean exactly what they say
            return
        is_long_and_due = new_tokens > SHORT_STEP and policy.packable(length) > packed
        if is_long_and_due or (self._look is None and length >= self.next_review and length > packed):
            with plain_tensors(store.device):
                energies = judging.tail_energies(store, observed, range(packed, length))
                self._look = _Look(Report(judging.findings_of(store, energies)), energies, list(range(store.row_count)))
        if self._look is None:
            return
        (report, energies, rows), self.next_review = self._look, 0
        is_urgent = is_long_and_due or (not self._is_judged and policy.packable(length + 1) > packed)
        if (figures := report.figures(waits=is_urgent)) is not None:
            self._look, self.next_review = None, (length // PAGE + 1) * PAGE
            self._act_on([Findings(*figures[row]) for row in rows], energies, rows)

    def note_fit(self, length: int) -> None:
        self.fitted_at = max(self.fitted_at, length)

    def _act_on(self, findings: list[Findings], energies: Energies, rows: list[int]) -> None:
        assert self.store is not None
        most_misfit = _MOST_LATE_MISFIT if self.lengths()[1] >= _LONG_HISTORY else _MOST_MISFIT
        misfits = [row for row, found in enumerate(findings) if found.misfit > most_misfit]
        state, refitted = self.store.rows, set[int]()
        if misfits:
            energies = self._with_history(Energies(*(tensor[rows] for tensor in energies)))
            state, refitted = self._refitted(energies, misfits, most_misfit)
        self._recode(self._plan_for(findings, is_recoded=bool(refitted)), state, refitted)
        if not self._is_judged:
            self._is_judged = True
            self.notices.note_widths(self.spec, self.shape)

    def _plan_for(self, findings: list[Findings], *, is_recoded: bool) -> Plan:
        """The plan that these findings call for, which never has fewer bits.

        The spec remembers them, even after a crop.
        """
        assert self.store is not None
        spec, error = self.spec, max(found.logit_error for found in findings)
        if not spec.options.may_widen or spec.has_final_widths or not error:
            return self.store.plan
        shares = [found.top_share for found in findings if not math.isnan(found.top_share)]
        widths = spec.widths or Widths(has_even_keys=not self.lengths()[1] and is_even(max(shares, default=1.0)))
        is_first = spec.widths is None and not self.lengths()[1]
        if is_first or is_recoded or not still_suffices(widths.extra_bits, error):
            widths = widths._replace(extra_bits=max(widths.extra_bits, extra_bits_for(error)))
        return self.store.plan if widths == spec.widths else self._plan_with(widths)

    def _plan_with(self, widths: Widths) -> Plan:
        assert self.store is not None
        self.spec = dataclasses.replace(self.spec, widths=widths)
        plan = self.spec.plan(self.shape._replace(plan=None))
        is_wider = widths.extra_bits and key_bits(plan) > key_bits(self.store.plan)
        is_free = widths.has_even_keys and not self.lengths()[1] and not self.spec.is_widened(self.shape)
        return plan if is_wider or is_free else self.store.plan

    def take_widths(self, widths: Widths) -> None:
        """The model's, which an empty layer has only now learned."""
        if self.store is None:
            self.spec = dataclasses.replace(self.spec, widths=widths)
        else:
            self._recode(self._plan_with(widths), self.store.rows)

    def _with_history(self, energies: Energies) -> Energies:
        """The old tokens count as much as the new, so that one basis serves both."""
        assert self.store is not None
        packed = self.lengths()[1]
        if not (pages := judging.spread_pages(columns_of(range(self.oldest(), packed)), _SAMPLED_PAGES)):
            return energies
        with plain_tensors(self.store.device):
            history = history_energy(self.backend, self.store, pages, packed=packed)
            return energies._replace(channels=(history + energies.channels) / 2)

    def _refitted(self, energies: Energies, candidates: Sequence[int], least_gain: float) -> tuple[Rows, set[int]]:
        """The rows' state with a new basis for each side of these that would gain so much, and which rows those are."""
        store, refitted = self.store, set()
        assert store is not None
        with plain_tensors(store.device):
            copied = ("order", "stretch", "query_squares", "query_counts")
            rows = store.rows._replace(**{name: getattr(store.rows, name).clone() for name in copied})
            for side in (KEYS, VALUES):
                best = best_basis(*energies.of_side(store, side), store.policy)
                gains = judging.misfit(store, energies, side, best).tolist()
                for row in [row for row in candidates if gains[row] >= least_gain]:
                    rows.order[row, :, store.channels(side)] = best.order[row]
                    rows.stretch[row, :, store.channels(side)] = best.stretch[row]
                    rows.query_squares[row] = energies.queries[row] * energies.query_counts[row, :, None]
                    rows.query_counts[row] = energies.query_counts[row]
                    refitted.add(row)
        return rows, refitted

    def _recode(self, plan: Plan, rows: Rows, refitted: Collection[int] = ()) -> None:
        """rows: the state of the rows, in which the refitted ones have a new basis."""
        store, (length, packed) = self.store, self.lengths()
        assert store is not None
        if plan == store.plan and not refitted:
            return
        chosen = sorted(refitted) if plan == store.plan else range(store.row_count)
        with plain_tensors(store.device):
            target = Store(Pool.empty(self.codebooks.of(plan, store.device)), rows, store.policy)
            backend, held = self._backend_for(target), range(self.oldest(), packed)
            pool, ledger = recoded(backend, store, self.ledger, target, rows=chosen, held=held)
        self._take_pages(Store(pool, rows, store.policy), ledger)
        self.times_recoded += packed > 0
        if refitted:
            self.fitted_at = length

    def _backend_for(self, store: Store) -> Backend:
        name = self.spec.backend if runs_on(self.spec.backend, store.device) else "auto"  # as while parked
        return backend_for_store(name, store)

    def refit_to_what_is_held(self) -> None:
        """Fit the basis afresh for a file, whose basis must not remember cropped tokens.

        The new one has a random part, since anyone with the model could repeat a fixed choice for each guess at the
        cropped text, and compare. It heeds no queries, as theirs were summed with the others.
        """
        store, (_, packed) = self.store, self.lengths()
        if store is None or not (columns := columns_of(range(self.oldest(), packed))):
            return
        chance = random.SystemRandom()
        with plain_tensors(store.device):
            pages = sorted(chance.sample(columns, min(len(columns), _SAMPLED_PAGES)))
            energy = history_energy(self.backend, store, pages, packed=packed)
            generator = torch.Generator().manual_seed(chance.getrandbits(63))
            blur = torch.randn(energy.shape, generator=generator, device="cpu").mul(_BLUR).exp().to(store.device)
            no_queries = map(torch.zeros_like, (store.rows.query_squares, store.rows.query_counts))
            energies = Energies(energy * blur, *no_queries)
        self._recode(store.plan, *self._refitted(energies, range(store.row_count), least_gain=0))

    def _forget_reviews(self) -> None:
        """When tokens go, findings that are on their way no longer hold."""
        self._look, self.next_review = None, PAGE

    def _select_in_review(self, chosen: list[int]) -> None:
        """Findings that are on their way follow their rows."""
        if self._look is not None:
            self._look = self._look._replace(rows=[self._look.rows[row] for row in chosen])
