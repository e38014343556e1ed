"""A store's tokens as an ordinary tensor, given a way to unpack strips. Nothing here waits for the device."""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from ..calls import Part
from ..format import PAGE, Codec
from ..pool import Strips
from ..store import Count, Store
from ..tensors import chunks, largest_finite
from .scales import read_scales
from .tail import columns_of

Unpack = Callable[[Strips, Codec, Tensor], Tensor]


def decode(unpack: Unpack, store: Store, part: Part) -> Tensor:
    side, rows, heads, positions = part
    dim = store.plan.codec(side).dim
    shape = torch.Size((len(rows), len(heads), len(positions)))
    vectors = store.rows.exact.new_empty((shape.numel() + 1, dim))  # the last takes the exact tokens not asked for
    tokens = vectors[:-1].view(*shape, dim)
    paged = range(positions.start, min(positions.stop, store.most_packed if len(store.pool.pages) else 0))
    tokens[:, :, len(paged) :] = 0
    if paged and rows:
        first = 0
        for _, alike in itertools.groupby(heads, key=lambda head: store.plan.strips[2 * head + side]):
            count = len(list(alike))
            run = part._replace(heads=heads[first : first + count], positions=paged)
            _decode_pages(unpack, store, run, tokens[:, first : first + count])
            first += count
    _copy_exact(store, part, vectors)
    return tokens.detach()  # or its views would keep `vectors` alive in its place


def _slice(indices: range) -> slice:
    return slice(indices.start, indices.stop)


def _decode_pages(unpack: Unpack, store: Store, part: Part, tokens: Tensor) -> None:
    """Decode pages for heads that share a codec."""
    rows, heads, channels = _slice(part.rows), _slice(part.heads), store.channels(part.side)
    numbers = [2 * head + part.side for head in part.heads]
    codec, limit = store.plan.codec(numbers[0]), largest_finite(store.dtype)
    levels, rotation = store.pool.codebook.tables(codec)
    ranked = rotation * store.rows.stretch[rows, heads, None, channels]
    ranks = store.rows.order[rows, heads, None, channels].argsort()
    bases = ranked.take_along_dim(ranks, 3)  # rows, heads, coords, dim
    packed = store.count(Count.PACKED)[rows, None, None, None]
    values_a_token = len(part.rows) * len(part.heads) * codec.dim
    for chunk in chunks(part.positions.start, part.positions.stop, values_a_token, store.device):
        page_ids = store.rows.page_table[rows][:, columns_of(store, chunk)]
        strips = store.pool.gather(numbers, page_ids.long().clamp(0, len(store.pool.pages) - 1))  # heads, rows, pages
        slots = torch.arange(page_ids.shape[1] * PAGE, device=store.device).view(-1, 1, PAGE)
        is_packed = chunk.start // PAGE * PAGE + slots < packed  # rows, pages, 1, PAGE
        strips = strips._replace(scales=read_scales(strips).masked_fill(~is_packed, 0.0))  # unused ones may be NaN
        coords = unpack(Strips(*(field.flatten(0, 2) for field in strips)), codec, levels)
        decoded = coords.unflatten(0, strips.codes.shape[:3]) @ bases.transpose(0, 1).unsqueeze(2)
        if codec.centred:
            decoded.addcmul_(strips.mean.float().nan_to_num_().unsqueeze(3), is_packed.mT.float())
        decoded = decoded.clamp_(-limit, limit).flatten(2, 3).narrow(2, chunk.start % PAGE, len(chunk)).transpose(0, 1)
        tokens.narrow(2, chunk.start - part.positions.start, len(chunk)).copy_(decoded)


def _copy_exact(store: Store, part: Part, vectors: Tensor) -> None:
    """Write the sinks and the tail into vectors [rows · heads · positions + 1, dim]."""
    rows, device = _slice(part.rows), store.device
    packed, length = (store.count(column)[rows, None] for column in (Count.PACKED, Count.LENGTH))
    in_tail = packed + (torch.arange(store.tail_slots, device=device) - packed) % store.tail_slots
    positions = torch.cat([store.rows.sink_positions[rows], in_tail], 1)[:, :, None]  # rows, slots, 1
    is_wanted = (positions >= part.positions.start) & (positions < length.clamp(max=part.positions.stop)[:, None])
    firsts = torch.arange(len(part.rows) * len(part.heads), device=device) * len(part.positions)
    places = firsts.view(len(part.rows), 1, len(part.heads)) + positions - part.positions.start
    exact = store.rows.exact[rows, :, _slice(part.heads), store.channels(part.side)]
    vectors[places.masked_fill_(~is_wanted, len(vectors) - 1)] = exact
