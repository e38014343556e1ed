"""Viterbi's search for a group of tokens' trellis codes. torch_backend/trellis.py is the reference."""

import math

from ..format import LANES, TRELLIS_STATES, Trellis, trellis_subset
from ..plan import Entry
from .lanes import Lanes, floats, ints, load, magnitude, smaller, store, to_floats, where
from .memory import Bytes, Floats, stack_floats
from .runtime import helper, inlined

_MIRRORED = int(Trellis.MIRRORED)
_subset = inlined(trellis_subset)


@inlined
def _channel(entry: Entry, step: int) -> int:
    return step % 2 * (entry.channels // 2) + step // 2


@helper
def search_paths(
    entry: Entry, table: Floats, values: Floats, stride: int, gains: Lanes, choices: Bytes, group: int
) -> Lanes:
    """Search the trellis for values · gains.

    Returns the best last states, and fills choices [steps, LANES] with a bit for each state.
    """
    costs, next_costs = stack_floats(TRELLIS_STATES * LANES), stack_floats(TRELLIS_STATES * LANES)
    errors = stack_floats(4 * LANES)
    first_state = TRELLIS_STATES - 1 if entry.trellis == _MIRRORED and group % 2 else 0
    for state in range(TRELLIS_STATES):
        store(costs, state * LANES, floats(0.0 if state == first_state else math.inf))
    for step in range(entry.channels):
        value, chosen = load(values, _channel(entry, step) * stride) * gains, ints(0)
        for subset in range(4):
            distance = magnitude(value - table[subset])
            for member in range(1, 1 << entry.width - 1):
                distance = smaller(magnitude(value - table[4 * member + subset]), distance)
            store(errors, subset * LANES, distance * distance)
        for state in range(TRELLIS_STATES):
            other = state + TRELLIS_STATES
            first = load(costs, (state >> 1) * LANES) + load(errors, _subset(state) * LANES)
            second = load(costs, (other >> 1) * LANES) + load(errors, _subset(other) * LANES)
            chosen = where(second < first, chosen | 1 << state, chosen)
            store(next_costs, state * LANES, smaller(second, first))
        for state in range(TRELLIS_STATES):
            store(costs, state * LANES, load(next_costs, state * LANES))
        store(choices, step * LANES, chosen)
    best, least = ints(0), load(costs, 0)
    for state in range(1, TRELLIS_STATES):
        best = where(load(costs, state * LANES) < least, state, best)
        least = smaller(load(costs, state * LANES), least)
    return best


@inlined
def step_back(
    entry: Entry, values: Floats, stride: int, gains: Lanes, choices: Bytes, step: int, states: Lanes
) -> tuple[int, Lanes, Lanes, Lanes]:
    """A step's channel, codes and levels, and the states before it."""
    channel, history = _channel(entry, step), states | (load(choices, step * LANES) >> states & 1) * TRELLIS_STATES
    value, spacing = load(values, channel * stride) * gains, 1.0 / (1 << entry.curve)
    u = (to_floats(_subset(history)) + (0.5 - (1 << entry.width))) * spacing
    members, levels = ints(0), u + u * magnitude(u)
    for member in range(1, 1 << entry.width - 1):
        u += 4 * spacing
        level = u + u * magnitude(u)
        is_nearer = magnitude(value - level) < magnitude(value - levels)
        members, levels = where(is_nearer, member, members), where(is_nearer, level, levels)
    return channel, (states & 1) << entry.width - 1 | members, levels, history >> 1
