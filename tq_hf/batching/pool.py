"""The engine's cache, on packed pages."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.generation.continuous_batching.cache import PagedAttentionCache
from transformers.generation.continuous_batching.requests import RequestState
from typing_extensions import override

from tq_kernels.format import page_count
from tq_kernels.progress import reporting
from tq_kernels.tensors import plain_tensors

from ..host.config import longest_request
from .allocators import BLOCKS, ROWS, BlockAllocator, RowAllocator
from .basis import Basis
from .batch import Request
from .layers import ServedLayers
from .layout import Layout
from .shelving import BlockShelf


class PackedPagedCache(PagedAttentionCache):
    max_single_request_tokens: int
    owner_of_waiting: Callable[[str], bytes]  # by a request's id
    shelf: BlockShelf | None = None
    note_reuse: Callable[[str, int], None] | None = None  # is told a request's id, and how many tokens it found
    changes_of_model = 0  # in pauses

    def __init__(
        self,
        layout: Layout,
        config: Any,
        batching: Any,
        device: torch.device,
        context: int,
        basis: dict[int, Basis] | None,
    ) -> None:
        self.layout, self.context = layout, context
        self.blocks, self.rows = BlockAllocator(layout), RowAllocator(layout)
        megabytes = batching.num_sectors * layout.sector_bytes / 1e6
        with plain_tensors(device):
            with reporting(lambda: f"clearing a pool of {megabytes:,.0f} MB"):
                super().__init__(config, batching, device, cached_tensor_meta={}, dtype=layout.dtype)
            self.max_single_request_tokens = (
                min(context, self.max_single_request_tokens) if layout.has_blocks else context
            )
            table_width = page_count(self.max_single_request_tokens) if layout.has_blocks else 0
            self.served = ServedLayers(layout, self.cache_tensor, table_width, basis, config.num_attention_heads)
        self.use_prefix_sharing = layout.shares_prefixes

    @override
    def _create_allocator(self, batching: Any, layer_type: str, *ignored: Any) -> Any:
        """The allocator for a type of layer. Both exist, whichever types the model has."""
        self.cache_allocators |= {ROWS: self.rows, BLOCKS: self.blocks}
        return self.cache_allocators[layer_type]

    @override
    def _max_num_sectors(
        self,
        available_bytes: int,
        probe_static_bytes: int | None,
        bytes_per_cache_token: int,
        pre_lm_head_peak: float,
        read_cost: float,
        lm_head_peak: float,
    ) -> int:
        """The engine expects a batch to read the whole pool at once. We decode part of one layer of one request."""
        context = longest_request(self.config)
        read_cost = self.layout.dense_token_bytes if self.device.type != "cpu" else 0
        beside = self.layout.bytes_beside_a_sector(page_count(context))
        token_bytes = bytes_per_cache_token + beside / self.tokens_per_sector
        sectors_for = functools.partial(super()._max_num_sectors, available_bytes, probe_static_bytes, token_bytes)
        sectors = sectors_for(pre_lm_head_peak, read_cost, lm_head_peak)
        if sectors * self.tokens_per_sector > context:  # no request is as long as the pool
            sectors = sectors_for(pre_lm_head_peak + read_cost * context, 0, lm_head_peak)
        return int(sectors)

    # Room.

    def capacity_in_words(self) -> str:
        pool = f"fit in the compressed pool of {self.cache_tensor.nbytes / 1e6:,.0f} MB"
        room = f"{self.max_tokens_read:,} tokens {pool}, less {self.tokens_per_sector:,} for each request's own"
        if not self.layout.has_blocks:
            room = f"{self.num_sectors:,} requests {pool}"
        return f"{room}. One request can have {self.max_single_request_tokens:,} tokens."

    @override
    def can_store_request_tokens(self, state: Any, request_len: int, dry_run: bool = False) -> bool:
        while not super().can_store_request_tokens(state, request_len, dry_run):
            free_sectors = self.pool.num_free_sectors
            self.pool.try_to_free_sectors()  # those that the other allocator has emptied
            if self.pool.num_free_sectors > free_sectors:
                continue
            if dry_run or not self.blocks.evict_oldest(self.layout.blocks_a_sector):
                return False
        return True

    @override
    def count_storable_requests(self, list_blocks_needed: list[dict[str, int]]) -> int:
        self.pool.try_to_free_sectors()
        return int(super().count_storable_requests(list_blocks_needed))

    @override
    def compute_free_capacity(self, relative: bool = True) -> float:
        """Pages that no request holds count as free, or the scheduler would drop them all to keep its margin."""
        free_bytes = (
            super().compute_free_capacity(False) + len(self.blocks.ledger.cached_blocks) * self.layout.block_bytes
        )
        return float(free_bytes / (self.num_sectors * self.bytes_per_sector if relative else 1))

    @override
    def free_blocks(self, request_id: str, no_cache: bool = False) -> None:
        for row in self.rows.block_table.get(request_id, ()):
            self.served.release(row)
        super().free_blocks(request_id, no_cache)

    @override
    def free_all_requests(self, clear_ledgers: bool = False) -> None:
        self.served.release_all()
        super().free_all_requests(clear_ledgers)

    @override
    def release_memory(self) -> NoReturn:
        raise NotImplementedError("A compressed pool cannot be released during a pause. Stop the manager instead.")

    # Sharing.

    @override
    def search_prefix_match(self, request_id: str, prompt_ids: list[int]) -> int:
        owner = b"%d %b" % (self.changes_of_model, self.owner_of_waiting(request_id))
        tokens = self._resume(request_id, prompt_ids, owner=owner)
        self.blocks.note_prompt(request_id, prompt_ids, owner=owner)
        if self.note_reuse is not None:
            self.note_reuse(request_id, tokens)
        return tokens

    def _resume(self, request_id: str, prompt_ids: list[int], *, owner: bytes) -> int:
        names = self.blocks.names_to_reuse(prompt_ids, owner=owner)
        blocks = self.blocks.take_known(request_id, names)
        if self.shelf is not None:
            self._read_shelved(request_id, names, self.shelf)
        tokens = self.blocks.tokens_in(len(blocks))
        # The row is taken now: later, the prefix's own blocks could be what keeps every sector from being free.
        if not tokens or not self.can_store_request_tokens(RequestState(request_id, [], position_offset=tokens), 0):
            self.free_blocks(request_id)
            return 0
        (row,) = self.rows.block_table[request_id]
        self.served.resume(row, tokens, blocks)
        if self.shelf is not None:  # so that the folder knows that they are in use
            self.shelf.write(names[: len(blocks)], blocks)
        return tokens

    def _read_shelved(self, request_id: str, names: list[bytes], shelf: BlockShelf) -> None:
        """Add the blocks that the folder has to those that the request holds."""
        blocks = self.blocks.block_table[request_id]
        held = len(blocks)
        wanted = held + len(list(itertools.takewhile(shelf.has, names[held:])))
        reach = RequestState(request_id, [], position_offset=self.blocks.tokens_in(wanted) + self.layout.policy.window)
        if wanted == held or not self.blocks.tokens_in(wanted) or not self.can_store_request_tokens(reach, 0):
            return
        while held < wanted and shelf.read(names[held], block=blocks[held], place=held):
            held += 1
        self.blocks.give_back(request_id, kept=held)
        self.blocks.register(request_id, names[:held])

    @override
    def count_new_complete_blocks(self, state: Any, request_len: int) -> dict[str, int]:
        before, after = (self.blocks.final_blocks(state.current_len() + more) for more in (0, request_len))
        return {BLOCKS: after - before} if after > before else {}

    @override
    def mark_complete_blocks(self, state: Any, complete_blocks: dict[str, int]) -> None:
        """Publish a request's final blocks, after a forward that has run to its end."""
        if not complete_blocks:
            return
        (row,), blocks = self.rows.block_table[state.request_id], self.blocks.block_table[state.request_id]
        if blocks[0] not in self.blocks.ledger.block_to_hash:
            self.served.save_sinks(row, blocks)
        names = self.blocks.publish(
            state.request_id, state.initial_tokens + state.generated_tokens, state.current_len()
        )
        if self.shelf is not None and names:
            self.shelf.write(names, blocks)

    @override
    def perform_cache_copy(self, copy_src_and_dst: dict[str, tuple[list[int], list[int]]]) -> None:
        """Fork requests for several return sequences. The engine copies what is in its buffer, and this the rest."""
        super().perform_cache_copy(copy_src_and_dst)
        self.served.fork(*copy_src_and_dst[ROWS])

    # A forward.

    @override
    def extend_read_and_write_indices(
        self, request_id: str, past_length: int, query_length: int, *ignored: Any
    ) -> None:
        """The engine calls this for each request of the next forward, in order."""
        (row,) = self.rows.block_table[request_id]
        request = Request(row, past_length, query_length, shared_end=self.blocks.shared_ends.get(request_id, 0))
        self.served.schedule(request, self.blocks.block_table[request_id])

    @override
    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return self.served.update(keys, values, layer_idx)
