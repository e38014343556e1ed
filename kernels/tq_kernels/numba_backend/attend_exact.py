"""Attention to a row's sinks and tail."""

from ..format import KEYS, PAGE, VALUES
from .matrices import Matrix, add_product, dot_rows
from .memory import Floats, as_floats, offset, stack_floats
from .runtime import helper, inlined
from .simd import LINE_BYTES, prefetch
from .softmax import AttendCall, Task, restrict, weigh
from .views import (
    FLOAT32,
    StoreView,
    exact_at,
    floats_at,
)

_AT_ONCE = 16  # tokens: they are used while they are in the nearest cache


@helper
def _tokens(store: StoreView, task: Task, slot: int, count: int, side: int, spare: Floats) -> Matrix:
    """Keys or values as float32: where they are, or converted into `spare`."""
    channel, dim = (0, store.key_dim) if side == KEYS else (store.key_dim, store.value_dim)
    if store.exact_kind == FLOAT32:
        data = as_floats(exact_at(store, task.row, slot, task.head, channel))
        return Matrix(data, store.heads * (store.key_dim + store.value_dim), count, dim)
    for index in range(count):
        token = exact_at(store, task.row, slot + index, task.head, channel)
        floats_at(token, store.exact_kind, dim, offset(spare, index * dim))
    return Matrix(spare, dim, count, dim)


@inlined
def _prefetch(store: StoreView, task: Task, start: int, stop: int, side: int) -> None:
    """One head's tokens lie too far apart for the processor to guess, and so evenly that few fit in its caches."""
    channel, dim = (0, store.key_dim) if side == KEYS else (store.key_dim, store.value_dim)
    for slot in range(start, stop):
        token = exact_at(store, task.row, slot, task.head, channel)
        for byte in range(0, dim * store.exact_itemsize, LINE_BYTES):
            prefetch(token, byte)


@helper
def attend_exact(call: AttendCall, task: Task, first_slot: int, count: int, position: int) -> None:
    """Attend to up to PAGE consecutive slots: the tail's from `position` on, or sinks."""
    store, lanes = call.store, task.lanes
    spare = stack_floats(_AT_ONCE * max(store.key_dim, store.value_dim))
    queries = Matrix(task.queries, store.key_dim, lanes, store.key_dim)
    for first in range(0, count, _AT_ONCE):
        _prefetch(store, task, first_slot + first + _AT_ONCE, first_slot + min(count, first + 2 * _AT_ONCE), KEYS)
        keys = _tokens(store, task, first_slot + first, min(_AT_ONCE, count - first), KEYS, spare)
        dot_rows(Matrix(offset(task.scores, first), PAGE, lanes, keys.rows), queries, keys)
    if first_slot < store.sink_slots:
        for index in range(count):
            restrict(call, task, index, store.sink_positions[task.row * store.sink_slots + first_slot + index] + 0, 1)
    else:
        restrict(call, task, 0, position, count)
    weigh(task, store.value_dim, count)
    sums = Matrix(task.sums, store.value_dim, lanes, store.value_dim)
    for first in range(0, count, _AT_ONCE):
        _prefetch(store, task, first_slot + first + _AT_ONCE, first_slot + min(count, first + 2 * _AT_ONCE), VALUES)
        values = _tokens(store, task, first_slot + first, min(_AT_ONCE, count - first), VALUES, spare)
        add_product(sums, Matrix(offset(task.scores, first), PAGE, lanes, values.rows), values)
