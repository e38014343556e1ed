"""Moving tokens from the exact tail into pages."""

from typing import NamedTuple

import torch
from torch import Tensor

from tq_kernels.backend import Backend
from tq_kernels.coding import blocks, set_scales, write
from tq_kernels.format import HIDDEN, PAGE, History, Pages, Side

from . import calibration as calibrate
from .calibration import Calibration
from .history import with_tail
from .options import Options


class Packed(NamedTuple):
    history: History
    calibration: Calibration | None
    logit_error: float  # the worst among the rows fitted just now, or 0


def real_tokens(mask: Tensor | None, history: History, new_tokens: int) -> Tensor | None:
    """[batch, recent]: the tail's tokens that are not padding, being seen by the last query or by their own."""
    if mask is None:
        return None
    mask = mask[(None,) * (4 - mask.dim())]
    mask = mask.expand(len(history.sink_positions), -1, -1, history.length)[:, 0]

    def visible(entries: Tensor) -> Tensor:
        return entries.clone() if entries.dtype == torch.bool else entries > -1e4

    real = visible(mask[:, -1, history.packed :])
    if mask.shape[1] == new_tokens:
        real[:, -new_tokens:] |= visible(mask[:, :, -new_tokens:].diagonal(dim1=1, dim2=2))
    return real


def pack(
    backend: Backend, history: History, calibration: Calibration | None, options: Options, real: Tensor | None
) -> Packed:
    """Pack the tokens that are due. Waits for the device only while rows are still to be fitted."""
    start, recent = history.packed, history.recent
    count = options.packable(history.length) - start
    counted = (
        history.sink_positions.new_ones((len(history.sink_positions), recent), dtype=torch.bool)
        if real is None
        else real
    )
    is_sink = None
    if options.sinks:
        history, is_sink = _keep_sinks(history, counted[:, :count], options.sinks)
        counted = counted & ~torch.nn.functional.pad(is_sink, (0, recent - count))
    error = 0.0
    if calibration is not None:
        history, calibration, error = _fit(history, calibration, counted, count)

    def packed(side: Side) -> Side:
        pages = side.pages.with_room(start + count)
        for first, last in blocks(pages, start, start + count):
            block = slice(first - start, last - start)
            residuals = _centred(pages, side.tail[:, :, block], counted[:, block], first)
            if is_sink is not None:
                residuals = residuals.masked_fill(is_sink[:, None, block, None], 0.0)
            write(backend, pages, residuals, first)
        return with_tail(side._replace(pages=pages), count, recent)

    keys, values = packed(history.keys), packed(history.values)
    if is_sink is not None:
        set_scales(keys.pages, 0, start, torch.full_like(is_sink[0], HIDDEN, dtype=torch.float32), is_sink[:, None])
    return Packed(History(keys, values, history.sink_positions, start + count, recent - count), calibration, error)


def _keep_sinks(history: History, real: Tensor, slots: int) -> tuple[History, Tensor]:
    """Give each row's free sink slots to its first real tokens among those about to be packed."""
    missing = slots - history.sink_positions.shape[1]
    positions = torch.nn.functional.pad(history.sink_positions, (0, missing), value=-1)
    rank = real.cumsum(1) + (positions >= 0).sum(1, keepdim=True)
    source = torch.searchsorted(rank, torch.arange(1, slots + 1, device=rank.device).repeat(len(rank), 1))
    taken = (positions < 0) & (source < real.shape[1])
    source = source.clamp_max(real.shape[1] - 1)

    def keep(side: Side) -> Side:
        tokens = side.tail.take_along_dim(source[:, None, :, None], 2)
        old = torch.nn.functional.pad(side.sinks, (0, 0, 0, missing))
        return side._replace(sinks=torch.where(taken[:, None, :, None], tokens, old).contiguous())

    positions = torch.where(taken, (history.packed + source).int(), positions)
    return History(keep(history.keys), keep(history.values), positions, *history[3:]), real & (rank <= slots)


def _fit(history: History, calibration: Calibration, counted: Tensor, count: int) -> Packed:
    rows = ~calibration.fitted & counted[:, :count].any(1)
    keys, values = history.keys, history.values
    key_energy, value_energy = (
        calibrate.channel_energy(side.pages, side.tail[:, :, : history.recent], counted, history.packed)
        for side in (keys, values)
    )
    adaptive = keys.pages.centred
    query_energy = calibration.query_squares / calibration.query_count.clamp_min(1)[:, None, None]
    key_pages = calibrate.fitted(keys.pages, rows, key_energy, query_energy if adaptive else None)
    value_pages = calibrate.fitted(
        values.pages, rows, value_energy, torch.ones_like(value_energy) if adaptive else None
    )
    history = history._replace(keys=keys._replace(pages=key_pages), values=values._replace(pages=value_pages))
    error = float((calibrate.logit_error(key_pages, key_energy, query_energy) * rows).max()) if adaptive else 0.0
    fitted = calibration.fitted | rows
    return Packed(history, None if fitted.all() else calibration._replace(fitted=fitted), error)


def _centred(pages: Pages, tokens: Tensor, counted: Tensor, start: int) -> Tensor:
    """Store the means of the pages these tokens open, and take each page's mean off its tokens."""
    if not pages.centred:
        return tokens.float()
    paged, weights = calibrate.by_page(tokens, counted, start)
    stored = pages.means.narrow(2, start // PAGE, paged.shape[2])
    opened = 1 if start % PAGE else 0  # after a crop, the first page's older tokens depend on its mean
    stored[:, :, opened:] = (weights @ paged)[:, :, opened:, 0].to(stored.dtype).nan_to_num(0.0, 0.0, 0.0)
    return paged.sub_(stored.unsqueeze(3)).flatten(2, 3).narrow(2, start % PAGE, tokens.shape[2])
