"""The engine's books for our buffer: who holds each block and each row, and which blocks hold a known prefix."""

import hashlib
import itertools
from array import array
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from transformers.generation.continuous_batching.cache_allocators.full_attention import FullAttentionCacheAllocator
from typing_extensions import override

from tq_kernels.format import PAGE, page_count

from .layout import Layout

# The engine keeps its books under these two names. A request's row is, in effect, a sliding window.
BLOCKS, ROWS = "full_attention", "sliding_attention"


class _Allocator(FullAttentionCacheAllocator):
    """Hands out the engine's blocks. The kernels read them, so it builds no indices."""

    supports_block_table = False

    def __init__(self, index: int, layout: Layout, block_bytes: int, shares: bool) -> None:
        self.layout = layout
        self._before_cache_tensor_init(index, [0], PAGE, block_bytes, allow_block_sharing=shares)

    @override
    def register_cache_tensor(self, bytes_per_sector: int, non_trash_bytes: int, buffer: Tensor, pool: Any) -> None:
        self._copy_view = buffer.view(-1, self.bytes_per_block)
        self._after_cache_tensor_init(non_trash_bytes, bytes_per_sector, buffer, pool)


class RowAllocator(_Allocator):
    layer_type = ROWS

    def __init__(self, layout: Layout) -> None:
        super().__init__(1, layout, layout.sector_bytes, shares=False)

    @override
    def _compute_blocks_needed(self, allocated_blocks: int, past_length: int, query_length: int) -> int:
        return 1 - allocated_blocks


class BlockAllocator(_Allocator):
    """A request's blocks are `layout.sink_blocks` for a copy of its sinks, and then one for each page.

    The sinks are not in the pages, and the row that has them is gone when its request is. The copy lives as long as the
    first page does.
    """

    def __init__(self, layout: Layout) -> None:
        super().__init__(0, layout, layout.block_bytes, shares=layout.shares_prefixes)
        self.shared_ends: dict[str, int] = {}  # by request: how many of its prompt's tokens a repeat could take over
        self._owners: dict[str, bytes] = {}  # by request. A fork has none, and publishes nothing

    @override
    def _compute_blocks_needed(self, allocated_blocks: int, past_length: int, query_length: int) -> int:
        return max(0, self.layout.blocks_for(past_length + query_length) - allocated_blocks)

    def final_blocks(self, length: int) -> int:
        """How many of a request's blocks will never change again. A page is final once it is wholly packed."""
        pages = self.layout.policy.packable(length) // PAGE
        is_shared = self.use_block_sharing and pages >= max(1, page_count(self.layout.sink_slots))
        return self.layout.sink_blocks + pages if is_shared else 0

    @override
    def count_shareable_blocks(self, source_request_id: str, past_length: int) -> int:
        return self.final_blocks(past_length)

    def names(self, tokens: list[int], count: int, *, owner: bytes) -> Iterator[bytes]:
        """The first blocks' names: digests of their owner, and of all the tokens that each one depends on."""
        sinks = array("q", tokens[: max(PAGE, self.layout.sink_slots)]).tobytes()
        for number in range(min(count, self.layout.sink_blocks)):
            yield hashlib.sha256(owner + b"sinks %d " % number + sinks).digest()
        digest = hashlib.sha256(owner + b"pages ")
        for page in range(count - self.layout.sink_blocks):
            digest.update(array("q", tokens[page * PAGE : (page + 1) * PAGE]).tobytes())
            yield digest.digest()

    def names_to_reuse(self, prompt: list[int], *, owner: bytes) -> list[bytes]:
        """The names of the blocks that a prompt could take over.

        Its last token and the `window` before it are read again.
        """
        return list(self.names(prompt, self.final_blocks(len(prompt) - 1), owner=owner))

    def note_prompt(self, request_id: str, prompt: list[int], *, owner: bytes) -> None:
        self._owners[request_id] = owner
        self.shared_ends[request_id] = max(0, self.final_blocks(len(prompt) - 1) - self.layout.sink_blocks) * PAGE

    def take_known(self, request_id: str, names: list[bytes]) -> list[int]:
        """Hold the first of these blocks, as far as they are in the pool."""
        blocks = [
            self.ledger.hash_to_block[name]
            for name in itertools.takewhile(self.ledger.hash_to_block.__contains__, names)
        ]
        for block in blocks:
            self.ledger.acquire(block)
        self.block_table[request_id] = blocks
        return blocks

    def tokens_in(self, blocks: int) -> int:
        """How many tokens a request has if it starts with so many blocks."""
        tokens = (blocks - self.layout.sink_blocks) * PAGE
        return tokens if tokens >= max(PAGE, self.layout.sink_slots) else 0

    def give_back(self, request_id: str, *, kept: int) -> None:
        """Free a request's last blocks, which have no name."""
        self.pool.free_blocks(self.index, self.block_table[request_id][kept:])
        del self.block_table[request_id][kept:]

    def publish(self, request_id: str, tokens: list[int], length: int) -> list[bytes]:
        """Let later requests find this one's final blocks, and return their names."""
        if (owner := self._owners.get(request_id)) is None:
            return []
        names = list(self.names(tokens, self.final_blocks(length), owner=owner))
        self.register(request_id, names)
        return names

    def register(self, request_id: str, names: list[bytes]) -> None:
        """A block that is known already replaces its twin."""
        blocks = self.block_table[request_id]
        for place, name in enumerate(names):
            if blocks[place] in self.ledger.block_to_hash:
                continue
            if (known := self.ledger.register_new_hash(blocks[place], name)) is not None:
                self.ledger.acquire(known)
                if self.ledger.release(blocks[place]):
                    self.pool.free_blocks(self.index, [blocks[place]])
                blocks[place] = known

    @override
    def free_blocks(self, request_id: str, no_cache: bool = False) -> None:
        """Free a request's blocks, last first. That is the order of eviction, and a page needs those before it."""
        self.block_table.get(request_id, []).reverse()
        self.shared_ends.pop(request_id, None)
        self._owners.pop(request_id, None)
        super().free_blocks(request_id, no_cache)

    def evict_oldest(self, count: int) -> bool:
        """Free up to so many blocks that no request holds, and say if there were any."""
        oldest = list(itertools.islice(self.ledger.cached_blocks, count))
        for block in oldest:
            del self.ledger.cached_blocks[block]
            del self.ledger.hash_to_block[self.ledger.block_to_hash.pop(block)]
        self.pool.free_blocks(self.index, oldest)
        return bool(oldest)


ALLOCATORS = (_Allocator, RowAllocator, BlockAllocator)
