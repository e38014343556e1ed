"""Which of a tail's tokens count, and the basis that is fitted on them. torch_backend/fit.py gives the reasons."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..format import ENERGY_FLOOR, LEAST_ENERGY
from .tiles import PAGE
from .views import ENTRY, field, float_field

TOKENS = tl.constexpr(32)  # read at a time
LARGEST = tl.constexpr(3.38e38)  # that bfloat16 holds too
_ENERGY_FLOOR, _LEAST_ENERGY = tl.constexpr(ENERGY_FLOOR), tl.constexpr(LEAST_ENERGY)


class Real(NamedTuple):
    """Position p is real if the flags are not given, or if start <= p < stop and flags[p - start] is set."""

    flags: Any
    given: Any
    start: Any
    stop: Any


class Tail(NamedTuple):
    """One side of one head of a row's tail, whose positions `packed` to `due` - 1 are to be packed."""

    tokens: Any  # points to the side's first channel in tail slot 0
    slots: Any
    dim: Any
    bases: Any  # how many of the first channels have no mean
    packed: Any
    due: Any
    length: Any
    sinks_stop: Any  # the real tokens before this position become sinks
    real: Any


@triton.jit
def is_real(real: tl.tuple, positions: tl.tensor) -> tl.tensor:
    known = (positions >= real.start) & (positions < real.stop)
    return (tl.load(real.flags + (positions - real.start), known & (real.given != 0), 0) != 0) | (real.given == 0)


@triton.jit
def next_real(real: tl.tuple, start: tl.tensor, stop: tl.tensor) -> tl.tensor:
    """The first real position from `start` on, or `stop` if there is none before it."""
    found = stop
    while start < found:
        positions = start + tl.arange(0, PAGE)
        found = tl.min(tl.where(is_real(real, positions) & (positions < stop), positions, stop))
        start += PAGE
    return found


@triton.jit
def read_tokens(
    tail: tl.tuple, positions: tl.tensor, wanted: tl.tensor, channels: tl.tensor, SHAPE: tl.constexpr
) -> tl.tensor:
    """Tokens as float32 [positions, dim_block], with zeros for the positions that are not wanted."""
    slots = (positions % tail.slots).to(tl.int64)
    pointers = tail.tokens + slots[:, None] * (SHAPE.heads * SHAPE.channels) + channels[None, :]
    return tl.load(pointers, wanted[:, None] & (tl.arange(0, SHAPE.dim_block) < tail.dim)[None, :], 0.0).to(tl.float32)


@triton.jit
def _counted_moment(
    tail: tl.tuple, start: tl.tensor, stop: tl.tensor, centre: tl.tensor, SQUARED: tl.constexpr, SHAPE: tl.constexpr
) -> tl.tuple:
    """The sum over counted tokens of their distance from the centre, or of its square; and how many there are."""
    total, count = tl.zeros_like(centre), 0
    for first in range(start, stop, TOKENS):
        positions = first + tl.arange(0, TOKENS)
        counted = (positions < stop) & (positions >= tail.sinks_stop) & is_real(tail.real, positions)
        distances = read_tokens(tail, positions, counted, tl.arange(0, SHAPE.dim_block), SHAPE) - centre[None, :]
        if SQUARED:
            distances *= distances
        total += tl.sum(tl.where(counted[:, None], distances, 0.0), 0)
        count += tl.sum(counted.to(tl.int32))
    return total, count


@triton.jit
def counted_mean(tail: tl.tuple, start: tl.tensor, stop: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    zeros = tl.zeros((tl.constexpr(SHAPE.dim_block),), tl.float32)
    total, count = _counted_moment(tail, start, stop, zeros, False, SHAPE)
    return tl.where(tl.arange(0, SHAPE.dim_block) < tail.bases, 0.0, total / tl.maximum(count, 1))


@triton.jit
def _channel_energy(tail: tl.tuple, fit_tokens: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    energy, count = tl.zeros((tl.constexpr(SHAPE.dim_block),), tl.float32), 0
    start = tl.maximum(tail.packed, tail.length - fit_tokens)
    while start < tail.length:
        stop = tl.minimum(tail.length, start // PAGE * PAGE + PAGE)
        mean = counted_mean(tail, start, stop, SHAPE) if SHAPE.centred else tl.zeros_like(energy)
        squares, counted = _counted_moment(tail, start, stop, mean, True, SHAPE)
        energy += squares
        count += counted
        start = stop
    return energy / tl.maximum(count, 1)


@triton.jit
def _ranks(values: tl.tensor, dim: tl.tensor, scratch_ptr: tl.tensor) -> tl.tensor:
    """Each value's place in a stable descending sort of the first `dim`. None is NaN."""
    channel = tl.arange(0, values.shape[0])
    tl.debug_barrier()
    tl.store(scratch_ptr + channel, values)
    tl.debug_barrier()
    ranks = tl.zeros_like(channel)
    for other in range(dim):
        value = tl.load(scratch_ptr + other)
        ranks += ((value > values) | ((value == values) & (other < channel))).to(tl.int32)
    return tl.where(channel < dim, ranks, channel)


@triton.jit
def _relative(energy: tl.tensor, dim: tl.tensor, scratch_ptr: tl.tensor) -> tl.tensor:
    relative = energy / (tl.sum(tl.where(tl.arange(0, energy.shape[0]) < dim, energy, 0.0)) / dim)
    relative = tl.where(relative <= LARGEST, relative, 1.0)
    median = tl.sum(tl.where(_ranks(relative, dim, scratch_ptr) == dim - 1 - dim // 2, relative, 0.0))
    return relative + (_ENERGY_FLOOR * median + _LEAST_ENERGY)


@triton.jit
def fit(
    tail: tl.tuple,
    query_energy: tl.tensor,
    entry_ptr: tl.tensor,
    order_ptr: tl.tensor,
    stretch_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    stretched: tl.tensor,
    fit_tokens: tl.tensor,
    SHAPE: tl.constexpr,
) -> tl.tensor:
    """Store the order and stretch, and return the logit variance. Values are fitted to a query energy of ones.

    Several programs may fit the same side at once: all write the same final values.
    """
    channel, energy = tl.arange(0, SHAPE.dim_block), _channel_energy(tail, fit_tokens, SHAPE)
    importance, stretch = tl.where(energy == energy, energy, 0.0), tl.zeros_like(energy) + 1
    if stretched != 0:
        relative, heeded = _relative(energy, tail.dim, scratch_ptr), _relative(query_energy, tail.dim, scratch_ptr)
        importance = relative * heeded
        stretch = tl.where(tl.sum(query_energy) > 0, tl.sqrt(tl.sqrt(relative / heeded)), 1.0)
    ranks = _ranks(importance, tail.dim, scratch_ptr)
    tl.store(order_ptr + ranks, channel.to(tl.int16), channel < tail.dim)
    tl.store(stretch_ptr + ranks, stretch, channel < tail.dim)
    tl.debug_barrier()

    variance = 0.0
    for segment in range(field(entry_ptr, "segments")):
        own_ptr = entry_ptr + segment * ENTRY
        first, count = field(own_ptr, "first_rank"), field(own_ptr, "rank_count")
        in_segment = (ranks >= first) & (ranks < first + count)
        coded = tl.sum(tl.where(in_segment, energy / (stretch * stretch), 0.0)) / count
        variance += (
            float_field(own_ptr, "noise") * coded * tl.sum(tl.where(in_segment, query_energy * stretch * stretch, 0.0))
        )
    return variance
