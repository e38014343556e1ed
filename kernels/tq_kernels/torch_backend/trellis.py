"""Trellis codes, as `Segment` defines them."""

from typing import Any

import torch
from torch import Tensor

from ..format import LANES, TRELLIS_STATES, Segment, Trellis, trellis_subset

_subset: Any = trellis_subset  # it takes tensors too


def _by_step(channels: Tensor) -> Tensor:
    return channels.unflatten(-1, (2, -1)).mT.flatten(-2)


def _by_channel(steps: Tensor) -> Tensor:
    return steps.unflatten(-1, (-1, 2)).mT.flatten(-2)


def _bits_before(tokens: Tensor, segment: Segment, slot: int) -> Tensor:
    """The starting bits [tokens, 1], for tokens [..., tokens, channels] that lie in pages from this slot on."""
    groups = torch.arange(slot, slot + tokens.shape[-2], device=tokens.device)[:, None] // LANES
    return groups % 2 * (segment.trellis is Trellis.MIRRORED)


def level_numbers(codes: Tensor, segment: Segment, slot: int = 0) -> Tensor:
    """The level numbers of codes [..., tokens, channels]."""
    width, before = segment.width, _bits_before(codes, segment, slot).to(codes.dtype)
    path = torch.cat([before.expand(*codes.shape[:-1], 3), _by_step(codes >> width - 1)], -1)
    history = path[..., 3:] | path[..., 2:-1] << 1 | path[..., 1:-2] << 2 | path[..., :-3] << 3
    return 4 * (codes & (1 << width - 1) - 1) + _by_channel(_subset(history))


def best_path(values: Tensor, levels: Tensor, segment: Segment, slot: int) -> Tensor:
    """By Viterbi's search, the codes [..., tokens, channels] whose levels have the least squared error."""
    # A state is the latest three path bits. It is reached from two others, which differ in the bit before those.
    states = torch.arange(TRELLIS_STATES, device=values.device)
    histories = torch.stack([states, states + TRELLIS_STATES], 1)
    subsets, steps = _subset(histories), _by_step(values).unbind(-1)
    by_subset = levels.view(-1, 4).T
    first_states = _bits_before(values, segment, slot) * (TRELLIS_STATES - 1)
    costs, choices = torch.where(states == first_states, 0.0, torch.inf).expand(*values.shape[:-1], -1), []
    for step in steps:
        errors = (step[..., None, None] - by_subset).abs().amin(-1).square()
        costs, choice = (costs[..., histories >> 1] + errors[..., subsets]).min(-1)
        choices.append(choice.to(torch.uint8))
    state, codes = costs.argmin(-1, keepdim=True), []
    for step, choice in zip(reversed(steps), reversed(choices), strict=True):
        history = state + TRELLIS_STATES * choice.gather(-1, state)
        member = (step[..., None] - by_subset[_subset(history[..., 0])]).abs().argmin(-1, keepdim=True)
        codes.append((state & 1) << segment.width - 1 | member)
        state = history >> 1
    return _by_channel(torch.cat(codes[::-1], -1))
