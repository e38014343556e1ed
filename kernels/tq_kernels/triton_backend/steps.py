"""The grids and arguments of a store's kernels."""

import functools
import logging
from typing import NamedTuple

import torch
from torch import Tensor

from ..backend import Appender
from ..calls import Attention, Observed, Spans
from ..format import PAGE, divide_up
from ..store import UNLIMITED, Store
from ..tensors import largest_finite
from . import append, attend, finish, pack
from .launching import Launcher, RepeatedLaunch
from .products import QUERIES
from .tiles import Layout, layout_of
from .views import store_arguments

_WARPS_A_MULTIPROCESSOR = 8  # what fits at the attention kernel's register use
_PACKERS_A_MULTIPROCESSOR = 2


class Strides(NamedTuple):
    batch: int
    head: int
    token: int


def _strides(tensor: Tensor) -> Strides:
    """That of an axis of size 1 is arbitrary, and Triton would compile again for each kind of value."""
    (batch, heads, tokens, _), (batch_stride, head_stride, token_stride, _) = tensor.shape, tensor.stride()
    return Strides(
        batch=batch_stride if batch > 1 else 0,
        head=head_stride if heads > 1 else 0,
        token=token_stride if tokens > 1 else 0,
    )


@functools.cache
def _multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1


def _page_splits(store: Store, programs: int) -> int:
    """Whole waves of programs, as few as the longest split allows."""
    resident = _multiprocessors(store.device) * _WARPS_A_MULTIPROCESSOR
    fewest = divide_up(store.table_width, attend.SPLIT_PAGES.value)
    waves = divide_up(programs * fewest, resident)
    return max(1, min(store.table_width, waves * resident // programs))


@functools.cache
def _announce(keys: Layout, values: Layout) -> None:
    logging.getLogger("tq_hf").warning(
        "tq-hf: loading a GPU attention kernel. The first time on a machine it is compiled, which takes about 15 s."
    )


def _no_flags(store: Store) -> Tensor:
    """Stands in for an absent mask, which is never read, so that one compiled kernel serves with and without."""
    if "no flags" not in store.launch_arguments:
        store.launch_arguments["no flags"] = store.rows.counts.view(torch.bool)
    return store.launch_arguments["no flags"]


def _span_count(store: Store, spans: Spans | None) -> int:
    return len(spans.rows) if spans else store.row_count


def appender(launcher: Launcher, store: Store, keys: Tensor, values: Tensor, spans: Spans | None) -> Appender:
    token_blocks = divide_up(spans.longest if spans else keys.shape[2], append.TOKENS.value)
    grid = (_span_count(store, spans) * store.heads * token_blocks, 1, 1)
    launch = RepeatedLaunch(
        launcher,
        append.append,
        store.device,
        **store_arguments(store),
        spans_ptr=spans.table if spans else None,
        key_strides=_strides(keys),
        value_strides=_strides(values),
        tokens=keys.shape[2],
        token_blocks=token_blocks,
        tail_slots=store.tail_slots,
        row_stride=store.row_stride,
        max_length=store.policy.max_length,
    )
    return lambda store, keys, values: launch(grid, keys_ptr=keys, values_ptr=values)


def launch_pack(launcher: Launcher, store: Store, observed: Observed, spans: Spans | None) -> None:
    query, real, policy, shared = observed.query, observed.real, store.policy, store_arguments(store)
    sides = _span_count(store, spans) * store.heads * 2
    most_due = (store.tail_slots - policy.window) // PAGE
    shares = max(1, min(most_due, _PACKERS_A_MULTIPROCESSOR * _multiprocessors(store.device) // sides))
    launch = RepeatedLaunch(
        launcher,
        pack.pack,
        store.device,
        **shared,
        spans_ptr=spans.table if spans else None,
        query_ptr=store.rows.exact if query is None else query,
        query_strides=Strides(0, 0, 0) if query is None else _strides(query),
        real_ptr=_no_flags(store) if real is None else real,
        scratch_ptr=store.rows.stretch.new_empty((sides * shares, 2, shared["SHAPE"].dim_block, PAGE)),
        scale=float(observed.scale),
        tokens=0 if query is None else query.shape[2],
        group=0 if query is None else query.shape[1] // store.heads,
        has_real=int(real is not None),
        real_stride=0 if real is None else real.stride(0),
        real_start=observed.real_start,
        real_stop=0 if real is None else observed.real_start + real.shape[1],
        shares=shares,
        page_count=len(store.pool.pages),
        page_stride=store.page_stride,
        tail_slots=store.tail_slots,
        row_stride=store.row_stride,
        table_width=store.table_width,
        window=policy.window,
        granule=policy.granule,
        stretched=int(policy.stretched),
        fit_tokens=policy.fit_tokens,
    )
    launch((sides * shares, 1, 1))


class AttentionLaunches:
    """`attend` for each tier, then `finish`."""

    def __init__(
        self, launcher: Launcher, store: Store, query: Tensor, attention: Attention, spans: Spans | None
    ) -> None:
        batch, query_heads, tokens, _ = query.shape
        group, longest = query_heads // store.heads, spans.longest if spans else tokens
        heads, query_blocks = _span_count(store, spans) * store.heads, divide_up(group * longest, QUERIES.value)
        page_splits = _page_splits(store, heads * query_blocks)
        splits = page_splits + divide_up(store.sink_slots + store.tail_slots, attend.EXACT_SLOTS.value)
        result_count = batch * query_heads * tokens
        self.floats = store.rows.stretch
        self.partial_size = splits * result_count * (attend.PLAIN_SUMS.value + 2 * store.value_dim)
        self.output_shape = (batch, query_heads, tokens, store.value_dim)
        self.grid, self.finish_grid = (heads * splits, query_blocks, 1), (heads * group, longest, 1)
        shared = {
            **store_arguments(store),
            "spans_ptr": spans.table if spans else None,
            "tokens": tokens,
            "group": group,
            "page_splits": page_splits,
            "splits": splits,
            "result_count": result_count,
        }
        self.finish = RepeatedLaunch(launcher, finish.finish, store.device, **shared, limit=largest_finite(query.dtype))
        self.tiers = []
        for key_codec, value_codec in store.plan.tiers:
            keys, values = layout_of(store.plan.codecs[key_codec]), layout_of(store.plan.codecs[value_codec])
            _announce(keys, values)
            launch = RepeatedLaunch(
                launcher,
                attend.attend,
                store.device,
                **shared,
                **(_no_mask(store) if attention.mask is None else {}),
                query_strides=_strides(query),
                scale=float(attention.scale),
                softcap=float(attention.softcap),
                has_mask=int(attention.mask is not None),
                causal=int(attention.causal),
                lookback=attention.lookback,
                key_codec=key_codec,
                value_codec=value_codec,
                page_stride=store.page_stride,
                tail_slots=store.tail_slots,
                row_stride=store.row_stride,
                table_width=store.table_width,
                CAPPED=attention.softcap > 0,
                KEY_LAYOUT=keys,
                VALUE_LAYOUT=values,
                num_warps=1,
                num_stages=2 if keys.tiles[0].curve else 1,  # prefetched look-ups would fill shared memory
            )
            self.tiers.append(launch)

    def __call__(self, query: Tensor, attention: Attention) -> Tensor:
        partial, output = self.floats.new_empty(self.partial_size), query.new_empty(self.output_shape)
        grid, mask_arguments = self.grid, {}
        if (mask := attention.mask) is not None:
            strides = _strides(mask)
            mask_arguments = _mask_arguments(mask, strides, attention.mask_start, attention.mask_start + mask.shape[3])
            if strides.head or strides.token:  # each query may need a turn
                grid = (grid[0], grid[1], QUERIES.value)
        for launch in self.tiers:
            launch(grid, query_ptr=query, partial_ptr=partial, **mask_arguments)
        self.finish(self.finish_grid, partial_ptr=partial, output_ptr=output, sink_logits_ptr=attention.sink_logits)
        return output


def _mask_arguments(mask: Tensor, strides: Strides, start: int, stop: int) -> dict[str, Tensor | int]:
    return {
        "mask_ptr": mask,
        "mask_batch_stride": strides.batch,
        "mask_head_stride": strides.head,
        "mask_token_stride": strides.token,
        "mask_start": start,
        "mask_stop": stop,
    }


def _no_mask(store: Store) -> dict[str, Tensor | int]:
    return _mask_arguments(_no_flags(store), Strides(batch=0, head=0, token=0), start=0, stop=UNLIMITED)
