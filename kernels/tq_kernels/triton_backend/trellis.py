"""Trellis codes. torch_backend/trellis.py is the reference. In the search, each thread follows one token."""

from types import FunctionType

import triton
import triton.language as tl

from .. import format
from .tiles import GROUPS, LANES

_STATES = tl.constexpr(format.TRELLIS_STATES)
_MIRRORED = tl.constexpr(int(format.Trellis.MIRRORED))
_CHOICES = tl.constexpr((1 << format.TRELLIS_STATES) - 1)
_MOST_WIDTH = tl.constexpr(max(format.TRELLIS_CURVES))
_subset_of_constant = triton.constexpr_function(format.trellis_subset)
_subset = triton.jit(FunctionType(format.trellis_subset.__code__, globals()))  # it must see triton.language


@triton.jit
def bit_before(trellis: tl.tensor, slot: tl.tensor) -> tl.tensor:
    """The path bits before a token's first step."""
    return tl.where(trellis == _MIRRORED, slot // LANES % 2, 0)


@triton.jit
def _bit(
    codes_ptr: tl.tensor, plane: tl.tensor, step: tl.tensor, slot: tl.tensor, streams: tl.tensor, exists: tl.tensor
) -> tl.tensor:
    words = tl.load(codes_ptr + (plane * streams + (step >> 1)) * LANES + slot % LANES, exists & (step >= 0), 0)
    return (words.to(tl.int32) >> ((step & 1) * GROUPS + slot // LANES)) & 1


@triton.jit
def level_numbers_at(
    codes_ptr: tl.tensor, slot: tl.tensor, channel: tl.tensor, channels: tl.tensor, width: tl.tensor, trellis: tl.tensor
) -> tl.tensor:
    """The level numbers of one segment of a strip, with zeros for channels that it does not have."""
    streams, exists = channels // 2, channel < channels
    step, history, member = tl.where(channel < streams, 2 * channel, 2 * (channel - streams) + 1), 0, 0
    for back in tl.static_range(4):
        stored = _bit(codes_ptr, width - 1, step - back, slot, streams, exists)
        history |= tl.where(step < back, bit_before(trellis, slot), stored) << back
    for plane in tl.static_range(_MOST_WIDTH - 1):
        member |= _bit(codes_ptr, plane, step, slot, streams, exists & (plane < width - 1)) << plane
    return 4 * member + _subset(history)


@triton.jit
def _nearest_member(values: tl.tensor, subset: tl.tensor, width: tl.tensor, curve: tl.tensor) -> tl.tuple:
    """Which level of the subset is nearest, and that level."""
    spacing = 1 / (1 << curve).to(tl.float32)
    u = tl.zeros_like(values) + (subset + (0.5 - (1 << width))) * spacing
    members, levels = tl.zeros(values.shape, tl.int32), u + u * tl.abs(u)
    for member in range(1, 1 << (width - 1)):
        u += 4 * spacing
        level = u + u * tl.abs(u)
        is_nearer = tl.abs(values - level) < tl.abs(values - levels)
        members, levels = tl.where(is_nearer, member, members), tl.where(is_nearer, level, levels)
    return members, levels


@triton.jit
def follow_best_paths(
    token_ptrs: tl.tensor,
    stride: tl.tensor,
    present: tl.tensor,
    gains: tl.tensor,
    channels: tl.tensor,
    width: tl.tensor,
    curve: tl.tensor,
    bits_before: tl.tensor,
    is_final: tl.tensor,
) -> tl.tuple:
    """The levels' inner product with coords · gains, and their squared length. A final call leaves the codes there.

    Between its two passes, the last bits of each coord hold that step's choices, so it needs no memory of its own.
    """
    token_ptrs = token_ptrs.to(tl.pointer_type(tl.int32), bitcast=True)
    costs: tl.tuple = ()
    for first_state in tl.static_range(_STATES):
        costs += (tl.where(bits_before * (_STATES - 1) == first_state, 0.0, float("inf")),)
    tl.debug_barrier()
    for step in tl.range(channels, num_stages=1):
        pointers = token_ptrs + (step % 2 * (channels // 2) + step // 2) * stride
        bits = tl.load(pointers, present, 0) & ~_CHOICES
        values = bits.to(tl.float32, bitcast=True) * gains
        errors: tl.tuple = ()
        for subset in tl.static_range(4):
            distance = values - _nearest_member(values, subset, width, curve)[1]
            errors += (distance * distance,)
        next_costs: tl.tuple = ()
        for state in tl.static_range(_STATES):
            first = costs[state >> 1] + errors[_subset_of_constant(state)]
            second = costs[(state + _STATES) >> 1] + errors[_subset_of_constant(state + _STATES)]
            bits |= tl.where(second < first, 1 << state, 0)
            next_costs += (tl.minimum(first, second),)
        costs = next_costs
        tl.store(pointers, bits, present)
    tl.debug_barrier()

    states, least = tl.zeros(gains.shape, tl.int32), costs[0]
    for state in tl.static_range(1, _STATES):
        states, least = tl.where(costs[state] < least, state, states), tl.minimum(costs[state], least)
    along, square = tl.zeros_like(gains), tl.zeros_like(gains)
    for back in tl.range(channels, num_stages=1):
        step = channels - 1 - back
        pointers = token_ptrs + (step % 2 * (channels // 2) + step // 2) * stride
        bits = tl.load(pointers, present, 0)
        values, history = (
            (bits & ~_CHOICES).to(tl.float32, bitcast=True) * gains,
            states | ((bits >> states) & 1) * _STATES,
        )
        members, levels = _nearest_member(values, _subset(history), width, curve)
        along += values * levels
        square += levels * levels
        tl.store(pointers, ((states & 1) << (width - 1)) | members, present & is_final)
        states = history >> 1
    tl.debug_barrier()
    return along, square
