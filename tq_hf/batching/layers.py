"""Every layer's store in a serving engine, and what the host knows of their rows."""

import torch
from torch import Tensor

from tq_kernels import self_check
from tq_kernels.calls import Attention
from tq_kernels.format import PAGE
from tq_kernels.selection import backend_for_store
from tq_kernels.store import Count, Store
from tq_kernels.tensors import sent_to

from ..attention.stand_ins import stand_ins
from ..notices import Notices
from ..pages.reports import FitReport
from ..pages.rows import clear_rows, small_state
from .basis import Basis
from .batch import Batch, PackedStep, Request, ServedStep
from .exact import ExactStep, ExactStore
from .layout import Layout


class ServedLayers:
    """Layers whose pages are in blocks share one page table. With a `basis`, no row is fitted."""

    def __init__(
        self, layout: Layout, buffer: Tensor, table_width: int, basis: dict[int, Basis] | None, query_heads: int
    ) -> None:
        self.layout, self.basis, self.device = layout, basis, buffer.device
        self.notices = Notices(len(layout.spec.packed_layers))
        for spec in layout.spec.packed_layers:
            self.notices.note_widths(spec, layout.layers[spec.index].shape)
        self.blocks, self.sectors = buffer.view(-1, layout.block_bytes), buffer.view(-1, layout.sector_bytes)
        self.page_table = torch.full((len(self.sectors), table_width), -1, dtype=torch.int32, device=self.device)
        stores = {layer: layout.store(layer, buffer, self.page_table) for layer in range(len(layout.layers))}
        self.stores = {layer: store for layer, store in stores.items() if isinstance(store, Store)}
        self.exact_stores = {layer: store for layer, store in stores.items() if isinstance(store, ExactStore)}
        self.backends = {
            layer: backend_for_store(layout.spec.backend, store, ragged=True) for layer, store in self.stores.items()
        }
        self._resumed: dict[int, int] = {}  # by row: how many tokens it started with
        self._pages_by_row: dict[int, list[int]] = {}  # of the rows in use, as the page table has them
        self._scheduled: list[tuple[Request, list[int]]] = []
        self._batch: Batch | None = None
        self._fit_reports: dict[int, FitReport] = {}  # by layer
        self._compile_kernels(query_heads)

    def _compile_kernels(self, query_heads: int) -> None:
        """Now, before a server says that it is ready."""
        for layer, store in self.stores.items():
            for tokens in (1, PAGE):  # a step, and a prompt's chunk
                query = store.rows.exact.new_empty((1, query_heads, tokens, store.key_dim))
                self_check.fuses(self.backends[layer], store, query, Attention(scale=1.0), longest=tokens)

    def schedule(self, request: Request, blocks: list[int]) -> None:
        """Add a request to the next forward. One that is about to fork may have no tokens in it."""
        if request.tokens:
            self._scheduled.append((request, blocks))

    def release(self, row: int) -> None:
        self._pages_by_row.pop(row, None)

    def release_all(self) -> None:
        """Forget all rows, and any forward that failed before it reached the first layer."""
        self._pages_by_row, self._scheduled = {}, []

    def fork(self, sources: list[int], targets: list[int]) -> None:
        """Copy what rows have outside the engine's buffer."""
        self._pages_by_row |= {
            target: [] for row, target in zip(sources, targets, strict=True) if row in self._pages_by_row
        }
        self._resumed |= {target: self._resumed.get(row, 0) for row, target in zip(sources, targets, strict=True)}
        source_rows, target_rows = (sent_to(self.device, rows, torch.long) for rows in (sources, targets))
        for store in self.stores.values():
            for tensor in small_state(store.rows).values():
                tensor[target_rows] = tensor[source_rows]

    def _sinks(self, row: int) -> list[Tensor]:
        """Each layer's, as bytes."""
        return [store.rows.exact[row, : store.sink_slots].view(-1).view(torch.uint8) for store in self.stores.values()]

    def save_sinks(self, row: int, blocks: list[int]) -> None:
        if self.layout.sink_blocks:
            sinks = torch.cat(self._sinks(row))
            for block, part in zip(blocks, sinks.split(self.layout.block_bytes), strict=False):
                self.blocks[block, : len(part)] = part

    def resume(self, row: int, tokens: int, blocks: list[int]) -> None:
        """Start a row with so many tokens, which are all in these blocks."""
        self._start_row(row, length=tokens, is_resumed=True)
        if not self.layout.sink_blocks:
            return
        sinks, saved = self._sinks(row), torch.cat([self.blocks[block] for block in blocks[: self.layout.sink_blocks]])
        sizes = [len(layer_sinks) for layer_sinks in sinks]
        for store, layer_sinks, part in zip(self.stores.values(), sinks, saved[: sum(sizes)].split(sizes), strict=True):
            layer_sinks.copy_(part)
            store.rows.sink_positions[row] = torch.arange(store.sink_slots, device=self.device)
            store.count(Count.SINKS)[row] = store.sink_slots

    def update(self, keys: Tensor, values: Tensor, layer: int) -> tuple[Tensor, Tensor]:
        if self._scheduled:
            self._begin_forward()
        assert self._batch is not None
        sliding_size = self.layout.layers[layer].sliding_size
        if layer in self.stores:
            step: ServedStep = PackedStep(
                self._batch, keys, values, sliding_size, self.backends[layer], self.stores[layer]
            )
        else:
            step = ExactStep(self._batch, keys, values, sliding_size, self.exact_stores[layer])
        return stand_ins(step, keys, values, keys.shape[2], keys.dtype)

    def _begin_forward(self) -> None:
        self._warn_if_noisy()
        scheduled, self._scheduled = self._scheduled, []
        for request, blocks in scheduled:
            pages = blocks[self.layout.sink_blocks :]
            if request.row not in self._pages_by_row:
                self._start_row(request.row, length=request.past, is_resumed=False)
                if request.past:  # a made-up request of the engine's sizing probe, whose history must not be NaN
                    self.blocks.index_fill_(0, sent_to(self.device, blocks, torch.long), 0)
                    self.sectors[request.row] = 0
            if pages != self._pages_by_row[request.row]:
                self._pages_by_row[request.row] = pages
                self.page_table[request.row, : len(pages)] = sent_to(self.device, pages, torch.int32)
        requests = [request._replace(resumed=self._resumed[request.row]) for request, _ in scheduled]
        self._batch = Batch(requests, self.layout.spec.options.recipe, self.device, has_basis=self.basis is not None)

    def _start_row(self, row: int, *, length: int, is_resumed: bool) -> None:
        self._pages_by_row[row], self._resumed[row] = [], length if is_resumed else 0
        for layer, store in self.stores.items():
            clear_rows(store, slice(row, row + 1))
            store.count(Count.LENGTH)[row] = length
            store.count(Count.PACKED)[row] = length if is_resumed else store.policy.packable(length)
            if self.basis is not None:
                store.count(Count.FITTED)[row] = 1
                for name, tensor in self.basis[layer].items():
                    getattr(store.rows, name)[row] = tensor[0]

    def _warn_if_noisy(self) -> None:
        if self._batch is not None and self._batch.fits_a_row and self.layout.spec.options.ceilings.key_bits:
            self._fit_reports = {layer: FitReport(store) for layer, store in self.stores.items()}
        for layer, report in list(self._fit_reports.items()):
            if (outcome := report.outcome()) is not None:
                del self._fit_reports[layer]
                self.notices.warn_if_noisy(layer, outcome.logit_error)
