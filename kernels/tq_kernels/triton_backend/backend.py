import functools
import logging
import warnings
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.runtime.errors import OutOfResources

from ..backend import Backend
from ..calls import Attention, Observed, Spans
from ..format import PAGE, Codec, divide_up, page_count
from ..plan import Plan
from ..pool import Blocks, Pool
from ..store import UNLIMITED, Store
from ..tensors import largest_finite
from ..torch_backend.attend import attend_in_chunks
from ..torch_backend.backend import TorchBackend
from . import append, attend, codes, finish, pack
from .products import QUERIES
from .tiles import Layout, layout_of
from .views import store_arguments

_WARPS_A_MULTIPROCESSOR = 8  # what fits at the attention kernel's register use
_PACKERS_A_MULTIPROCESSOR = 2


@triton.jit
def _nothing(pointer: tl.tensor) -> None:
    pass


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


def trust_constants(kernel: Any) -> None:
    """Triton would check at every launch that no module constant has changed, which takes long. Ours never do."""
    kernel.used_global_vals = {}


class TritonBackend(Backend):
    name = "triton"

    def __init__(self) -> None:
        self.too_large: set[Plan] = set()  # for the GPU's shared memory

    def try_out(self, device: torch.device) -> None:
        """Raises if Triton cannot build its launchers, for which it needs a C compiler and Python's headers."""
        self.launch(_nothing, (1,), device, pointer=torch.empty(1, device=device))

    def launch(self, kernel: Any, grid: tuple[int, ...], device: torch.device, **arguments: Any) -> None:
        if device.type != "cuda" or device.index == torch.cuda.current_device():
            kernel.run(grid=grid, warmup=False, **arguments)
        else:
            with torch.cuda.device(device):  # Triton launches on the current device, wherever the tensors are
                kernel.run(grid=grid, warmup=False, **arguments)
        trust_constants(kernel)

    def append(self, store: Store, keys: Tensor, values: Tensor, spans: Spans | None) -> None:
        token_blocks = divide_up(spans.longest if spans else keys.shape[2], append.TOKENS.value)
        self.launch(
            append.append,
            (_span_count(store, spans) * store.heads * token_blocks,),
            store.device,
            **store_arguments(store),
            spans_ptr=spans.table if spans else None,
            keys_ptr=keys,
            key_strides=_strides(keys),
            values_ptr=values,
            value_strides=_strides(values),
            tokens=keys.shape[2],
            token_blocks=token_blocks,
            tail_slots=store.tail_slots,
            row_stride=store.row_stride,
            max_length=store.policy.max_length,
        )

    def pack(self, store: Store, observed: Observed, spans: Spans | None) -> None:
        if self.fuses(store):
            try:
                return self._pack(store, observed, spans)
            except OutOfResources as error:  # raised before the kernel runs
                self._give_up(store, error)
        TorchBackend().pack(store, observed, spans)

    def attend(self, store: Store, query: Tensor, attention: Attention, spans: Spans | None) -> Tensor:
        if self.fuses(store):
            try:
                return self._attend(store, query, attention, spans)
            except OutOfResources as error:
                self._give_up(store, error)
        return attend_in_chunks(self, store, query, attention, spans)

    def fuses(self, store: Store) -> bool:
        return store.plan not in self.too_large

    def _give_up(self, store: Store, error: Exception) -> None:
        self.too_large.add(store.plan)
        warnings.warn(
            f"TurboQuantCache's kernels for heads of {store.key_dim} channels do not fit this GPU ({error}). These "
            "layers stay compressed, but attend more slowly. Fewer bits may fit, or list them in skip_layers.",
            stacklevel=2,
        )

    def _pack(self, store: Store, observed: Observed, spans: Spans | None) -> None:
        query, real, policy, shared = observed.query, observed.real, store.policy, store_arguments(store)
        sides = _span_count(store, spans) * store.heads * 2
        most_due = (store.tail_slots - policy.window) // PAGE
        shares = max(1, min(most_due, _PACKERS_A_MULTIPROCESSOR * _multiprocessors(store.device) // sides))
        self.launch(
            pack.pack,
            (sides * shares,),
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

    def _attend(self, store: Store, query: Tensor, attention: Attention, spans: Spans | None) -> Tensor:
        batch, query_heads, tokens, _ = query.shape
        mask, group, longest = attention.mask, query_heads // store.heads, spans.longest if spans else tokens
        mask_strides = Strides(0, 0, 0) if mask is None else _strides(mask)
        heads, query_blocks = _span_count(store, spans) * store.heads, divide_up(group * longest, QUERIES.value)
        page_splits = _page_splits(store, heads * query_blocks)
        splits = page_splits + divide_up(store.sink_slots + store.tail_slots, attend.EXACT_SLOTS.value)
        result_size = attend.PLAIN_SUMS.value + 2 * store.value_dim
        partial = store.rows.stretch.new_empty((splits, batch * query_heads * tokens, result_size))
        output = query.new_empty((batch, query_heads, tokens, store.value_dim))
        shared = {
            **store_arguments(store),
            "spans_ptr": spans.table if spans else None,
            "partial_ptr": partial,
            "tokens": tokens,
            "group": group,
            "page_splits": page_splits,
            "splits": splits,
            "result_count": partial.shape[1],
        }
        for key_codec, value_codec in store.plan.tiers:
            keys, values = layout_of(store.plan.codecs[key_codec]), layout_of(store.plan.codecs[value_codec])
            _announce(keys, values)
            self.launch(
                attend.attend,
                (heads * splits, query_blocks, QUERIES.value if mask_strides.head or mask_strides.token else 1),
                store.device,
                **shared,
                query_ptr=query,
                query_strides=_strides(query),
                mask_ptr=_no_flags(store) if mask is None else mask,
                scale=float(attention.scale),
                softcap=float(attention.softcap),
                has_mask=int(mask is not None),
                mask_batch_stride=mask_strides.batch,
                mask_head_stride=mask_strides.head,
                mask_token_stride=mask_strides.token,
                mask_start=0 if mask is None else attention.mask_start,
                mask_stop=UNLIMITED if mask is None else attention.mask_start + mask.shape[3],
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
        self.launch(
            finish.finish,
            (heads * group, longest),
            store.device,
            **shared,
            sink_logits_ptr=attention.sink_logits,
            output_ptr=output,
            limit=largest_finite(query.dtype),
        )
        return output

    def decode(self, blocks: Blocks, codec: Codec, levels: Tensor) -> Tensor:
        coords = levels.new_empty((len(blocks.codes), PAGE, codec.coords))
        for index, segment in enumerate(codec.segments):
            self.launch(
                codes.decode,
                (len(coords),),
                coords.device,
                coords_ptr=coords[..., codec.first_coord(index) :],
                codes_ptr=blocks.codes[:, codec.first_word(index) :],
                scales_ptr=blocks.scales[:, index],
                levels_ptr=levels[index],
                codes_stride=blocks.codes.stride(0),
                scales_stride=blocks.scales.stride(0),
                coord_count=codec.coords,
                CHANNELS=segment.channels,
                WIDTH=segment.width,
            )
        return coords

    def encode(self, pool: Pool, segment: int, start: int, coords: Tensor) -> None:
        self.launch(
            codes.encode,
            (page_count(start + coords.shape[1]) - start // PAGE,),
            coords.device,
            pages_ptr=pool.pages,
            constants_ptr=pool.codebook.constants,
            entries_ptr=pool.codebook.entries,
            coords_ptr=coords.clone(memory_format=torch.contiguous_format),  # the kernel overwrites them
            segment=segment,
            start=start,
            tokens=coords.shape[1],
            page_words=pool.codebook.plan.page_words,
        )


def _span_count(store: Store, spans: Spans | None) -> int:
    return len(spans.rows) if spans else store.row_count
