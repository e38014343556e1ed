"""A block's scales as bfloat16, however they are stored."""

import torch
from torch import Tensor

from ..format import HIDDEN_BYTE, NAN_BYTE, SCALE_SHIFT, SPECIAL_STEP, ZERO_BYTE
from ..pool import Blocks


def read_scales(blocks: Blocks) -> Tensor:
    """[..., segments, PAGE]"""
    if blocks.scales.dtype == torch.bfloat16:
        return blocks.scales
    steps, bases = blocks.scales.int(), blocks.mean.view(torch.int16)[..., : blocks.scales.shape[-2], None]
    plain, special = (bases - steps) << SCALE_SHIFT, (steps - ZERO_BYTE) * SPECIAL_STEP
    return torch.where(steps < ZERO_BYTE, plain, special).to(torch.int16).view(torch.bfloat16)


def write_scales(blocks: Blocks, index: int, scales: Tensor) -> None:
    """All of one segment's bfloat16 scales [..., PAGE]. Those that were read from bytes keep their values."""
    if blocks.scales.dtype == torch.bfloat16:
        blocks.scales[..., index, :] = scales
        return
    rounded = (scales.view(torch.int16).int() + (1 << SCALE_SHIFT - 1)) >> SCALE_SHIFT
    top = rounded.masked_fill(~scales.isfinite(), 0).amax(-1, keepdim=True).clamp_min(0)
    steps = (top - rounded).clamp_max(ZERO_BYTE).masked_fill(rounded == 0, ZERO_BYTE)
    blocks.scales[..., index, :] = steps.masked_fill(scales < 0, HIDDEN_BYTE).masked_fill(~scales.isfinite(), NAN_BYTE)
    blocks.mean.view(torch.int16)[..., index] = top[..., 0]
