"""Between coords and a strip's codes and scales."""

import torch
from torch import Tensor

from ..bitpack import pack_planes, pack_streams, unpack_planes, unpack_streams
from ..format import GROUPS, LANES, TRIALS, ZERO_BYTE, Codec, Scaling, Segment
from ..pool import Pool, Strips
from ..tensors import norms
from . import trellis
from .scales import read_scales, write_scales


def nearest(values: Tensor, levels: Tensor) -> Tensor:
    return torch.bucketize(values.contiguous(), (levels[1:] + levels[:-1]) / 2, right=True)


def levels_of(codes: Tensor, segment: Segment, levels: Tensor, slot: int = 0) -> Tensor:
    return levels[trellis.level_numbers(codes, segment, slot) if segment.trellis else codes]


def quantize(coords: Tensor, segment: Segment, levels: Tensor, slot: int = 0) -> tuple[Tensor, Tensor]:
    """Codes and scales [..., tokens] of coords [..., tokens, channels], which will lie in pages from this slot on."""
    levels, norm = levels[: 1 << segment.level_width], norms(coords)
    unit = (coords / norm.unsqueeze(-1)).nan_to_num(0.0)
    if segment.scaling not in (Scaling.UNBIASED, Scaling.SAME_NORM):
        return nearest(unit * segment.radius, levels), norm
    magnified = torch.stack([unit * (segment.radius * trial) for trial in TRIALS])
    trials = trellis.best_path(magnified, levels, segment, slot) if segment.trellis else nearest(magnified, levels)
    chosen = levels_of(trials, segment, levels, slot)
    along, size = (chosen * unit).sum(-1), torch.linalg.vector_norm(chosen, dim=-1)
    best = (along / size).argmax(0, keepdim=True)
    divisor = (along if segment.scaling is Scaling.UNBIASED else size).gather(0, best)[0]
    return trials.take_along_dim(best.unsqueeze(-1), 0)[0], norm / divisor.clamp_min(1e-6)


def _segment_words(words: Tensor, codec: Codec, index: int) -> Tensor:
    return words.narrow(-1, codec.first_word(index), codec.segments[index].words)


def read_codes(words: Tensor, codec: Codec, index: int) -> Tensor:
    """One segment's codes [..., PAGE, channels], from the strips' words [..., words]."""
    segment = codec.segments[index]
    unpack_words = unpack_planes if segment.trellis else unpack_streams
    codes = unpack_words(_segment_words(words, codec, index).unflatten(-1, (segment.width, -1)))
    codes = codes.view(-1, 2, GROUPS, segment.channels // 2, LANES)  # strip, half, group, stream, lane
    return codes.permute(0, 2, 4, 1, 3).reshape(*words.shape[:-1], -1, segment.channels)


def write_codes(words: Tensor, codec: Codec, index: int, codes: Tensor) -> None:
    """Undoes `read_codes`."""
    segment, target = codec.segments[index], _segment_words(words, codec, index)
    codes = codes.reshape(-1, GROUPS, LANES, 2, segment.channels // 2)  # strip, group, lane, half, stream
    streams = codes.permute(0, 3, 1, 4, 2).flatten(3, 4).flatten(1, 2)
    target.copy_((pack_planes if segment.trellis else pack_streams)(streams, segment.width).view(target.shape))


def write_tokens(strips: Strips, codec: Codec, index: int, slot: int, codes: Tensor, scales: Tensor) -> None:
    """Put codes [..., tokens, channels] and scales [..., tokens] into strips [..., pages], from `slot` on.

    Later slots get a zero scale: attention gives them no weight, but that would not cancel a stale NaN.
    """
    page_codes = read_codes(strips.codes, codec, index)
    page_codes.flatten(-3, -2).narrow(-2, slot, codes.shape[-2]).copy_(codes)
    write_codes(strips.codes, codec, index, page_codes)
    target = read_scales(strips)[..., index, :]
    page_scales = torch.cat([target.flatten(-2)[..., :slot], scales.to(target.dtype)], -1)
    spare = target.shape[-2] * target.shape[-1] - page_scales.shape[-1]
    write_scales(strips, index, torch.nn.functional.pad(page_scales, (0, spare)).view(target.shape))


def erase_from(pool: Pool, page_ids: Tensor, slot: int) -> None:
    """Leave no code or scale in these pages from this slot on."""
    plan = pool.codebook.plan
    for strip in range(len(plan.strips)):
        strips, codec = pool.gather([strip], page_ids), plan.codec(strip)
        for index in range(len(codec.segments)):
            codes = read_codes(strips.codes, codec, index)
            codes[..., slot:, :] = 0
            write_codes(strips.codes, codec, index, codes)
        strips.scales[..., slot:] = 0 if strips.scales.is_floating_point() else ZERO_BYTE
        pool.scatter([strip], page_ids, strips)


def unpack(strips: Strips, codec: Codec, levels: Tensor) -> Tensor:
    parts = [
        levels_of(read_codes(strips.codes, codec, index), segment, levels[index]) * strips.scales[..., index, :, None]
        for index, segment in enumerate(codec.segments)
    ]
    return torch.cat(parts, -1)
