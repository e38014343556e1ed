"""The grids and arguments of a store's kernels."""

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from ..backend import Appender, Packer
from ..calls import Attention, Observed, Part, Spans, most_pages
from ..format import PAGE, divide_up
from ..store import UNLIMITED, Store
from ..tensors import largest_finite
from . import append, attend, decode, finish, fold, pack
from .launching import Arguments, Launcher, RepeatedLaunch
from .products import QUERIES
from .tiles import tiers_of
from .views import store_arguments

_WARPS_A_MULTIPROCESSOR = 8  # what fits at the attention kernel's register use
_RESERVED_BYTES = 1024  # of shared memory, for each program
_PACKERS_A_MULTIPROCESSOR = 2
_MOST_UNSHARED_SPLITS = 64  # one program of `finish` merges so many in two passes


class Strides(NamedTuple):
    batch: int
    head: int
    token: int


def _strides(tensor: Tensor) -> Strides:
    """A tensor's strides.

    That of an axis of size 1 is arbitrary, and Triton would compile again for each kind of value.
    """
    (batch, heads, tokens, _), (batch_stride, head_stride, token_stride, _) = tensor.shape, tensor.stride()
    return Strides(
        batch=batch_stride if batch > 1 else 0,
        head=head_stride if heads > 1 else 0,
        token=token_stride if tokens > 1 else 0,
    )


def _resident_programs(launcher: Launcher, kernel: Hashable) -> int:
    """How many programs of this attention kernel the GPU runs at once. The self-check has shown what each takes."""
    each = _WARPS_A_MULTIPROCESSOR
    if launcher.gpu is not None and kernel in launcher.shared_bytes:
        fitting = (launcher.gpu.shared_bytes + _RESERVED_BYTES) // (launcher.shared_bytes[kernel] + _RESERVED_BYTES)
        each = max(1, min(each, fitting))
    return launcher.multiprocessors * each


def _page_splits(resident: int, pages: int, programs: int) -> int:
    """Whole waves of programs, as few as the longest split allows."""
    fewest = divide_up(pages, attend.SPLIT_PAGES.value)
    waves = divide_up(programs * fewest, resident)
    return max(1, min(pages, waves * resident // programs))


def _no_flags(store: Store) -> Tensor:
    """Takes the place of an absent mask, which is never read, so that one compiled kernel serves with and without."""
    if "no flags" not in store.launch_arguments:
        store.launch_arguments["no flags"] = store.rows.counts.view(torch.bool)
    return store.launch_arguments["no flags"]


def _span_count(store: Store, spans: Spans | None) -> int:
    return len(spans.rows) if spans else store.row_count


def appender(launcher: Launcher, store: Store, keys: Tensor, values: Tensor, spans: Spans | None) -> Appender:
    token_blocks = divide_up(spans.longest if spans else keys.shape[2], append.TOKENS.value)
    grid = (_span_count(store, spans) * store.heads * token_blocks, 1, 1)
    arguments = Arguments(
        key_strides=_strides(keys),
        value_strides=_strides(values),
        tokens=keys.shape[2],
        token_blocks=token_blocks,
        tail_slots=store.tail_slots,
        row_stride=store.row_stride,
        max_length=store.policy.max_length,
    )
    launch = RepeatedLaunch(launcher, append.append, store_arguments(store), arguments)

    def run(store: Store, keys: Tensor, values: Tensor, spans: Spans | None) -> None:
        launch(grid, spans_ptr=spans.table if spans else None, keys_ptr=keys, values_ptr=values)

    return run


def packer(launcher: Launcher, store: Store, observed: Observed, spans: Spans | None) -> Packer:
    query, policy, shared = observed.query, store.policy, store_arguments(store)
    sides = _span_count(store, spans) * store.heads * 2
    most_due = (store.tail_slots - policy.window) // PAGE
    shares = max(1, min(most_due, _PACKERS_A_MULTIPROCESSOR * launcher.multiprocessors // sides))
    scratch_size = sides * shares * 2 * shared.given["SHAPE"].dim_block * PAGE
    arguments = Arguments(
        query_strides=Strides(0, 0, 0) if query is None else _strides(query),
        scale=float(observed.scale),
        tokens=0 if query is None else query.shape[2],
        group=0 if query is None else query.shape[1] // store.heads,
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
        is_ring=int(policy.is_ring),
    )
    launch = RepeatedLaunch(launcher, pack.pack, shared, arguments)

    def run(store: Store, observed: Observed, spans: Spans | None) -> None:
        real = observed.real
        launch(
            (sides * shares, 1, 1),
            spans_ptr=spans.table if spans else None,
            query_ptr=store.rows.exact if observed.query is None else observed.query,
            scratch_ptr=store.rows.stretch.new_empty(scratch_size),
            real_ptr=_no_flags(store) if real is None else real,
            has_real=int(real is not None),
            real_stride=0 if real is None else real.stride(0),
            real_start=observed.real_start,
            real_stop=0 if real is None else observed.real_start + real.shape[1],
        )

    return run


def launch_decode(launcher: Launcher, store: Store, part: Part) -> Tensor:
    side, rows, heads, positions = part
    dim, shared = store.plan.codec(side).dim, store_arguments(store)
    tokens = store.rows.exact.new_empty((len(rows), len(heads), len(positions), dim))
    if not tokens.numel():
        return tokens
    token_blocks = divide_up(positions.stop, decode.TOKENS.value) - positions.start // decode.TOKENS.value
    arguments = Arguments(
        side=side,
        first_row=rows.start,
        first_head=heads.start,
        heads=len(heads),
        start=positions.start,
        stop=positions.stop,
        token_blocks=token_blocks,
        page_stride=store.page_stride,
        tail_slots=store.tail_slots,
        row_stride=store.row_stride,
        table_width=store.table_width,
        limit=largest_finite(store.dtype),
    )
    grid = (len(rows) * len(heads) * token_blocks, divide_up(dim, decode.MOST_CHANNELS.value), 1)
    RepeatedLaunch(launcher, decode.decode, shared, arguments, num_stages=1)(grid, output_ptr=tokens)
    return tokens


class AttentionLaunches:
    """`fold`, `attend` and `finish`. They share one scratch buffer: the folded queries, then the partial results."""

    def __init__(
        self, launcher: Launcher, store: Store, query: Tensor, attention: Attention, spans: Spans | None
    ) -> None:
        (batch, query_heads, tokens, _), own_store = query.shape, store_arguments(store)
        shape, tiers = own_store.given["SHAPE"], tiers_of(store.plan)
        group, longest = query_heads // store.heads, spans.longest if spans else tokens
        heads, query_blocks = _span_count(store, spans) * store.heads, divide_up(group * longest, QUERIES.value)
        resident = _resident_programs(launcher, (shape, tiers))
        page_splits = _page_splits(resident, most_pages(store, attention, spans), heads * query_blocks)
        splits = page_splits + divide_up(store.sink_slots + store.tail_slots, attend.EXACT_SLOTS.value)
        result_count = batch * query_heads * tokens
        self.scratch_size = result_count * (shape.folded_size + splits * shape.partial_size)
        self.output_shape = (batch, query_heads, tokens, store.value_dim)
        warps = launcher.multiprocessors * _WARPS_A_MULTIPROCESSOR
        fold_shares = min(divide_up(warps, result_count), divide_up(shape.folded_size, fold.COORDS.value))
        finish_shares = divide_up(2 * store.value_dim, finish.COLUMNS.value) if splits > _MOST_UNSHARED_SPLITS else 1
        self.fold_grid = (heads * group, longest, fold_shares)
        self.attend_grid = (heads * splits, query_blocks, 1)
        self.finish_grid = (heads * group, longest, finish_shares)
        sizes = Arguments(tokens=tokens, group=group)
        strides = Arguments(query_strides=_strides(query))
        partials = Arguments(page_splits=page_splits, splits=splits, result_count=result_count)
        step_arguments = Arguments(
            **(_no_mask(store) if attention.mask is None else {}),
            scale=float(attention.scale),
            softcap=float(attention.softcap),
            has_mask=int(attention.mask is not None),
            causal=int(attention.causal),
            lookback=attention.lookback,
            page_stride=store.page_stride,
            tail_slots=store.tail_slots,
            row_stride=store.row_stride,
            table_width=store.table_width,
            CAPPED=attention.softcap > 0,
            TIERS=tiers,
        )
        options = {"num_stages": 2 if tiers.are_curved else 1}  # prefetched look-ups would fill shared memory
        if (gpu := launcher.gpu) is not None and not gpu.suits_the_kernel:  # it has no asynchronous copies
            options = {"num_stages": 1} | ({"maxnreg": 255} if gpu.platform == "cuda" else {})
        self.fold = RepeatedLaunch(
            launcher, fold.fold, own_store, sizes, strides, Arguments(shares=fold_shares), num_warps=1, num_stages=1
        )
        self.attend = RepeatedLaunch(
            launcher, attend.attend, own_store, sizes, strides, partials, step_arguments, num_warps=1, **options
        )
        limit = Arguments(limit=largest_finite(query.dtype), shares=finish_shares)
        self.finish = RepeatedLaunch(launcher, finish.finish, own_store, sizes, partials, limit, num_stages=1)

    def __call__(self, store: Store, query: Tensor, attention: Attention, spans: Spans | None) -> Tensor:
        scratch, output = store.rows.stretch.new_empty(self.scratch_size), query.new_empty(self.output_shape)
        grid, table, mask_arguments = self.attend_grid, spans.table if spans else None, {}
        if (mask := attention.mask) is not None:
            strides = _strides(mask)
            mask_arguments = _mask_arguments(mask, strides, attention.mask_start, attention.mask_start + mask.shape[3])
            if strides.head or strides.token:  # each query may need a turn
                grid = (grid[0], grid[1], QUERIES.value)
        self.fold(self.fold_grid, spans_ptr=table, query_ptr=query, scratch_ptr=scratch)
        self.attend(grid, spans_ptr=table, query_ptr=query, scratch_ptr=scratch, **mask_arguments)
        sinks = attention.sink_logits
        self.finish(self.finish_grid, spans_ptr=table, scratch_ptr=scratch, output_ptr=output, sink_logits_ptr=sinks)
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
