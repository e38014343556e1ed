"""A strip's scales as bfloat16, however they are stored."""

import torch
from torch import Tensor

from ..format import HIDDEN_BYTE, NAN_BYTE, SCALE_SHIFT, SPECIAL_STEP, ZERO_BYTE
from ..pool import Strips


def read_scales(strips: Strips) -> Tensor:
    """The strips' scales, as [..., segments, PAGE]."""
    if strips.scales.dtype == torch.bfloat16:
        return strips.scales
    steps, bases = strips.scales.int(), strips.mean.view(torch.int16)[..., : strips.scales.shape[-2], None]
    plain, special = (bases - steps) << SCALE_SHIFT, (steps - ZERO_BYTE) * SPECIAL_STEP
    return torch.where(steps < ZERO_BYTE, plain, special).to(torch.int16).view(torch.bfloat16)


def write_scales(strips: Strips, index: int, scales: Tensor) -> None:
    """All of one segment's bfloat16 scales [..., PAGE]. Those that were read from bytes keep their values."""
    if strips.scales.dtype == torch.bfloat16:
        strips.scales[..., index, :] = scales
        return
    rounded = (scales.view(torch.int16).int() + (1 << SCALE_SHIFT - 1)) >> SCALE_SHIFT
    top = rounded.masked_fill(~scales.isfinite(), 0).amax(-1, keepdim=True).clamp_min(0)
    steps = (top - rounded).clamp_max(ZERO_BYTE).masked_fill(rounded == 0, ZERO_BYTE)
    strips.scales[..., index, :] = steps.masked_fill(scales < 0, HIDDEN_BYTE).masked_fill(~scales.isfinite(), NAN_BYTE)
    strips.mean.view(torch.int16)[..., index] = top[..., 0]
