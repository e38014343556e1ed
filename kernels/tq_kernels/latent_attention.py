"""Attention to a latent, which is both a token's key and its value, in plain matrix products on any device.

A store holds it as one head's keys, and the rotary part of the keys as that head's values. Pages are unpacked a few
at a time and never rotated back, and nothing here waits for the device.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .backend import Backend
from .format import KEYS, PAGE, VALUES
from .pool import Strips
from .store import Store
from .tensors import plain_tensors
from .torch_backend.scales import read_scales
from .torch_backend.tail import columns_of

_MOST_CPU_VALUES, _MOST_ACCELERATOR_VALUES = 1 << 19, 1 << 24  # unpacked at once. A CPU's stay in its cache


class Sight(NamedTuple):
    """What the queries see. All rows have the same length.

    mask: boolean or additive [rows or 1, heads or 1, tokens or 1, positions]
    """

    positions: range
    packed: int
    mask: Tensor | None


def attend_to_latent(backend: Backend, store: Store, query: Tensor, sight: Sight) -> Tensor:
    """Float32 [rows, heads, tokens, latent], for scaled queries [rows, heads, tokens, latent + rotary]."""
    with plain_tensors(store.device):
        queries = query.float().flatten(1, 2)
        parts = [_exact_part(store, queries, query.shape, sight)]
        if sight.packed > sight.positions.start:
            parts.append(_packed_part(backend, store, queries, query.shape, sight))
        whole = _merged(parts[0], parts[-1]) if len(parts) > 1 else parts[0]
        return (whole.sums / whole.total.clamp_min(1e-30)).unflatten(1, query.shape[1:3])


class _Partial(NamedTuple):
    """A softmax over some tokens. Each field is [rows, queries, ...], and relative to e^peak."""

    peak: Tensor
    total: Tensor
    sums: Tensor


def _merged(first: _Partial, second: _Partial) -> _Partial:
    peak = torch.maximum(first.peak, second.peak)
    one, other = (first.peak - peak).exp_(), (second.peak - peak).exp_()
    return _Partial(peak, first.total * one + second.total * other, first.sums * one + second.sums * other)


def _weights(scores: Tensor, shape: torch.Size, hidden: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """The peak, and the weights in place of scores [rows, queries, tokens]. hidden is bool [rows, tokens]."""
    if mask is not None and mask.dtype == torch.bool:
        scores.unflatten(1, shape[1:3]).masked_fill_(~mask, -torch.inf)
    elif mask is not None:
        scores.unflatten(1, shape[1:3]).add_(mask)
    peak = scores.masked_fill_(hidden[:, None], -torch.inf).amax(2, keepdim=True).clamp_min_(-1e30)
    return peak, scores.sub_(peak).exp_()


def _exact_part(store: Store, queries: Tensor, shape: torch.Size, sight: Sight) -> _Partial:
    start, stop = sight.positions.start, sight.positions.stop
    in_tail = sight.packed + (torch.arange(store.tail_slots, device=store.device) - sight.packed) % store.tail_slots
    positions = torch.cat([store.rows.sink_positions, in_tail.expand(store.row_count, -1)], 1)
    hidden, mask = (positions < start) | (positions >= stop), sight.mask
    if mask is not None:
        mask = mask.take_along_dim((positions - start).clamp(0, stop - start - 1)[:, None, None], 3)
    tokens = store.rows.exact[:, :, 0].float().masked_fill(hidden[:, :, None], 0.0)  # a free slot may hold anything
    peak, weights = _weights(queries @ tokens.mT, shape, hidden, mask)
    return _Partial(peak, weights.sum(2, keepdim=True), weights @ tokens[..., : store.key_dim])


class _Basis:
    """One side's channels, to and from its coords."""

    def __init__(self, store: Store, side: int) -> None:
        self.codec = store.plan.codec(side)
        self.levels, self.rotation = store.pool.codebook.tables(self.codec)
        self.order = store.rows.order[:, :, store.channels(side)].long()  # [rows, 1, dim]
        self.stretch = store.rows.stretch[:, :, store.channels(side)]

    def folded(self, queries: Tensor) -> Tensor:
        return (queries.take_along_dim(self.order, 2) * self.stretch) @ self.rotation.T

    def unfolded(self, coords: Tensor) -> Tensor:
        ranked = coords @ self.rotation * self.stretch
        return torch.empty_like(ranked).scatter_(2, self.order.expand_as(ranked), ranked)


def _stretches(store: Store, sight: Sight, queries: int) -> Iterator[range]:
    """The packed positions, in whole pages."""
    most = _MOST_CPU_VALUES if store.device.type == "cpu" else _MOST_ACCELERATOR_VALUES
    step = max(1, most // (store.row_count * max(store.key_dim, queries) * PAGE)) * PAGE
    for first in range(sight.positions.start // PAGE * PAGE, sight.packed, step):
        yield range(first, min(first + step, sight.packed))


def _packed_part(backend: Backend, store: Store, queries: Tensor, shape: torch.Size, sight: Sight) -> _Partial:
    """Its sums are kept as coords and means side by side, and unfolded once."""
    bases, sides = [_Basis(store, side) for side in (KEYS, VALUES)], queries.split([store.key_dim, store.value_dim], 2)
    folded, rows, whole = [basis.folded(side) for basis, side in zip(bases, sides, strict=True)], store.row_count, None
    for positions in _stretches(store, sight, queries.shape[1]):
        page_ids = store.rows.page_table[:, columns_of(store, positions)].flatten().long()
        strips = [Strips(*(field[page_ids] for field in store.pool.strip(side))) for side in (KEYS, VALUES)]
        strips = [strip._replace(scales=read_scales(strip)) for strip in strips]
        latent, rotary = (
            backend.unpack(strip, basis.codec, basis.levels).unflatten(0, (rows, -1))  # [rows, pages, PAGE, coords]
            for strip, basis in zip(strips, bases, strict=True)
        )
        scores = (folded[KEYS][:, None] @ latent.mT).add_(folded[VALUES][:, None] @ rotary.mT).transpose(1, 2)
        means = torch.cat([strip.mean for strip in strips], 1).float().unflatten(0, (rows, -1))
        if bases[KEYS].codec.centred:
            scores += (queries @ means.mT).unsqueeze(3)
        slots = torch.arange(positions.start, positions.start + latent.shape[1] * PAGE, device=store.device)
        start, stop = sight.positions.start, positions.stop
        hidden = (strips[KEYS].scales[:, 0].reshape(rows, -1) < 0) | (slots < start) | (slots >= stop)
        mask = None if sight.mask is None else sight.mask[..., (slots - start).clamp(0, stop - start - 1)]
        peak, weights = _weights(scores.flatten(2, 3), shape, hidden, mask)
        weights = weights.unflatten(2, (-1, PAGE))
        masses, coded = weights.sum(3), (weights.transpose(1, 2) @ latent).sum(1)
        sums = torch.cat([coded, masses @ means[..., : store.key_dim]], 2)
        part = _Partial(peak, masses.sum(2, keepdim=True), sums)
        whole = part if whole is None else _merged(whole, part)
    assert whole is not None
    coded, of_means = whole.sums.tensor_split([bases[KEYS].codec.coords], 2)
    latents = bases[KEYS].unfolded(coded)
    return whole._replace(sums=latents + of_means if bases[KEYS].codec.centred else latents)
