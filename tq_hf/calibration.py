"""Each row's channel order and stretch, from what that row has seen when it packs its first real token."""

from typing import NamedTuple

import torch
from torch import Tensor

from tq_kernels.coding import blocks
from tq_kernels.format import PAGE, Pages, offsets

from .codebooks import CURVES
from .lazy import AttentionCall

_RECENT_QUERIES, _RECENT_TOKENS = 2048, 4096  # more would slow a long prefill, and teach nothing


class Calibration(NamedTuple):
    """Held only while some row has yet to be fitted.

    fitted:        bool    [batch]
    query_squares: float32 [batch, heads, key dim], summed over real queries, the softmax scale included
    query_count:   float32 [batch]
    """

    fitted: Tensor
    query_squares: Tensor
    query_count: Tensor

    @classmethod
    def start(cls, keys: Tensor) -> "Calibration":
        batch, heads, _, dim = keys.shape
        count = keys.new_zeros(batch, dtype=torch.float32)
        return cls(count > 0, count.new_zeros((batch, heads, dim)), count)

    def after(self, call: AttentionCall, real: Tensor | None, new_tokens: int) -> "Calibration":
        """Count the queries of the new tokens; `real` is [batch, tail tokens]."""
        batch, heads, dim = self.query_squares.shape
        if new_tokens not in (1, call.query.shape[2]):
            return self
        queries = call.query.reshape(batch, heads, -1, new_tokens, dim)[:, :, :, -_RECENT_QUERIES:]
        squares = queries.float().square().mean(2)
        count: Tensor | int = squares.shape[2]
        if real is not None:
            real = real[:, -squares.shape[2] :]
            squares, count = torch.where(real[:, None, :, None], squares, 0), real.sum(1)
        return Calibration(self.fitted, self.query_squares + squares.sum(2) * call.scale**2, self.query_count + count)


def by_page(tokens: Tensor, counted: Tensor, start: int) -> tuple[Tensor, Tensor]:
    """Float32 tokens [batch, heads, pages, PAGE, dim], and weights [batch, 1, pages, 1, PAGE] that average a page."""
    before, after = start % PAGE, -(start + tokens.shape[2]) % PAGE
    paged = tokens.new_empty(
        (*tokens.shape[:2], before + tokens.shape[2] + after, tokens.shape[3]), dtype=torch.float32
    )
    paged[:, :, :before], paged[:, :, paged.shape[2] - after :] = 0, 0
    paged.narrow(2, before, tokens.shape[2]).copy_(tokens)
    weights = torch.nn.functional.pad(counted.float(), (before, after)).view(len(counted), 1, -1, 1, PAGE)
    return paged.unflatten(2, (-1, PAGE)), weights / weights.sum(4, keepdim=True).clamp_min(1)


def channel_energy(pages: Pages, tokens: Tensor, counted: Tensor, start: int) -> Tensor:
    """[batch, heads, dim]: the mean square of what is left to code, over the latest counted tokens."""
    skipped = max(0, tokens.shape[2] - _RECENT_TOKENS) if pages.centred else 0  # the paper ranks by the whole prompt
    tokens, counted, start = tokens[:, :, skipped:], counted[:, skipped:], start + skipped
    total = torch.zeros_like(pages.stretch)
    for first, last in blocks(pages, start, start + tokens.shape[2]):
        block = slice(first - start, last - start)
        paged, weights = by_page(tokens[:, :, block], counted[:, block], first)
        if pages.centred:
            paged -= weights @ paged
        total += ((weights > 0).float() @ paged.square_()).sum((2, 3))
    return total / counted.sum(1).clamp_min(1)[:, None, None]


def fitted(pages: Pages, rows: Tensor, energy: Tensor, query_energy: Tensor | None) -> Pages:
    """The pages with a new basis for the chosen rows.

    Noise spread evenly over a segment costs least when channels are stretched by (energy / query energy)^¼, and then
    each costs in proportion to the root of their product. None keeps the paper's basis: ranked, not stretched.
    """
    importance, stretch = energy.nan_to_num(0.0), torch.ones_like(energy)
    if query_energy is not None:
        relative, relative_queries = _relative(energy), _relative(query_energy)
        importance = relative * relative_queries
        # With no queries seen, stretching keys by their energy alone does harm.
        stretch = torch.where(query_energy.sum(2, keepdim=True) > 0, (relative / relative_queries) ** 0.25, 1.0)
    order = importance.argsort(dim=2, descending=True, stable=True)
    chosen = rows[:, None, None]
    return pages._replace(
        order=torch.where(chosen, order.to(torch.int16), pages.order),
        stretch=torch.where(chosen, stretch.gather(2, order), pages.stretch),
    )


def _relative(energy: Tensor) -> Tensor:
    """Energy over its mean, with a floor: a channel that has been quiet so far may not stay so."""
    relative = (energy / energy.mean(2, keepdim=True)).nan_to_num(1.0, 1.0)
    return relative + 0.05 * relative.sort(2).values[..., energy.shape[2] // 2, None] + 1e-6


def logit_error(keys: Pages, energy: Tensor, query_energy: Tensor) -> Tensor:
    """[batch]: the expected root-mean-square error of an attention logit, over a row's heads."""
    order, squared = keys.order.long(), keys.stretch.square()
    coded, seen = energy.gather(2, order) / squared, query_energy.gather(2, order) * squared
    variance = torch.zeros_like(coded[..., 0])
    for index, segment in enumerate(keys.codec.segments):
        first, _ = offsets(keys.codec.segments, index)
        run = slice(first, first + segment.channels)
        distortion = CURVES[segment.width].distortion  # an unbiased scale enlarges it by 1 / (1 - distortion)
        variance += distortion / (1 - distortion) * coded[..., run].mean(2) * seen[..., run].sum(2)
    return variance.mean(1).sqrt().nan_to_num(0.0)
