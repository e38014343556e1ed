"""Judging a layer's basis and widths by the tokens that it is about to pack. Nothing here waits for the device."""

from typing import NamedTuple

import torch
from torch import Tensor

from tq_kernels.calls import Observed
from tq_kernels.format import KEYS, PAGE, VALUES, page_count
from tq_kernels.store import Count, Store
from tq_kernels.torch_backend.fit import Basis, best_basis, error_variance

from ..spec.widths import judged_codec

_MOST_PAGES = 4  # that are looked at
_FEWEST_QUERIES = 32  # a basis that is best for fewer would only suit their chance sizes


class Energies(NamedTuple):
    """Mean squares for each row and head.

    channels:     [rows, heads, channels], of keys and values about their page's mean
    queries:      [rows, heads, key dim], with the softmax scale. They are zero where no query was seen.
    query_counts: [rows, heads], how many tokens' queries that is
    """

    channels: Tensor
    queries: Tensor
    query_counts: Tensor

    def of_side(self, store: Store, side: int) -> tuple[Tensor, Tensor]:
        """A side's energy, and how much each of its channels is heeded."""
        energy = self.channels[..., store.channels(side)]
        return energy, self.queries if side == KEYS else torch.ones_like(energy)


class Findings(NamedTuple):
    """What a look at one row's tail has found."""

    logit_error: float  # that 4 bits would cause, in the best basis
    top_share: float  # of the keys' importance, in the more important half of their channels
    misfit: float  # how many times the best basis's error variance its own basis gives, on the worse side


def spread_pages(pages: range, most: int) -> list[int]:
    """Up to so many pages, taken evenly from the first to the last."""
    return sorted({pages[nth * (len(pages) - 1) // (most - 1)] for nth in range(most)}) if pages else []


def tail_energies(store: Store, observed: Observed, tail: range) -> Energies:
    pages = spread_pages(range(tail.start // PAGE, page_count(tail.stop)), _MOST_PAGES)
    positions = torch.cat([torch.arange(page * PAGE, (page + 1) * PAGE, device=store.device) for page in pages])
    counted = _counted_tokens(store, observed, tail.stop)[:, positions.clamp_max(tail.stop - 1)]
    counted &= (positions < tail.stop) & (positions >= store.count(Count.PACKED)[:, None])
    tokens = store.rows.exact.index_select(1, store.tail_slot(positions))
    return Energies(energy_about_page_means(tokens, counted), *_query_energy(store, observed, tail.stop))


def energy_about_page_means(tokens: Tensor, counted: Tensor) -> Tensor:
    """Energies [rows, heads, channels] of whole pages of tokens [rows, tokens, heads, channels]."""
    paged, counted = tokens.float().unflatten(1, (-1, PAGE)), counted.unflatten(1, (-1, PAGE))[..., None, None]
    paged, counts = paged.where(counted, 0), counted.sum(2, keepdim=True)
    centred = paged.sub_(paged.sum(2, keepdim=True) / counts.clamp_min(1)).mul_(counted)
    return centred.square_().sum((1, 2)) / counts.sum((1, 2)).clamp_min(1)


def _real_tokens(store: Store, observed: Observed, length: int) -> Tensor:
    """Bool [rows, length]: the tokens that are not padding."""
    positions = torch.arange(length, device=store.device)
    if observed.real is not None:
        shown = observed.real[:, : length - observed.real_start].expand(store.row_count, -1)
        return torch.nn.functional.pad(shown, (observed.real_start, 0))
    is_real = torch.ones((store.row_count, length), dtype=torch.bool, device=store.device)
    if observed.query is not None:
        return is_real
    # Between steps, a query has been counted for each real token of a row that is not yet fitted.
    return (positions >= length - store.rows.query_counts[:, :1]) | (store.count(Count.FITTED)[:, None] != 0)


def _counted_tokens(store: Store, observed: Observed, length: int) -> Tensor:
    """Bool [rows, length]: the tokens that are neither padding nor sinks, whose keys are often unlike the others."""
    real = _real_tokens(store, observed, length)
    return real & ((real.cumsum(1) > store.sink_slots) | (store.count(Count.FITTED)[:, None] != 0))


def _query_energy(store: Store, observed: Observed, length: int) -> tuple[Tensor, Tensor]:
    """The energy and count of this step's newest queries and the earlier ones, a page's worth of each at most."""
    counts = store.rows.query_counts[..., None]
    squares, counts = store.rows.query_squares * (PAGE / counts.clamp_min(PAGE)), counts.clamp_max(PAGE)
    if observed.query is not None:
        queries = observed.query[:, :, -PAGE:].float().unflatten(1, (store.heads, -1))
        real = _real_tokens(store, observed, length)[:, None, -queries.shape[3] :, None]
        squares = squares + queries.square().mean(2).where(real, 0).sum(2) * observed.scale**2
        counts = counts + real.sum(2)
    return squares / counts.clamp_min(1), counts.squeeze(2)


def basis_in(store: Store, side: int) -> Basis:
    return Basis(store.rows.order[..., store.channels(side)].long(), store.rows.stretch[..., store.channels(side)])


def misfit(store: Store, energies: Energies, side: int, best: Basis) -> Tensor:
    """[rows]: the error variance in each row's own basis, over that in this one. It is 1 where too little is known."""
    codec, (energy, heeded) = store.plan.codec(side), energies.of_side(store, side)
    now, least = (error_variance(codec, basis, energy, heeded).sum(1) for basis in (basis_in(store, side), best))
    is_known = store.count(Count.FITTED) != 0
    if side == KEYS:
        is_known &= energies.query_counts[:, 0] >= _FEWEST_QUERIES
    return (now / least).nan_to_num(1.0, 1.0).where(is_known, 1.0)


def findings_of(store: Store, energies: Energies) -> Tensor:
    """Each row's findings, as [rows, fields of Findings]."""
    best = [best_basis(*energies.of_side(store, side), store.policy) for side in (KEYS, VALUES)]
    keys, queries = energies.of_side(store, KEYS)
    logit_error = error_variance(judged_codec(store.key_dim), best[KEYS], keys, queries).mean(1).sqrt()
    importance = (keys * queries).sqrt().gather(2, best[KEYS].order)
    top_share = (importance[..., : store.key_dim // 2].sum(2) / importance.sum(2)).nanmean(1)
    worse = torch.maximum(*(misfit(store, energies, side, best[side]) for side in (KEYS, VALUES)))
    return torch.stack([logit_error.nan_to_num(0.0, 0.0), top_share, worse], 1)


def blind_logit_error(query: Tensor, keys: Tensor, scale: float) -> float:
    """What 4 bits would cause in keys that are packed with no sight of queries. Both are [1, heads, tokens, dim]."""
    whole = keys[:, :, : keys.shape[2] // PAGE * PAGE].transpose(1, 2)
    counted = (torch.arange(whole.shape[1], device=keys.device) > 0)[None]  # the first is a sink
    energy = energy_about_page_means(whole, counted)
    heeded = query.float().square().mean(2).unflatten(1, (keys.shape[1], -1)).mean(2) * scale**2
    basis = Basis(energy.argsort(dim=2, descending=True), torch.ones_like(energy))
    return float(error_variance(judged_codec(keys.shape[3]), basis, energy, heeded).mean().sqrt())
