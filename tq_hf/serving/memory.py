"""A serving engine's one buffer, seen as a store for each layer.

The buffer is a run of sectors. A sector holds either several slabs, each a page of every layer, or one
request's exact tokens for every layer. So short and long requests draw on the same memory.
"""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from tq_kernels.format import KEYS, VALUES, divide_up, page_count, round_up
from tq_kernels.plan import Plan
from tq_kernels.pool import Pool
from tq_kernels.store import Rows, Store

from ..cache.settings import Settings
from ..memory import held_bytes

_ALIGNMENT = 128  # bytes


class LayerShape(NamedTuple):
    heads: int
    key_dim: int
    value_dim: int


class Layout:
    def __init__(self, settings: Settings, shapes: list[LayerShape], dtype: torch.dtype, shares_prefixes: bool) -> None:
        self.settings, self.dtype, self.shares_prefixes = settings, dtype, shares_prefixes
        self.policy, self.sink_slots = settings.options.recipe.policy, settings.options.recipe.sinks
        self.tail_slots = self.policy.window + self.policy.granule
        self.plans = [settings.options.plan(index, *shape) for index, shape in enumerate(shapes)]
        by_layer = [shape.heads * (shape.key_dim + shape.value_dim) * dtype.itemsize for shape in shapes]
        self.uncompressed_token_bytes, self.dense_token_bytes = sum(by_layer), max(by_layer)  # all layers, and one
        page_bytes = [2 * plan.page_words for plan in self.plans]
        exact_bytes = [self._exact_shape(plan).numel() * dtype.itemsize for plan in self.plans]
        self.page_offsets, pages_end = _offsets(page_bytes)
        self.exact_offsets, exact_end = _offsets(exact_bytes)
        # A sector is a whole number of slabs, so either the slabs or the exact tokens get padding: the less.
        fewer, more = max(1, exact_end // pages_end), divide_up(exact_end, pages_end)
        self.slabs_a_sector = fewer if exact_end <= 1.05 * fewer * pages_end else more
        self.slab_bytes = round_up(max(pages_end, divide_up(exact_end, self.slabs_a_sector)), _ALIGNMENT)
        self.sector_bytes = self.slab_bytes * self.slabs_a_sector
        sink_bytes = self.sink_slots * self.uncompressed_token_bytes
        self.sink_slabs = divide_up(sink_bytes, self.slab_bytes) if shares_prefixes else 0

    def slabs_for(self, tokens: int) -> int:
        pages = page_count(self.policy.packable(tokens))
        return self.sink_slabs + pages if pages else 0

    def sectors_for(self, tokens: int) -> int:
        """That one request takes."""
        return 1 + divide_up(self.slabs_for(tokens), self.slabs_a_sector)

    def _exact_shape(self, plan: Plan) -> torch.Size:
        channels = plan.codec(KEYS).dim + plan.codec(VALUES).dim
        return torch.Size((self.sink_slots + self.tail_slots, len(plan.blocks) // 2, channels))

    def _small_state(self, plan: Plan, page_table: Tensor) -> Rows:
        rows = Rows.empty(plan, page_table, sink_slots=0, tail_slots=0, dtype=self.dtype)
        return rows._replace(sink_positions=page_table.new_full((len(page_table), self.sink_slots), -1))

    def bytes_beside_a_sector(self, table_width: int) -> int:
        """Any sector can be a row, so each has a row's counts, bases and page table outside the buffer."""
        table = torch.zeros((1, table_width), dtype=torch.int32, device="meta")
        return held_bytes([self._small_state(plan, table) for plan in self.plans])

    def stores(self, buffer: Tensor, table_width: int) -> list[Store]:
        """Page i is slab i of the buffer, and row i is sector i. All layers share one page table."""
        slabs, sectors = buffer.view(-1, self.slab_bytes), buffer.view(-1, self.sector_bytes)
        table = torch.full((len(sectors), table_width), -1, dtype=torch.int32, device=buffer.device)
        stores = []
        for plan, page_offset, exact_offset in zip(self.plans, self.page_offsets, self.exact_offsets, strict=True):
            pages = slabs.narrow(1, page_offset, 2 * plan.page_words).view(torch.int16)
            shape = self._exact_shape(plan)
            exact = sectors.narrow(1, exact_offset, shape.numel() * self.dtype.itemsize).view(self.dtype)
            rows = self._small_state(plan, table)._replace(exact=exact.unflatten(1, shape))
            stores.append(Store(Pool(self.settings.codebook(plan, buffer.device), pages), rows, self.policy))
        return stores


def _offsets(sizes: list[int]) -> tuple[list[int], int]:
    *offsets, end = itertools.accumulate((round_up(size, _ALIGNMENT) for size in sizes), initial=0)
    return offsets, end
