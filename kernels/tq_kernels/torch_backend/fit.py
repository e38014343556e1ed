"""A row's channel order and stretch, from what it has seen when it packs its first real token."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..format import ENERGY_FLOOR, KEYS, LEAST_ENERGY, PAGE, VALUES, Codec
from ..store import Policy, Store
from ..tensors import chunks
from .tail import read_tail


class Basis(NamedTuple):
    """One side's basis: its channels by rank, and each rank's stretch. Both are [..., dim]."""

    order: Tensor
    stretch: Tensor


def page_means(tokens: Tensor, counted: Tensor, start: int, codecs: Sequence[Codec]) -> Tensor:
    """[heads, pages, dim]: each page's mean over its counted tokens. tokens [heads, tokens, dim] begin at `start`."""
    before, after = start % PAGE, -(start + len(counted)) % PAGE
    paged = torch.nn.functional.pad(torch.where(counted[:, None], tokens, 0), (0, 0, before, after))
    counts = torch.nn.functional.pad(counted, (before, after)).view(-1, PAGE).sum(1, keepdim=True)
    means = paged.unflatten(1, (-1, PAGE)).sum(2) / counts.clamp_min(1)
    for mean, codec in zip(means, codecs, strict=True):
        mean[:, : codec.bases] = 0
    return means


def by_token(means: Tensor, positions: range) -> Tensor:
    return means.repeat_interleave(PAGE, 1).narrow(1, positions.start % PAGE, len(positions))


def fit(store: Store, row: int, tail: range, counted: Tensor) -> None:
    """Choose a row's basis. `counted` marks the tail's tokens that are neither padding nor sinks.

    Noise spread evenly over a segment costs least when channels are stretched by (energy / query energy)^¼, and then
    each costs in proportion to the root of their product.
    """
    rows, skipped = store.rows, max(0, len(tail) - store.policy.fit_tokens)
    query_energy = rows.query_squares[row] / rows.query_counts[row].clamp_min(1)[:, None]
    for side in (KEYS, VALUES):
        energy = _channel_energy(store, row, side, tail[skipped:], counted[skipped:])
        basis = best_basis(energy, query_energy if side == KEYS else torch.ones_like(energy), store.policy)
        rows.order[row, :, store.channels(side)] = basis.order.to(torch.int16)
        rows.stretch[row, :, store.channels(side)] = basis.stretch
        if side == KEYS:
            for codec, heads in store.plan.heads_by_codec(KEYS).items():
                rows.logit_variance[row, heads] = error_variance(codec, basis, energy, query_energy)[heads]


def best_basis(energy: Tensor, heeded: Tensor, policy: Policy) -> Basis:
    """The basis from the energies [..., dim] of a side's channels, and of what multiplies them."""
    importance, stretch = energy.nan_to_num(0.0), torch.ones_like(energy)
    if policy.stretched:
        seen = heeded.sum(-1, keepdim=True) > 0  # with no queries seen, stretching keys by their energy alone does harm
        energy, heeded = _relative(energy), _relative(heeded)
        importance, stretch = energy * heeded, torch.where(seen, (energy / heeded) ** 0.25, 1.0)
    order = importance.argsort(dim=-1, descending=True, stable=True)
    return Basis(order, stretch.gather(-1, order))


def error_variance(codec: Codec, basis: Basis, energy: Tensor, heeded: Tensor) -> Tensor:
    """The error's variance [...] in a product with tokens of these energies [..., dim]. For keys, that is a logit."""
    coded = energy.gather(-1, basis.order) / basis.stretch.square()
    heeded = heeded.gather(-1, basis.order) * basis.stretch.square()
    variance = torch.zeros_like(coded[..., 0])
    for index, segment in enumerate(codec.segments):
        ranks = slice(codec.ranks(index).start, codec.ranks(index).stop)
        variance += segment.noise * coded[..., ranks].mean(-1) * heeded[..., ranks].sum(-1)
    return variance


def _channel_energy(store: Store, row: int, side: int, span: range, counted: Tensor) -> Tensor:
    """[heads, dim]: the mean square of what is left to code."""
    codec = store.plan.codec(side)
    total = store.rows.stretch.new_zeros((store.heads, codec.dim))
    for positions in chunks(span.start, span.stop, total.numel(), store.device):
        tokens = read_tail(store, row, side, positions).float()
        is_counted = counted.narrow(0, positions.start - span.start, len(positions))
        if codec.centred:
            tokens = tokens - by_token(
                page_means(tokens, is_counted, positions.start, store.plan.head_codecs(side)), positions
            )
        total += torch.where(is_counted[:, None], tokens.square(), 0).sum(1)
    return total / counted.sum().clamp_min(1)


def _relative(energy: Tensor) -> Tensor:
    """Energy over its mean, with a floor."""
    relative = (energy / energy.mean(-1, keepdim=True)).nan_to_num(1.0, 1.0)
    median = relative.sort(-1).values[..., energy.shape[-1] // 2, None]
    return relative + ENERGY_FLOOR * median + LEAST_ENERGY
