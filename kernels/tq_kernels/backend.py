"""The interface that the three back ends implement. `operations` checks the arguments first."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from .calls import Attention, Observed, Spans
from .format import PAGE, Codec
from .pool import Blocks, Pool
from .store import Store

# An operation that is ready for one store, and for tensors of one shape, layout and dtype. The store keeps it for the
# next step, so it must hold on to neither the store nor those tensors.
Appender = Callable[[Store, Tensor, Tensor], None]  # keys and values
Attender = Callable[[Store, Tensor, Attention], Tensor]  # only the mask's tensor and start, and sink logits, may change


class Backend(ABC):
    name: str

    def try_out(self, device: torch.device) -> None:  # noqa: B027 (most back ends have nothing to try)
        """Raise if this machine lacks something that the back end needs."""

    def fuses(self, store: Store) -> bool:
        """Whether the operations are kernels that read the codes, and wait for nothing on the host."""
        return True

    @abstractmethod
    def appender(self, store: Store, keys: Tensor, values: Tensor, spans: Spans | None) -> Appender:
        """To copy new tokens, already in the store's dtype, into their rows' tails."""

    @abstractmethod
    def pack(self, store: Store, observed: Observed, spans: Spans | None) -> None:
        """Move the tokens that are due from each row's tail into its pages, fitting its basis the first time."""

    @abstractmethod
    def attender(self, store: Store, query: Tensor, attention: Attention, spans: Spans | None) -> Attender:
        """For softmax attention [batch, query heads, queries, value dim], contiguous and in the query's dtype."""

    @abstractmethod
    def decode(self, blocks: Blocks, codec: Codec, levels: Tensor) -> Tensor:
        """Float32 coords [blocks, PAGE, coords] of blocks with one leading axis."""

    @abstractmethod
    def encode(self, pool: Pool, segment: int, start: int, coords: Tensor) -> None:
        """In a pool whose pages are one block each, code float32 coords [channels, tokens] from token `start` on."""

    def score(self, pool: Pool, folded: Tensor) -> Tensor:
        """In such a pool, the products [queries, tokens] of folded [queries, coords] with every token's coords."""
        codec = pool.codebook.plan.codec(0)
        return folded @ self.decode(pool.block(0), codec, pool.codebook.tables(codec).levels).flatten(0, 1).T

    def pages_to_score(self, folded: Tensor) -> int:
        """How many pages one call of `score` should take, for its float32 temporaries to stay small."""
        return max(1, (1 << (25 if folded.is_cuda else 21)) // (PAGE * max(folded.shape)))
