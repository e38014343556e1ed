"""The CUDA back end. An ordinary step is three launches: append, attend_pages and finish."""

import functools
from typing import Any

import torch
from torch import Tensor

from ..backend import Backend
from ..format import PAGE, History, Pages, offsets, page_count
from . import attend_pages, codes, finish
from .tiles import Layout, layout_of

_ROWS, _SPLIT_PAGES = attend_pages.ROWS.value, attend_pages.SPLIT_PAGES.value
_WARPS_A_MULTIPROCESSOR = 8  # what fits at the attention kernel's register use
_LONGEST_APPEND = 128


@functools.cache
def _resident_warps(device: torch.device) -> int:
    if device.type != "cuda":
        return _WARPS_A_MULTIPROCESSOR
    return torch.cuda.get_device_properties(device).multi_processor_count * _WARPS_A_MULTIPROCESSOR


def _divide_up(count: int, size: int) -> int:
    return -(-count // size)  # triton.cdiv takes microseconds, and this runs for every layer and token


def _layout(pages: Pages) -> Layout:
    return layout_of(pages.codec.segments, pages.order.shape[2], pages.centred)


def _pointers(pages: Pages) -> tuple[Tensor, ...]:
    return (*pages[1:], *pages.codec[1:])


def _segment_pointers(pages: Pages, index: int) -> tuple[Tensor, Tensor, Tensor]:
    _, word = offsets(pages.codec.segments, index)
    return pages.words[..., word:], pages.scales[:, :, :, index], pages.codec.levels[index]


class TritonBackend(Backend):
    name = "triton"

    def launch(self, kernel: Any, grid: tuple[int, ...], first: Tensor, *arguments: Any, **options: Any) -> None:
        with torch.cuda.device(first.get_device()):  # Triton launches on the current device, wherever the tensors are
            kernel[grid](first, *arguments, **options)

    def encode(self, coords: Tensor, pages: Pages, segment: int, start: int) -> None:
        channels, width, fit, curve, radius = pages.codec.segments[segment]
        batch, heads, tokens, _ = coords.shape
        touched = page_count(start + tokens) - start // PAGE
        self.launch(
            codes.encode,
            (batch * heads * touched,),
            *(coords.contiguous(), *_segment_pointers(pages, segment), radius),
            *(tokens, start, pages.capacity, touched, pages.words.shape[3], len(pages.codec.segments) * PAGE),
            *(channels, width, curve, int(fit)),
        )

    def decode(self, pages: Pages, first: int, last: int) -> Tensor:
        segments, _, rotation = pages.codec
        batch, heads, capacity, words_a_page = pages.words.shape
        coords = rotation.new_empty((batch, heads, (last - first) * PAGE, len(rotation)))
        for index, segment in enumerate(segments):
            self.launch(
                codes.decode,
                (batch * heads * (last - first),),
                *(coords[..., offsets(segments, index)[0] :], *_segment_pointers(pages, index)),
                *(first, last - first, capacity, words_a_page, len(segments) * PAGE, len(rotation)),
                *(segment.channels, segment.width),
            )
        return coords

    def append(self, history: History, keys: Tensor, values: Tensor) -> None:
        batch, heads, length, key_dim = keys.shape
        if not 0 < length <= _LONGEST_APPEND:
            return super().append(history, keys, values)
        tails = (history.keys.tail, history.values.tail)
        self.launch(
            codes.append,
            (batch * heads, length),
            *(keys, keys.stride(), values, values.stride(), tails, tails[0].shape[2], history.recent),
            *(heads, key_dim, values.shape[3]),
            num_warps=1,
        )

    def attend(self, query: Tensor, history: History, mask: Tensor | None, scale: float) -> Tensor:
        keys, values, sink_positions, packed, recent = history
        batch, query_heads, length, _ = query.shape
        _, heads, tail_capacity, dim = values.tail.shape
        group = query_heads // heads
        key_layout, value_layout = _layout(keys.pages), _layout(values.pages)
        if scale <= 0:  # the kernel multiplies hidden slots' -inf by the scale
            query, scale = query * scale, 1.0
        mask_strides: tuple[int, ...] = (0, 0, 0)
        if mask is not None:
            mask = mask.expand(*mask.shape[:-1], history.length)
            mask = (mask if mask.stride(-1) == 1 else mask.contiguous()).expand(batch, query_heads, length, -1)
            mask_strides = mask.stride()[:3]
        inputs = (query.stride(), mask, *mask_strides)

        # Whole waves of programs, as few as the longest split allows.
        row_blocks, pages = _divide_up(group * length, _ROWS), page_count(packed)
        resident = _resident_warps(query.device)
        programs = batch * heads * row_blocks
        waves = _divide_up(programs * _divide_up(pages, _SPLIT_PAGES), resident)
        split_pages = _divide_up(pages, waves * resident // programs)
        splits = _divide_up(pages, split_pages)
        rows = batch * query_heads * length
        partial = query.new_empty((rows, splits, 2 + value_layout.coded + dim), dtype=torch.float32)
        output = query.new_empty((batch, query_heads, length, dim))
        self.launch(
            attend_pages.attend_pages,
            (batch * heads * splits, row_blocks),
            query,
            *(*inputs, _pointers(keys.pages), _pointers(values.pages), partial),
            *(float(scale), length, keys.pages.capacity, packed, split_pages, splits),
            *(heads, group, key_layout, value_layout),
            num_warps=1,
            num_stages=2 if keys.pages.codec.segments[0].curve else 1,  # prefetched look-ups would fill shared memory
        )
        self.launch(
            finish.finish,
            (rows,),
            query,
            *(*inputs, _pointers(values.pages), (keys.sinks, values.sinks), (keys.tail, values.tail), sink_positions),
            *(partial, output, float(scale), length, tail_capacity, packed, recent, splits),
            *(sink_positions.shape[1], heads, group, key_layout, value_layout),
            *(1 << (value_layout.coded - 1).bit_length(), torch.finfo(query.dtype).max),
        )
        return output
