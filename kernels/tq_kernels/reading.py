"""A store's tokens as ordinary tensors, through any back end's `decode`."""

from collections.abc import Iterator

import torch
from torch import Tensor

from .backend import Backend
from .format import PAGE, page_count
from .pool import Blocks
from .store import Count, Store
from .tensors import largest_finite, plain_tensors


def chunks(start: int, stop: int, values_a_token: int, device: torch.device) -> Iterator[range]:
    """Token ranges that end on page boundaries, small enough for float32 copies to cost little memory."""
    values = 1 << (24 if device.type == "cuda" else 19)
    step = max(1, values // (values_a_token * PAGE)) * PAGE
    while start < stop:
        end = min(stop, start // PAGE * PAGE + step)
        yield range(start, end)
        start = end


def page_ids(store: Store, row: int, positions: range) -> Tensor:
    return store.rows.page_table[row, positions.start // PAGE : page_count(positions.stop)].long()


def read_tail(store: Store, row: int, side: int, positions: range) -> Tensor:
    """[heads, tokens, dim] in the store's dtype."""
    slots = store.tail_slot(torch.arange(positions.start, positions.stop, device=store.device))
    return store.rows.exact[row, :, :, store.channels(side)].index_select(0, slots).transpose(0, 1)


class RowReader:
    """Decodes one side of one row."""

    def __init__(self, backend: Backend, store: Store, row: int, side: int) -> None:
        self.backend, self.store, self.row, self.side = backend, store, row, side
        rows, channels = store.rows, store.channels(side)
        self.sinks = rows.exact[row, : store.sink_slots, :, channels].transpose(0, 1)
        self.sink_positions = rows.sink_positions[row].tolist()
        self.heads_by_codec = store.plan.heads_by_codec(side)
        self.bases = {}  # [heads, coords, dim]: rotation, stretch and order in one matrix
        for codec, heads in self.heads_by_codec.items():
            ranked = store.pool.codebook.tables(codec).rotation * rows.stretch[row, heads, None, channels]
            self.bases[codec] = ranked.take_along_dim(rows.order[row, heads, None, channels].argsort(), 2)

    def packed(self, positions: range) -> Tensor:
        """Float32 [heads, tokens, dim]."""
        store, ids = self.store, page_ids(self.store, self.row, positions)
        parts = []
        for codec, heads in self.heads_by_codec.items():
            blocks = store.pool.gather([2 * head + self.side for head in heads], ids)
            flat = Blocks(*(field.flatten(0, 1) for field in blocks))
            coords = self.backend.decode(flat, codec, store.pool.codebook.tables(codec).levels)
            tokens = coords.unflatten(0, (len(heads), -1)) @ self.bases[codec].unsqueeze(1)
            parts.append(tokens.add_(blocks.mean.unsqueeze(2)) if codec.centred else tokens)
        tokens = parts[0] if len(parts) == 1 else self._in_head_order(parts)
        tokens = tokens.flatten(1, 2).narrow(1, positions.start % PAGE, len(positions))
        self.restore_sinks(tokens, positions)
        return tokens

    def _in_head_order(self, parts: list[Tensor]) -> Tensor:
        tokens = parts[0].new_empty((self.store.heads, *parts[0].shape[1:]))
        for heads, part in zip(self.heads_by_codec.values(), parts, strict=True):
            tokens[heads] = part
        return tokens

    def restore_sinks(self, tokens: Tensor, positions: range) -> None:
        slots = [slot for slot, position in enumerate(self.sink_positions) if position in positions]
        if slots:
            places = [self.sink_positions[slot] - positions.start for slot in slots]
            tokens[:, places] = self.sinks[:, slots].to(tokens.dtype)


def read(backend: Backend, store: Store, side: int, start: int, stop: int) -> Tensor:
    """Positions start to stop - 1 as a new [rows, heads, tokens, dim] tensor, with zeros past a row's length.

    Exact tokens come back bit for bit.
    """
    dim, limit = store.plan.codec(side).dim, largest_finite(store.dtype)
    with plain_tensors(store.device):
        tokens = store.rows.exact.new_empty((store.row_count, store.heads, stop - start, dim))
        for row, counts in enumerate(store.rows.counts.tolist()):
            length = max(start, min(stop, counts[Count.LENGTH]))
            packed = max(start, min(stop, counts[Count.PACKED]))
            if packed > start:
                reader = RowReader(backend, store, row, side)
                for positions in chunks(start, packed, store.heads * dim, store.device):
                    decoded = reader.packed(positions).clamp_(-limit, limit)
                    tokens[row].narrow(1, positions.start - start, len(positions)).copy_(decoded)
                reader.restore_sinks(tokens[row], range(start, packed))  # float32 rounds a float64 sink
            tokens[row, :, packed - start : length - start] = read_tail(store, row, side, range(packed, length))
            tokens[row, :, length - start :] = 0
    return tokens
