"""The interface that the three back ends implement. `operations` checks the arguments first."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from torch import Tensor

from .calls import Attention, Observed, Part, Spans
from .format import PAGE, Codec
from .plan import Plan
from .pool import Pool, Strips
from .store import Store

# An operation that is ready for one store, and for tensors and spans of one shape, layout and dtype. The store keeps it
# for the next step, so it must hold on to neither the store nor those tensors.
Appender = Callable[[Store, Tensor, Tensor, Spans | None], None]  # keys and values
Packer = Callable[[Store, Observed, Spans | None], None]
Attender = Callable[[Store, Tensor, Attention, Spans | None], Tensor]

FEWEST_FUSED_TOKENS = 32


class Backend(ABC):
    name: str
    is_compiled = True  # whether its operations are kernels built on this machine, which wait for nothing on the host
    why_unfused: str | None = None  # why it has no `attender` on this device
    may_be_slower = False  # than decoding the pages, so that the self-check times both

    def __init__(self) -> None:
        self.unfused_plans: set[Plan] = set()  # those whose attention kernel failed its self-check, or was the slower

    def fuses(self, store: Store) -> bool:
        """Whether attention reads this store's codes, or else needs them decoded."""
        return self.why_unfused is None and store.plan not in self.unfused_plans

    def most_fused_tokens(self) -> int:
        """The most new tokens of a row that the kernel takes. For more, decoding each page once is less work."""
        return FEWEST_FUSED_TOKENS

    def tokens_to_try(self, group: int, tokens: int) -> int:
        """How many tokens reach the same kernel as so many do, with this group of query heads."""
        return 1

    def pages_to_try(self, store: Store) -> tuple[int, ...]:
        """Rows of these numbers of pages reach every loop that attention can run on this store."""
        return (1,)

    @abstractmethod
    def appender(self, store: Store, keys: Tensor, values: Tensor, spans: Spans | None) -> Appender:
        """An operation to copy new tokens, already in the store's dtype, into their rows' tails."""

    @abstractmethod
    def packer(self, store: Store, observed: Observed, spans: Spans | None) -> Packer:
        """An operation to move due tokens from each row's tail into its pages, fitting its basis the first time."""

    def attender(self, store: Store, query: Tensor, attention: Attention, spans: Spans | None) -> Attender:
        """An operation for attention [batch, query heads, queries, value dim], contiguous, in the query's dtype.

        Of the `attention`, only the mask's tensor and start, the sink logits and the lengths may change.
        """
        raise NotImplementedError(self.why_unfused)

    @abstractmethod
    def decode(self, store: Store, part: Part) -> Tensor:
        """Contiguous [rows, heads, positions, dim] in the store's dtype, with zeros past a row's length.

        Exact tokens come back bit for bit.
        """

    def busiest_loop(self, *, of_chunks: Plan | None = None) -> tuple[Callable[[], None], int] | None:
        """For a benchmark: a call that does only attention's kind of multiply-adds, and how many it does.

        They are a decoding step's kind, or a chunk's over pages of the given plan.
        """
        return None

    # For pools whose pages are one strip each, outside any store.

    @abstractmethod
    def unpack(self, strips: Strips, codec: Codec, levels: Tensor) -> Tensor:
        """Float32 coords [strips, PAGE, coords] of strips with one leading axis, and scales in bfloat16."""

    @abstractmethod
    def encode(self, pool: Pool, segment: int, start: int, coords: Tensor) -> None:
        """Code float32 coords [channels, tokens] from token `start` on."""

    def score(self, pool: Pool, folded: Tensor) -> Tensor:
        """The products [queries, tokens] of folded [queries, coords] with every token's coords."""
        codec = pool.codebook.plan.codec(0)
        return folded @ self.unpack(pool.strip(0), codec, pool.codebook.tables(codec).levels).flatten(0, 1).T

    def pages_to_score(self, folded: Tensor) -> int:
        """How many pages one call of `score` should take, for its float32 temporaries to stay small."""
        return max(1, (1 << (25 if folded.is_cuda else 21)) // (PAGE * max(folded.shape)))
