"""One layer's tokens: a pool of pages, and what each row keeps beside them."""

import functools
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .format import KEYS, PAGE, VALUES, packable
from .plan import Entry, Plan
from .pool import Pool

UNLIMITED = (1 << 31) - 1
ITEM_ALIGNMENT = 16  # in elements
EXACT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class Policy(NamedTuple):
    """When a row's tokens are packed, and how its basis is fitted."""

    window: int  # this many newest tokens stay exact
    granule: int  # tokens are packed this many at a time: PAGE where pages have means, else 1
    stretched: int  # whether channels are stretched and ranked with the queries in mind, or only ranked by energy
    fit_tokens: int  # the basis is fitted on this many of the newest tokens at most
    max_length: int = UNLIMITED
    is_ring: int = 0  # whether a row's newest pages take the places of its oldest in the page table

    def packable(self, length: int) -> int:
        return packable(length, self.window, self.granule)


class Count(IntEnum):
    """The columns of `Rows.counts`."""

    LENGTH = 0  # tokens seen
    PACKED = 1  # how many of the first ones are in pages; the rest are in the tail
    SINKS = 2  # sink slots in use
    FITTED = 3  # whether order and stretch are set
    OVERFLOWED = 4  # set by a kernel that had no room, and so wrote nothing; the row then attends as NaN
    TICKETS = 5  # zero between launches: GPU programs count themselves here, and the last one updates the row


class Rows(NamedTuple):
    """The state of each sequence. Keys and values lie side by side along `channels`, the keys first.

    counts:         int32   [rows, len(Count)]
    page_table:     int32   [rows, table width]: position p is in the page of column p // PAGE % table width
    sink_positions: int32   [rows, sink slots], -1 where a slot is free
    exact:          float   [rows, sink slots + tail slots, heads, channels]; position p is in tail slot p % tail slots
    order:          int16   [rows, heads, channels]: each side's channels by rank
    stretch:        float32 [rows, heads, channels], by rank
    query_squares:  float32 [rows, heads, key dim]: summed over real queries until the fit, the softmax scale included
    query_counts:   float32 [rows, heads]: how many tokens' queries that is
    logit_variance: float32 [rows, heads]: the squared error of a logit that the fit predicts
    """

    counts: Tensor
    page_table: Tensor
    sink_positions: Tensor
    exact: Tensor
    order: Tensor
    stretch: Tensor
    query_squares: Tensor
    query_counts: Tensor
    logit_variance: Tensor

    @classmethod
    def empty(cls, plan: Plan, page_table: Tensor, *, sink_slots: int, tail_slots: int, dtype: torch.dtype) -> "Rows":
        rows, heads = len(page_table), len(plan.strips) // 2
        key_dim, value_dim = plan.codec(KEYS).dim, plan.codec(VALUES).dim
        ranks = torch.cat([torch.arange(dim, device=page_table.device) for dim in (key_dim, value_dim)])
        return cls(
            counts=page_table.new_zeros((rows, len(Count))),
            page_table=page_table,
            sink_positions=page_table.new_full((rows, sink_slots), -1),
            exact=page_table.new_zeros((rows, sink_slots + tail_slots, heads, key_dim + value_dim), dtype=dtype),
            order=ranks.to(torch.int16).repeat(rows, heads, 1),
            stretch=page_table.new_ones((rows, heads, key_dim + value_dim), dtype=torch.float32),
            query_squares=page_table.new_zeros((rows, heads, key_dim), dtype=torch.float32),
            query_counts=page_table.new_zeros((rows, heads), dtype=torch.float32),
            logit_variance=page_table.new_zeros((rows, heads), dtype=torch.float32),
        )


def _is_spaced(tensor: Tensor) -> bool:
    """Whether whole, aligned items lie at even distances, as when a serving engine interleaves its layers.

    At a distance of zero they are one item, lent to the only row that is in use.
    """
    aligned = tensor.stride(0) % ITEM_ALIGNMENT == 0 and tensor.storage_offset() % ITEM_ALIGNMENT == 0
    return aligned and tensor[0].is_contiguous() and not 0 < tensor.stride(0) < tensor[0].numel()


class Store:
    """Operations write into a store's tensors. Nothing rebinds them: another size is another store."""

    def __init__(self, pool: Pool, rows: Rows, policy: Policy) -> None:
        self.pool = pool
        self.rows = rows
        self.policy = policy
        self.plan = pool.codebook.plan
        self.device = rows.exact.device
        self.dtype = rows.exact.dtype
        self.row_count, slots, self.heads, channels = rows.exact.shape
        self.key_dim = rows.query_squares.shape[-1]
        self.value_dim = channels - self.key_dim
        self.sink_slots = rows.sink_positions.shape[-1]
        self.tail_slots = slots - self.sink_slots
        self.table_width = rows.page_table.shape[-1]
        self.page_stride, self.row_stride = pool.pages.stride(0), rows.exact.stride(0)  # in elements
        self.launch_arguments: dict[str, Any] = {}  # each back end's view of this store, made on first use
        # The latest append, pack and attend, each with the form of the arguments that it was checked and prepared for.
        self.latest_append: tuple[Any, Any] = (None, None)
        self.latest_pack: tuple[Any, Any] = (None, None)
        self.latest_attend: tuple[Any, Any] = (None, None)
        if not torch.compiler.is_compiling():  # there, each operation makes and checks the store when it runs
            self._check()

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("A Store holds raw addresses, so it cannot be copied or pickled. Clone its tensors.")

    def channels(self, side: int) -> slice:
        return slice(0, self.key_dim) if side == KEYS else slice(self.key_dim, None)

    @property
    def most_packed(self) -> int:
        """No position from this one on can be in a page."""
        return UNLIMITED if self.policy.is_ring and self.table_width else self.table_width * PAGE

    @functools.cached_property
    def tail_sides(self) -> list[Tensor]:
        """Views [rows, heads, tail slots, dim] of the keys and the values."""
        tail = self.rows.exact[:, self.sink_slots :].transpose(1, 2)
        return [tail[..., self.channels(side)] for side in (KEYS, VALUES)]

    def count(self, column: Count) -> Tensor:
        """A view [rows]."""
        return self.rows.counts[:, int(column)]

    def tail_slot(self, positions: Tensor) -> Tensor:
        """Where `rows.exact` holds these positions."""
        return self.sink_slots + positions % self.tail_slots

    def _check(self) -> None:
        """Kernels trust every shape and stride."""
        plan, rows, codebook = self.plan, self.rows, self.pool.codebook
        count, heads, channels = self.row_count, self.heads, self.key_dim + self.value_dim
        expected = (
            ("pages", self.pool.pages, torch.int16, (len(self.pool.pages), plan.page_words)),
            ("constants", codebook.constants, torch.float32, (plan.constant_count,)),
            ("entries", codebook.entries, torch.int32, (2 * heads, plan.most_segments, len(Entry._fields))),
            ("counts", rows.counts, torch.int32, (count, len(Count))),
            ("page_table", rows.page_table, torch.int32, (count, self.table_width)),
            ("sink_positions", rows.sink_positions, torch.int32, (count, self.sink_slots)),
            ("exact", rows.exact, self.dtype, rows.exact.shape),
            ("order", rows.order, torch.int16, (count, heads, channels)),
            ("stretch", rows.stretch, torch.float32, (count, heads, channels)),
            ("query_squares", rows.query_squares, torch.float32, (count, heads, self.key_dim)),
            ("query_counts", rows.query_counts, torch.float32, (count, heads)),
            ("logit_variance", rows.logit_variance, torch.float32, (count, heads)),
        )
        for name, tensor, dtype, shape in expected:
            if tensor.shape != shape or tensor.dtype != dtype or tensor.device != self.device:
                raise ValueError(
                    f"A store's {name} must be {dtype} {tuple(shape)} on {self.device}, "
                    f"not {tensor.dtype} {tuple(tensor.shape)} on {tensor.device}."
                )
            if not tensor.is_contiguous() and not (name in ("pages", "exact") and _is_spaced(tensor)):
                raise ValueError(f"A store's {name} must be contiguous, not a slice of a larger buffer.")
        if self.dtype not in EXACT_DTYPES or self.tail_slots < 1:
            raise ValueError(f"A store needs a tail of floats, not {self.tail_slots} slots of {self.dtype}.")
        for key_codec, value_codec in plan.tiers:
            keys, values = plan.codecs[key_codec], plan.codecs[value_codec]
            if (keys.dim, values.dim, values.coords) != (self.key_dim, self.value_dim, self.value_dim):
                raise ValueError(f"The plan's codecs are not for heads of {self.key_dim} and {self.value_dim}.")
            if not keys.centred == values.centred == (self.policy.granule == PAGE):
                raise ValueError("Pages have means exactly when tokens are packed a whole page at a time.")
