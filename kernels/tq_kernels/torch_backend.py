"""The reference back end, and the one for devices without kernels. It works a block of pages at a time."""

import torch
from torch import Tensor

from .backend import Backend
from .bitpack import pack_streams, unpack_streams
from .coding import blocks, fold, norms, plain_tensors, set_scales, unfold
from .format import GROUPS, LANES, PAGE, TRIALS, Fit, History, Pages, Segment, offsets, page_count


def nearest(values: Tensor, levels: Tensor) -> Tensor:
    return torch.bucketize(values.contiguous(), (levels[1:] + levels[:-1]) / 2, right=True)


def quantize(coords: Tensor, segment: Segment, levels: Tensor) -> tuple[Tensor, Tensor]:
    """Codes [..., channels] and scales [...] of coords [..., channels]."""
    norm = norms(coords)
    unit = (coords / norm.unsqueeze(-1)).nan_to_num(0.0)
    if segment.fit is not Fit.UNBIASED:
        return nearest(unit * segment.radius, levels), norm
    trials = torch.stack([nearest(unit * (segment.radius * trial), levels) for trial in TRIALS])
    chosen = levels[trials]
    along, length = (chosen * unit).sum(-1), torch.linalg.vector_norm(chosen, dim=-1)
    best = (along / length).argmax(0, keepdim=True)
    divisor = along.gather(0, best)[0]
    return trials.take_along_dim(best.unsqueeze(-1), 0)[0], norm / divisor.clamp_min(1e-6)


def read_codes(pages: Pages, index: int, which: slice | Tensor) -> Tensor:
    """One segment's codes [batch, heads, tokens, channels] in the given pages."""
    segment = pages.codec.segments[index]
    words = _segment_words(pages, index)[:, :, which].unflatten(3, (segment.width, -1))
    codes = unpack_streams(words).view(*words.shape[:3], 2, GROUPS, segment.channels // 2, LANES)
    return codes.permute(0, 1, 2, 4, 6, 3, 5).reshape(*words.shape[:2], -1, segment.channels)


def write_codes(pages: Pages, index: int, which: slice | Tensor, codes: Tensor) -> None:
    segment = pages.codec.segments[index]
    codes = codes.reshape(*codes.shape[:2], -1, GROUPS, LANES, 2, segment.channels // 2)
    streams = codes.permute(0, 1, 2, 5, 3, 6, 4).flatten(5, 6).flatten(3, 4)
    _segment_words(pages, index)[:, :, which] = pack_streams(streams, segment.width).flatten(3)


def _segment_words(pages: Pages, index: int) -> Tensor:
    return pages.words.narrow(3, offsets(pages.codec.segments, index)[1], pages.codec.segments[index].words)


def _scores(query: Tensor, keys: Tensor) -> Tensor:
    return query @ keys.float().mT


class TorchBackend(Backend):
    name = "torch"

    def encode(self, coords: Tensor, pages: Pages, segment: int, start: int) -> None:
        described = pages.codec.segments[segment]
        new_codes, scales = quantize(coords, described, pages.codec.levels[segment, : 1 << described.width])
        touched = slice(start // PAGE, page_count(start + coords.shape[2]))
        codes = read_codes(pages, segment, touched)
        codes.narrow(2, start % PAGE, coords.shape[2]).copy_(new_codes)
        write_codes(pages, segment, touched, codes)
        set_scales(pages, segment, start, scales)

    def decode(self, pages: Pages, first: int, last: int) -> Tensor:
        parts = [
            levels[read_codes(pages, index, slice(first, last))]
            * pages.scales[:, :, first:last, index].flatten(2).unsqueeze(3)
            for index, levels in enumerate(pages.codec.levels)
        ]
        return torch.cat(parts, 3)

    def attend(self, query: Tensor, history: History, mask: Tensor | None, scale: float) -> Tensor:
        keys, values, sink_positions, packed, recent = history
        batch, heads = keys.tail.shape[:2]
        with plain_tensors(query.device):
            rows = query.reshape(batch, heads, -1, query.shape[3]).float() * scale
            scores = torch.cat(
                [*self._packed_scores(rows, keys.pages, packed), _scores(rows, keys.tail[:, :, :recent])], 3
            )
            sink_scores = _scores(rows, keys.sinks).masked_fill(sink_positions[:, None, None] < 0, -torch.inf)
            if mask is not None:
                bias = torch.where(mask, 0.0, -torch.inf) if mask.dtype == torch.bool else mask.float()
                bias = bias.expand(*query.shape[:3], history.length).reshape(scores.shape)
                scores += bias
                sink_scores += bias.take_along_dim(sink_positions.long().clamp_min(0)[:, None, None], 3)
            scores = torch.cat([scores, sink_scores], 3)
            weights = scores.softmax(3).masked_fill(scores.isneginf().all(3, keepdim=True), 0.0)
            output = self._packed_sum(weights, values.pages, packed)
            output += weights[..., packed : history.length] @ values.tail[:, :, :recent].float()
            output += weights[..., history.length :] @ values.sinks.float()
            limit = torch.finfo(query.dtype).max
            return output.clamp_(-limit, limit).view(*query.shape[:3], -1).to(query.dtype)

    def _packed_scores(self, rows: Tensor, pages: Pages, packed: int) -> list[Tensor]:
        folded = fold(pages, rows)
        parts = []
        for start, stop in blocks(pages, 0, packed):
            first, last = start // PAGE, page_count(stop)
            scores = _scores(folded, self.decode(pages, first, last))
            if pages.centred:
                scores += _scores(rows, pages.means[:, :, first:last]).repeat_interleave(PAGE, 3)
            hidden = pages.scales[:, :, first:last, 0].flatten(2).unsqueeze(2) < 0
            parts.append(scores.masked_fill(hidden, -torch.inf)[..., : stop - start])
        return parts

    def _packed_sum(self, weights: Tensor, pages: Pages, packed: int) -> Tensor:
        coded, dim = pages.codec.rotation.shape
        coords, means = weights.new_zeros((*weights.shape[:3], coded)), weights.new_zeros((*weights.shape[:3], dim))
        for start, stop in blocks(pages, 0, packed):
            first, last = start // PAGE, page_count(stop)
            block = weights[..., start:stop]
            coords += block @ self.decode(pages, first, last)[:, :, : stop - start]
            if pages.centred:
                masses = torch.nn.functional.pad(block, (0, -stop % PAGE)).unflatten(3, (-1, PAGE)).sum(4)
                means += masses @ pages.means[:, :, first:last].float()
        return unfold(pages, coords) + means
