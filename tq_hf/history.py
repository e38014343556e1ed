"""What a cache does to a History besides packing it. Each function leaves the one it is given as it was."""

from collections.abc import Callable

import torch
from torch import Tensor

from tq_kernels.backend import Backend
from tq_kernels.coding import plain_tensors
from tq_kernels.format import PAGE, Codec, History, Pages, Side, page_count

_TAIL_STEP = 32


def empty(keys: Tensor, values: Tensor, codecs: tuple[Codec, Codec], centred: bool) -> History:
    def side(like: Tensor, codec: Codec) -> Side:
        batch, heads, _, dim = like.shape
        nothing = like.new_empty((batch, heads, 0, dim))
        return Side(Pages.empty(codec, batch, heads, centred=centred), nothing, nothing)

    with plain_tensors(keys.device):
        positions = keys.new_empty((len(keys), 0), dtype=torch.int32)
        return History(side(keys, codecs[0]), side(values, codecs[1]), positions, 0, 0)


def appended(backend: Backend, history: History, keys: Tensor, values: Tensor) -> History:
    key_side, value_side, sink_positions, packed, recent = history
    needed = recent + keys.shape[2]
    if needed > key_side.tail.shape[2] or keys.dtype != key_side.tail.dtype or values.dtype != value_side.tail.dtype:
        capacity = -(-needed // _TAIL_STEP) * _TAIL_STEP if recent else needed
        key_side = with_tail(key_side, 0, recent, capacity, keys.dtype)
        value_side = with_tail(value_side, 0, recent, capacity, values.dtype)
        history = History(key_side, value_side, sink_positions, packed, recent)
    backend.append(history, keys, values)
    return History(key_side, value_side, sink_positions, packed, needed)


def with_tail(side: Side, start: int, stop: int, capacity: int | None = None, dtype: torch.dtype | None = None) -> Side:
    """The side with a new tail of the slots start to stop - 1. Dtypes are promoted as concatenation would."""
    old = side.tail
    dtype = torch.promote_types(old.dtype, dtype or old.dtype)
    with plain_tensors(old.device):
        tail = old.new_empty(
            (*old.shape[:2], stop - start if capacity is None else capacity, old.shape[3]), dtype=dtype
        )
        tail[:, :, : stop - start] = old[:, :, start:stop]
        return Side(side.pages, side.sinks.to(dtype), tail)


def cropped(history: History, length: int) -> History:
    """The first `length` tokens. What will be overwritten is copied first."""
    recent, packed = max(0, length - history.packed), min(length, history.packed)

    def crop(side: Side) -> Side:
        if packed < history.packed:
            pages = side.pages.resized(page_count(packed))
            if packed % PAGE:
                pages.scales[:, :, -1, :, packed % PAGE :] = 0  # a dropped NaN must not linger
            side = side._replace(pages=pages)
        return with_tail(side, 0, recent)

    with plain_tensors(history.sink_positions.device):
        positions = torch.where(history.sink_positions < packed, history.sink_positions, -1)
        return History(crop(history.keys), crop(history.values), positions, packed, recent)


def mapped(history: History, change: Callable[[Tensor], Tensor], codec: Callable[[Codec], Codec]) -> History:
    """`change` applied to every tensor that has a batch axis, which is always the first."""

    def side(old: Side) -> Side:
        pages = Pages(codec(old.pages.codec), *(change(tensor).contiguous() for tensor in old.pages[1:]))
        return Side(pages, change(old.sinks).contiguous(), change(old.tail).contiguous())

    with plain_tensors(history.sink_positions.device):
        return History(side(history.keys), side(history.values), change(history.sink_positions), *history[3:])
