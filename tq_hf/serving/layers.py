"""Every layer's store in a serving engine, and what the host knows of their rows."""

import torch
from torch import Tensor

from tq_kernels import self_check
from tq_kernels.calls import Attention
from tq_kernels.selection import backend_for_store
from tq_kernels.store import Count, Store
from tq_kernels.tensors import sent_to

from ..cache import editing
from ..cache.fit_report import FitReport
from ..cache.lazy import stand_ins
from ..cache.settings import Settings
from .batch import Batch, BatchStep, Request


class ServedLayers:
    """All layers share one page table. It is written in the forward, and so on the stream that reads it."""

    def __init__(self, settings: Settings, stores: list[Store], query_heads: int) -> None:
        self.settings, self.stores, self.device = settings, stores, stores[0].device
        self.backends = [backend_for_store(settings.backend, store, ragged=True) for store in stores]
        self._pages_by_row: dict[int, list[int]] = {}  # of the rows in use, as the page table has them
        self._scheduled: list[tuple[Request, list[int]]] = []
        self._batch: Batch | None = None
        self._fit_reports: list[FitReport] = []  # one a layer
        self._compile_kernels(query_heads)

    def _compile_kernels(self, query_heads: int) -> None:
        """Now, before a server says that it is ready."""
        for backend, store in zip(self.backends, self.stores, strict=True):
            query = store.rows.exact.new_empty((1, query_heads, 1, store.key_dim))
            self_check.fuses(backend, store, query, Attention(scale=1.0), ragged=True)

    def schedule(self, request: Request, pages: list[int]) -> None:
        """Add a request to the next forward."""
        self._scheduled.append((request, pages))

    def release(self, row: int) -> None:
        self._pages_by_row.pop(row, None)

    def release_all(self) -> None:
        """Also of a forward that failed before it reached the first layer."""
        self._pages_by_row, self._scheduled = {}, []

    def fork(self, sources: list[int], targets: list[int]) -> None:
        """Copy what rows have outside the engine's buffer."""
        if not sources:
            return
        self._pages_by_row |= {row: [] for row in targets}
        source_rows, target_rows = (sent_to(self.device, rows, torch.long) for rows in (sources, targets))
        for store in self.stores:
            for tensor in editing.small_state(store.rows).values():
                tensor[target_rows] = tensor[source_rows]

    def update(self, keys: Tensor, values: Tensor, layer: int) -> tuple[Tensor, Tensor]:
        if self._scheduled:
            self._begin_forward()
        assert self._batch is not None
        step = BatchStep(self._batch, self.backends[layer], self.stores[layer], keys, values)
        return stand_ins(step, keys, values, keys.shape[2], keys.dtype)

    def _begin_forward(self) -> None:
        self._warn_if_noisy()
        scheduled, self._scheduled = self._scheduled, []
        for request, pages in scheduled:
            if request.row not in self._pages_by_row:
                self._start_row(request)
            if pages != self._pages_by_row.get(request.row):
                self._pages_by_row[request.row] = list(pages)
                self.stores[0].rows.page_table[request.row, : len(pages)] = sent_to(self.device, pages, torch.int32)
        self._batch = Batch([request for request, _ in scheduled], self.settings.options.recipe, self.device)

    def _start_row(self, request: Request) -> None:
        row = slice(request.row, request.row + 1)
        for store in self.stores:
            editing.clear(store, row)
            if request.past:  # a made-up request of the engine's sizing probe
                store.count(Count.LENGTH)[row] = request.past
                store.count(Count.PACKED)[row] = store.policy.packable(request.past)

    def _warn_if_noisy(self) -> None:
        if self._batch is not None and self._batch.fits_a_row:
            self._fit_reports = [FitReport(store) for store in self.stores]
        outcomes = [outcome for report in self._fit_reports if (outcome := report.outcome()) is not None]
        if len(outcomes) == len(self._fit_reports):
            self._fit_reports = []
            for layer, outcome in enumerate(outcomes):
                self.settings.warn_if_noisy(layer, outcome.logit_error)
