"""A row's channel order and stretch, from what it has seen when it packs its first real token."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..format import ENERGY_FLOOR, KEYS, LEAST_ENERGY, PAGE, VALUES, Codec
from ..store import Store
from ..tensors import chunks
from .tail import read_tail


def page_means(tokens: Tensor, counted: Tensor, start: int, codecs: Sequence[Codec]) -> Tensor:
    """[heads, pages, dim]: each page's mean over its counted tokens. tokens [heads, tokens, dim] begin at `start`."""
    before, after = start % PAGE, -(start + len(counted)) % PAGE
    paged = torch.nn.functional.pad(torch.where(counted[:, None], tokens, 0), (0, 0, before, after))
    counts = torch.nn.functional.pad(counted, (before, after)).view(-1, PAGE).sum(1, keepdim=True)
    means = paged.unflatten(1, (-1, PAGE)).sum(2) / counts.clamp_min(1)
    for own, codec in zip(means, codecs, strict=True):
        own[:, : codec.bases] = 0
    return means


def by_token(means: Tensor, positions: range) -> Tensor:
    return means.repeat_interleave(PAGE, 1).narrow(1, positions.start % PAGE, len(positions))


def fit(store: Store, row: int, tail: range, counted: Tensor) -> None:
    """`counted` marks the tail's tokens that are neither padding nor sinks.

    Noise spread evenly over a segment costs least when channels are stretched by (energy / query energy)^¼, and then
    each costs in proportion to the root of their product.
    """
    rows, skipped = store.rows, max(0, len(tail) - store.policy.fit_tokens)
    query_energy = rows.query_squares[row] / rows.query_counts[row].clamp_min(1)[:, None]
    for side in (KEYS, VALUES):
        energy = _channel_energy(store, row, side, tail[skipped:], counted[skipped:])
        importance, stretch = energy.nan_to_num(0.0), torch.ones_like(energy)
        if store.policy.stretched:
            heeded = query_energy if side == KEYS else torch.ones_like(energy)
            importance, stretch = _importance_and_stretch(energy, heeded)
        order = importance.argsort(dim=1, descending=True, stable=True)
        rows.order[row, :, store.channels(side)] = order.to(torch.int16)
        rows.stretch[row, :, store.channels(side)] = stretch.gather(1, order)
        if side == KEYS:
            coded = (energy / stretch.square()).gather(1, order)
            heeded = (query_energy * stretch.square()).gather(1, order)
            for codec, heads in store.plan.heads_by_codec(KEYS).items():
                rows.logit_variance[row, heads] = _logit_variance(codec, coded[heads], heeded[heads])


def _importance_and_stretch(energy: Tensor, heeded: Tensor) -> tuple[Tensor, Tensor]:
    seen = heeded.sum(1, keepdim=True) > 0  # with no queries seen, stretching keys by their energy alone does harm
    stretch = torch.where(seen, (_relative(energy) / _relative(heeded)) ** 0.25, 1.0)
    return _relative(energy) * _relative(heeded), stretch


def predicted_logit_variance(codec: Codec, key_energy: Tensor, query_energy: Tensor) -> Tensor:
    """[heads]: what a fit would predict for keys in this codec, from the two energies [heads, dim]."""
    importance, stretch = _importance_and_stretch(key_energy, query_energy)
    order = importance.argsort(dim=1, descending=True, stable=True)
    coded, heeded = (key_energy / stretch.square()).gather(1, order), (query_energy * stretch.square()).gather(1, order)
    return _logit_variance(codec, coded, heeded)


def _channel_energy(store: Store, row: int, side: int, span: range, counted: Tensor) -> Tensor:
    """[heads, dim]: the mean square of what is left to code."""
    codec = store.plan.codec(side)
    total = store.rows.stretch.new_zeros((store.heads, codec.dim))
    for positions in chunks(span.start, span.stop, total.numel(), store.device):
        tokens = read_tail(store, row, side, positions).float()
        own = counted.narrow(0, positions.start - span.start, len(positions))
        if codec.centred:
            tokens = tokens - by_token(
                page_means(tokens, own, positions.start, store.plan.head_codecs(side)), positions
            )
        total += torch.where(own[:, None], tokens.square(), 0).sum(1)
    return total / counted.sum().clamp_min(1)


def _relative(energy: Tensor) -> Tensor:
    """Energy over its mean, with a floor."""
    relative = (energy / energy.mean(1, keepdim=True)).nan_to_num(1.0, 1.0)
    median = relative.sort(1).values[:, energy.shape[1] // 2, None]
    return relative + ENERGY_FLOOR * median + LEAST_ENERGY


def _logit_variance(codec: Codec, coded: Tensor, heeded: Tensor) -> Tensor:
    """From the energies [heads, ranks] of the stretched keys and queries."""
    variance = torch.zeros_like(coded[:, 0])
    for index, segment in enumerate(codec.segments):
        ranks = slice(codec.ranks(index).start, codec.ranks(index).stop)
        variance += segment.noise * coded[:, ranks].mean(1) * heeded[:, ranks].sum(1)
    return variance
