"""A serving engine's one buffer, seen as a store for each layer.

The buffer is a run of sectors. A sector holds either several blocks, each a page of every layer that keeps its whole
history, or one request's row: its exact tokens for every layer, and then its sliding layers' rings of pages. So short
and long requests draw on the same memory.
"""

import dataclasses
import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from tq_kernels.format import PAGE, divide_up, page_count, round_up
from tq_kernels.plan import Plan
from tq_kernels.pool import Pool
from tq_kernels.store import Policy, Rows, Store

from ..cache.spec import CacheSpec
from ..memory import held_bytes
from ..pages.codebooks import Codebooks
from ..spec.layers import Kind, LayerSpec
from ..spec.options import Options
from ..spec.shapes import LayerShape
from .exact import ExactStore

_ALIGNMENT = 128  # bytes


class ServedLayer(NamedTuple):
    shape: LayerShape
    sliding_size: int | None
    plan: Plan | None  # None if its pages are exact
    policy: Policy
    sink_slots: int
    ring_pages: int | None  # None if its pages are in blocks

    @classmethod
    def of(cls, spec: LayerSpec, shape: LayerShape) -> "ServedLayer":
        if spec.kind is Kind.SKIPPED:
            return cls(shape, spec.sliding_size, plan=None, policy=spec.policy, sink_slots=0, ring_pages=None)
        if spec.kind is Kind.PACKED:
            ring = None if spec.history is None else spec.ring_pages
            return cls(shape, spec.sliding_size, spec.plan(shape), spec.policy, spec.options.recipe.sinks, ring)
        # An exact sliding layer is all tail: its ring has no pages, so what is due is dropped, and any plan will do.
        all_tail = dataclasses.replace(spec, options=Options.checked(bits=8, window=spec.sliding_size))
        policy = all_tail.policy._replace(is_ring=1)
        return cls(shape, spec.sliding_size, all_tail.plan(shape), policy, sink_slots=0, ring_pages=0)

    @property
    def exact_slots(self) -> int:
        return self.sink_slots + self.policy.window + self.policy.granule

    @property
    def page_bytes(self) -> int:
        return PAGE * self.shape.token_bytes if self.plan is None else 2 * self.plan.page_words


class Layout:
    def __init__(self, spec: CacheSpec, shapes: list[LayerShape], dtype: torch.dtype, *, shares: bool) -> None:
        layers = [ServedLayer.of(layer_spec, shape) for layer_spec, shape in zip(spec.layers, shapes, strict=True)]
        self.spec, self.layers, self.dtype, self.codebooks = spec, layers, dtype, Codebooks(spec.options.seed)
        self.policy, self.sink_slots = spec.options.recipe.policy, spec.options.recipe.sinks
        self.has_blocks = any(layer.ring_pages is None for layer in layers)
        self.shares_prefixes = shares
        by_layer = [layer.shape.token_bytes for layer in layers]
        self.uncompressed_token_bytes, self.dense_token_bytes = sum(by_layer), max(by_layer)  # all layers, and one
        self._exact_offsets, exact_end = _offsets([layer.exact_slots * layer.shape.token_bytes for layer in layers])
        self._block_offsets, block_end = _offsets(
            [layer.page_bytes if layer.ring_pages is None else 0 for layer in layers]
        )
        self._ring_offsets, ring_end = _offsets([layer.page_bytes if layer.ring_pages else 0 for layer in layers])

        # A row is a run of equal places: the first ones hold its exact tokens, and each other a page of every ring.
        self._first_ring_place = divide_up(exact_end, ring_end) if ring_end else 1
        self._places = self._first_ring_place + max(layer.ring_pages or 0 for layer in layers)
        row_bytes = self._places * ring_end or exact_end
        block_end = block_end or row_bytes
        # A sector is a whole number of blocks, so either the blocks or the row get padding: the less.
        fewer, more = max(1, row_bytes // block_end), divide_up(row_bytes, block_end)
        self.blocks_a_sector = fewer if row_bytes <= 1.05 * fewer * block_end else more
        self.block_bytes = round_up(
            max(block_end, divide_up(row_bytes, self.blocks_a_sector)), _ALIGNMENT * self._places
        )
        self.sector_bytes = self.block_bytes * self.blocks_a_sector
        self._sink_bytes = sum(layer.sink_slots * layer.shape.token_bytes for layer in layers)
        self.sink_blocks = divide_up(self._sink_bytes, self.block_bytes) if self.shares_prefixes else 0

    def filled_ranges(self, place: int) -> list[slice]:
        """The bytes in use of the block at this place among a request's.

        Its other bytes may be left from anyone's tokens.
        """
        if place < self.sink_blocks:
            return [slice(0, min(self.block_bytes, self._sink_bytes - place * self.block_bytes))]
        return [
            slice(start, start + layer.page_bytes)
            for start, layer in zip(self._block_offsets, self.layers, strict=True)
        ]

    def blocks_for(self, tokens: int) -> int:
        pages = page_count(self.policy.packable(tokens)) if self.has_blocks else 0
        return self.sink_blocks + pages if pages else 0

    def sectors_for(self, tokens: int) -> int:
        """How many sectors a request of so many tokens takes."""
        return 1 + divide_up(self.blocks_for(tokens), self.blocks_a_sector)

    def _small_state(self, plan: Plan, sink_slots: int, page_table: Tensor) -> Rows:
        rows = Rows.empty(plan, page_table, sink_slots=0, tail_slots=0, dtype=self.dtype)
        return rows._replace(sink_positions=page_table.new_full((len(page_table), sink_slots), -1))

    def bytes_beside_a_sector(self, table_width: int) -> int:
        """Any sector can be a row, so each has a row's counts, bases and page tables outside the buffer."""
        table = torch.zeros((1, table_width), dtype=torch.int32, device="meta")
        states = [self._small_state(layer.plan, layer.sink_slots, table) for layer in self.layers if layer.plan]
        return held_bytes([table, states]) + table.itemsize * sum(layer.ring_pages or 0 for layer in self.layers)

    def store(self, index: int, buffer: Tensor, page_table: Tensor) -> Store | ExactStore:
        """Row i is sector i. The page table names blocks; a ring has a table of its own, which never changes."""
        layer, sectors = self.layers[index], buffer.view(-1, self.sector_bytes)
        token_shape = (layer.shape.heads, layer.shape.key_dim + layer.shape.value_dim)
        exact = sectors.narrow(1, self._exact_offsets[index], layer.exact_slots * layer.shape.token_bytes)
        exact = exact.view(self.dtype).unflatten(1, (-1, *token_shape))
        if layer.ring_pages is None:
            pages = buffer.view(-1, self.block_bytes).narrow(1, self._block_offsets[index], layer.page_bytes)
        else:
            places = torch.arange(len(sectors) * self._places, dtype=torch.int32, device=buffer.device)
            page_table = places.view(-1, self._places)[:, self._first_ring_place :][:, : layer.ring_pages].clone()
            pages = buffer.new_empty((0, layer.page_bytes))
            if layer.ring_pages:
                pages = buffer.view(len(places), -1).narrow(1, self._ring_offsets[index], layer.page_bytes)
        if layer.plan is None:
            return ExactStore(
                pages.view(self.dtype).unflatten(1, (PAGE, *token_shape)), exact, page_table, layer.policy
            )
        rows = self._small_state(layer.plan, layer.sink_slots, page_table)._replace(exact=exact)
        return Store(Pool(self.codebooks.of(layer.plan, buffer.device), pages.view(torch.int16)), rows, layer.policy)


def _offsets(sizes: list[int]) -> tuple[list[int], int]:
    *offsets, end = itertools.accumulate((round_up(size, _ALIGNMENT) for size in sizes), initial=0)
    return offsets, end
