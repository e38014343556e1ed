"""Between tokens and pages: the basis, the means and the sinks, around any back end's encode and decode."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

from .backend import Backend
from .format import PAGE, Fit, History, Pages, Side, offsets, page_count


@contextmanager
def plain_tensors(device: torch.device) -> Iterator[None]:
    """No autograd or autocast, and new tensors stay writable after the caller leaves inference mode."""
    casting = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False) if casting else nullcontext(),
    ):
        yield


def blocks(pages: Pages, start: int, stop: int) -> Iterator[tuple[int, int]]:
    """Token ranges that end on page boundaries, small enough for float32 copies to cost little memory."""
    values = 1 << (24 if pages.words.is_cuda else 19)
    step = max(1, values // (pages.order.numel() * PAGE)) * PAGE
    while start < stop:
        end = min(stop, start // PAGE * PAGE + step)
        yield start, end
        start = end


def _permuted(tokens: Tensor, order: Tensor) -> Tensor:
    return tokens.gather(3, order.long().unsqueeze(2).expand_as(tokens))


def fold(pages: Pages, queries: Tensor) -> Tensor:
    """Queries [batch, heads, n, dim] whose product with coords is their product with the tokens, means aside."""
    return (_permuted(queries, pages.order) * pages.stretch.unsqueeze(2)) @ pages.codec.rotation.T


def unfold(pages: Pages, coords: Tensor) -> Tensor:
    """Coords [batch, heads, n, coded channels] -> tokens [batch, heads, n, dim], means aside."""
    return _permuted((coords @ pages.codec.rotation).mul_(pages.stretch.unsqueeze(2)), pages.order.argsort())


def write(backend: Backend, pages: Pages, residuals: Tensor, start: int) -> None:
    """Encode float32 tokens [batch, heads, n, dim], their page means already taken off, from position `start` on."""
    segments, _, rotation = pages.codec
    tokens = _permuted(residuals, pages.order).div_(pages.stretch.unsqueeze(2))
    stop = start + tokens.shape[2]
    for index, segment in enumerate(segments):
        channel, _ = offsets(segments, index)
        if segment.fit is Fit.RESIDUAL:
            coords = backend.decode(pages, start // PAGE, page_count(stop)).narrow(2, start % PAGE, stop - start)
            tokens = tokens - coords[..., :channel] @ rotation[:channel]
        backend.encode(tokens @ rotation[channel : channel + segment.channels].T, pages, index, start)
        if segment.fit is Fit.RESIDUAL:
            set_scales(pages, index, start, norms(tokens))


def norms(vectors: Tensor) -> Tensor:
    """Norms along the last axis, without the overflow of squaring."""
    peak = vectors.abs().amax(-1).clamp_min(torch.finfo(vectors.dtype).tiny)
    return torch.linalg.vector_norm(vectors / peak.unsqueeze(-1), dim=-1) * peak


def set_scales(pages: Pages, segment: int, start: int, scales: Tensor, where: Tensor | None = None) -> None:
    """Store scales [batch, heads, n] from position `start` on; `where` broadcasts to that shape."""
    slots = torch.arange(start, start + scales.shape[-1], device=scales.device)
    stored = pages.scales[:, :, :, segment]
    scales = scales.to(stored.dtype)
    if where is not None:
        scales = torch.where(where, scales, stored[:, :, slots // PAGE, slots % PAGE])
    stored[:, :, slots // PAGE, slots % PAGE] = scales


def dense(backend: Backend, history: History, side: Side) -> Tensor:
    """One side as a new [batch, heads, length, dim] tensor. Exact tokens come back bit for bit."""
    pages, sinks, tail = side
    batch, heads, _, dim = tail.shape
    limit = min(torch.finfo(tail.dtype).max, torch.finfo(torch.float32).max)
    with plain_tensors(tail.device):
        tokens = tail.new_empty((batch, heads, history.length, dim))
        for start, stop in blocks(pages, 0, history.packed):
            first, last = start // PAGE, page_count(stop)
            block = unfold(pages, backend.decode(pages, first, last))
            if pages.centred:
                block.unflatten(2, (-1, PAGE)).add_(pages.means[:, :, first:last, None])
            # Quantization error can carry a finite fp16 element past the largest one.
            tokens[:, :, start:stop] = block[:, :, : stop - start].clamp_(-limit, limit)
        tokens[:, :, history.packed :] = tail[:, :, : history.recent]
        if history.packed and sinks.shape[2]:
            # Free slots write the first slot's token again, which spares the GPU a sync on how many are in use.
            positions = history.sink_positions.long()
            slots = torch.where(positions >= 0, torch.arange(sinks.shape[2], device=tail.device), 0)
            positions = positions.gather(1, slots)[:, None, :, None].expand_as(sinks)
            exact = sinks.gather(2, slots[:, None, :, None].expand_as(sinks))
            tokens.scatter_(2, positions.clamp_min(0), torch.where(positions >= 0, exact, tokens[:, :, :1]))
    return tokens
