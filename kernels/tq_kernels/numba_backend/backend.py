import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..backend import FEWEST_FUSED_TOKENS, Appender, Attender, Backend, Packer
from ..calls import Attention, Observed, Part, Spans
from ..format import KEYS, LANES, PAGE, Codec, Segment, divide_up, page_count, round_up
from ..plan import Plan
from ..pool import Pool, Strips
from ..store import Store
from ..tensors import largest_finite
from ..torch_backend.decode import decode
from . import codes, float_loops, instruction_sets, integer_loops, products
from .append import AppendCall, append
from .attend import LONG_PAGES, attend
from .attend_chunk import attend_chunk, scratch_floats
from .chunk_pages import ChunkCall
from .loops import MOST_QUERIES
from .memory import slots_of, to_bytes, to_slots
from .pack import PackCall, pack
from .softmax import AttendCall
from .tile_loops import MOST_ROWS, TILE, tile_scores, tile_sums
from .views import batch_view, store_view, tensor_view

_FEWEST_SHARED_PRODUCTS = 1 << 22  # multiply-adds; for fewer, waking the threads costs more than it saves
_PAGES_A_SPLIT = 8  # each split folds the query anew, and fewer would not pay for that
# Of one KV head in a task. Fewer would not pay for unpacking each page, and more would leave the processor's cache.
_FEWEST_CHUNK_QUERIES, _MOST_CHUNK_QUERIES = 64, 1024
_APPEND_SPANS, _APPEND_KEYS, _APPEND_VALUES = slots_of(AppendCall, "batch", "keys", "values")
_PACK_SPANS, _PACK_QUERY, _PACK_SCRATCH = slots_of(PackCall, "batch", "query", "scratch")
_ATTEND_SPANS, _ATTEND_QUERY, _ATTEND_SINK_LOGITS = slots_of(AttendCall, "batch", "query", "sink_logits")
_ATTEND_MASK, _ATTEND_PARTIAL, _ATTEND_OUTPUT = slots_of(AttendCall, "mask", "partial", "output")


def _shares(tasks: int, threads: int, *, most: int) -> int:
    """Enough shares of a row's pages for the tasks to divide evenly among the threads."""
    return 1 if tasks >= 8 * threads else min(threads // math.gcd(threads, tasks), most)


def _is_chunk(group: int, tokens: int) -> bool:
    return tokens > FEWEST_FUSED_TOKENS and group * tokens >= _FEWEST_CHUNK_QUERIES


def _chunk_task_size(queries: int, heads: int, threads: int) -> int:
    """As many queries as the processor's cache holds, such that the tasks divide evenly among the threads."""
    step = threads // math.gcd(threads, heads)
    tasks = min(round_up(divide_up(queries, _MOST_CHUNK_QUERIES), step), queries // _FEWEST_CHUNK_QUERIES)
    return round_up(divide_up(queries, tasks), TILE)


def _chunk_call(store: Store, call: AttendCall) -> ChunkCall:
    instructions = products.tile_instructions(store.plan) if store.table_width >= LONG_PAGES else None
    addresses = [0, 0]
    if instructions is not None:
        variants = (products.variant_of(loop, Segment(0, 1), 0, instructions.name) for loop in (tile_scores, tile_sums))
        addresses = list(map(products.address_of, variants))
    coords = round_up(max(max(codec.coords, codec.dim) for codec in store.plan.codecs), MOST_ROWS)
    return ChunkCall(
        attention=to_bytes(call),
        per_word=0 if instructions is None else instructions.per_word,
        scores_loop=addresses[0],
        sums_loop=addresses[1],
        coords=coords,
        scratch_size=scratch_floats(store.key_dim, store.value_dim, coords=coords, queries=call.lanes),
        scratch=0,
    )


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


class NumbaBackend(Backend):
    name = "numba"

    def most_fused_tokens(self) -> int:
        """A longer turn mostly attends to its own, exact tokens, which SDPA does as well."""
        return 1024

    def tokens_to_try(self, group: int, tokens: int) -> int:
        return _FEWEST_CHUNK_QUERIES if _is_chunk(group, tokens) else 1

    def pages_to_try(self, store: Store) -> tuple[int, ...]:
        has_room_for_long_rows = store.table_width + store.tail_slots // PAGE >= LONG_PAGES
        return (1, LONG_PAGES) if has_room_for_long_rows else (1,)

    def appender(self, store: Store, keys: Tensor, values: Tensor, spans: Spans | None) -> Appender:
        tokens = keys.shape[2]
        call = AppendCall(
            store=store_view(store),
            batch=batch_view(store, spans, tokens),
            keys=tensor_view(keys),
            values=tensor_view(values),
            tasks_a_span=page_count(spans.longest if spans else tokens),
        )
        prepared = to_slots(call)

        def run(store: Store, keys: Tensor, values: Tensor, spans: Spans | None) -> None:
            slots = prepared[:]
            slots[_APPEND_KEYS], slots[_APPEND_VALUES] = keys.data_ptr(), values.data_ptr()
            if spans is not None:
                slots[_APPEND_SPANS] = spans.table.data_ptr()
            append.run(slots, torch.get_num_threads() if tokens > PAGE else 1)

        return run

    def packer(self, store: Store, observed: Observed, spans: Spans | None) -> Packer:
        query, threads = observed.query, torch.get_num_threads()
        tasks = (len(spans.rows) if spans else store.row_count) * store.heads * 2
        if store.tail_slots < store.policy.window + store.policy.granule:  # nothing can be due: it only counts queries
            threads = 1
        scratch_size = threads * 2 * max(store.key_dim, store.value_dim) * PAGE
        call = PackCall(
            store=store_view(store),
            batch=batch_view(store, spans, 0 if query is None else query.shape[2]),
            query=tensor_view(query),
            scale=observed.scale,
            real=0,
            real_stride=0,
            real_start=0,
            real_stop=0,
            shares=_shares(tasks, threads, most=1 + store.tail_slots // PAGE // 2),
            scratch=0,
        )
        prepared = to_slots(call)

        def run(store: Store, observed: Observed, spans: Spans | None) -> None:
            slots, real, start = prepared[:], observed.real, observed.real_start
            if real is not None:
                stop = start + real.shape[1]
                slots = to_slots(
                    call._replace(real=real.data_ptr(), real_stride=real.stride(0), real_start=start, real_stop=stop)
                )
            scratch = store.rows.stretch.new_empty(scratch_size)
            slots[_PACK_QUERY], slots[_PACK_SCRATCH] = _address(observed.query), scratch.data_ptr()
            if spans is not None:
                slots[_PACK_SPANS] = spans.table.data_ptr()
            pack.run(slots, min(threads, torch.get_num_threads()))

        return run

    def attender(self, store: Store, query: Tensor, attention: Attention, spans: Spans | None) -> Attender:
        batch, query_heads, tokens, _ = query.shape
        products_a_query = (store.table_width * PAGE + store.tail_slots) * (store.key_dim + store.value_dim)
        is_shared = batch * query_heads * tokens * products_a_query >= _FEWEST_SHARED_PRODUCTS
        group, longest = query_heads // store.heads, spans.longest if spans else tokens
        heads, threads = (
            (len(spans.rows) if spans else batch) * store.heads,
            torch.get_num_threads() if is_shared else 1,
        )
        if is_chunk := _is_chunk(group, longest):
            lanes = _chunk_task_size(group * longest, heads, threads)
            query_blocks, splits = divide_up(group * longest, lanes), 1
            loops = long_loops = products.unpackers_address(store.plan)
        else:
            query_blocks = divide_up(group * longest, MOST_QUERIES)
            lanes = divide_up(group * longest, query_blocks)
            splits = _shares(heads * query_blocks, threads, most=1 + store.table_width // _PAGES_A_SPLIT)
            loops = products.table_address(store.plan, lanes, in_bytes=False)
            long_loops = products.table_address(store.plan, lanes, in_bytes=store.table_width >= LONG_PAGES)
        output_shape = (batch, query_heads, tokens, store.value_dim)
        partial_size = batch * query_heads * tokens * splits * (2 + store.value_dim)
        call = AttendCall(
            store=store_view(store),
            batch=batch_view(store, spans, tokens),
            query=tensor_view(query),
            mask=tensor_view(None),
            mask_itemsize=0,
            mask_start=0,
            causal=attention.causal,
            lookback=attention.lookback,
            scale=attention.scale,
            softcap=attention.softcap,
            sink_logits=0,
            limit=largest_finite(query.dtype),
            products=loops,
            long_products=long_loops,
            lanes=lanes,
            query_blocks=query_blocks,
            splits=splits,
            partial=0,
            output=0,
        )
        prepared, new_floats, is_float32 = to_slots(call), store.rows.stretch.new_empty, query.dtype == torch.float32
        chunk = _chunk_call(store, call) if is_chunk else None
        prepared_for_mask: tuple[Any, ...] | None = None

        def run(store: Store, query: Tensor, attention: Attention, spans: Spans | None) -> Tensor:
            nonlocal prepared, prepared_for_mask
            mask, start, output = attention.mask, attention.mask_start, new_floats(*output_shape)
            if mask is not None and (mask_form := (mask.shape, mask.stride(), start)) != prepared_for_mask:
                masked = call._replace(mask=tensor_view(mask), mask_itemsize=mask.dtype.itemsize, mask_start=start)
                prepared, prepared_for_mask = to_slots(masked), mask_form
            slots = prepared[:]
            if mask is not None:
                slots[_ATTEND_MASK] = mask.data_ptr()
            slots[_ATTEND_QUERY], slots[_ATTEND_OUTPUT] = query.data_ptr(), output.data_ptr()
            if splits > 1:
                partial = new_floats(partial_size)
                slots[_ATTEND_PARTIAL] = partial.data_ptr()
            if spans is not None:
                slots[_ATTEND_SPANS] = spans.table.data_ptr()
            if attention.sink_logits is not None:
                slots[_ATTEND_SINK_LOGITS] = attention.sink_logits.data_ptr()
            running = torch.get_num_threads() if is_shared else 1
            if chunk is None:
                attend.run(slots, running)
            else:
                scratch = new_floats(running * chunk.scratch_size)
                own_fields = to_slots(chunk._replace(scratch=scratch.data_ptr()))[len(slots) :]
                attend_chunk.run(slots + own_fields, running)
            return output if is_float32 else output.to(query.dtype)

        return run

    def decode(self, store: Store, part: Part) -> Tensor:
        """The rotation is a plain matrix product, which BLAS does best."""
        return decode(self.unpack, store, part)

    def busiest_loop(self, *, of_chunks: Plan | None = None) -> tuple[Callable[[], None], int] | None:
        fastest = next(iter(instruction_sets.available()), None)
        if (instructions := fastest if of_chunks is None else products.tile_instructions(of_chunks)) is None:
            return None
        steps, strips = 256, 1 << 15
        sums = min(instructions.accumulators, instructions.words // 2) * 3 // 4  # its factors need registers too
        variant = products.variant_of(integer_loops.only_products, Segment(0, 1), sums, instructions.name)
        words, result = torch.ones(steps, instructions.words, dtype=torch.int16), torch.empty(strips, LANES)
        unused: dict[str, Any] = dict.fromkeys(codes.ProductCall._fields, 0)

        def run() -> None:
            used: dict[str, Any] = {
                "codes": words.data_ptr(),
                "result": result.data_ptr(),
                "result_stride": LANES,
                "streams": steps,
            }
            call = codes.ProductCall(**unused | used)._replace(product=products.unrounded(variant), strips=strips)
            codes.products.run(to_slots(call), torch.get_num_threads())

        return run, strips * words.numel() * instructions.per_word * sums

    def unpack(self, strips: Strips, codec: Codec, levels: Tensor) -> Tensor:
        coords = levels.new_empty((len(strips.codes), codec.coords, PAGE))
        for index, segment in enumerate(codec.segments):
            call = codes.ProductCall(
                product=products.unrounded(products.variant_of(float_loops.unpack, segment, queries=1)),
                strips=len(coords),
                codes=strips.codes[:, codec.first_word(index) :].data_ptr(),
                codes_stride=strips.codes.stride(0),
                scales=strips.scales[:, index].data_ptr(),
                scales_stride=strips.scales.stride(0),
                levels=levels[index].data_ptr(),
                streams=segment.channels // 2,
                queries=0,
                given=0,
                result=coords[:, codec.first_coord(index) :].data_ptr(),
                result_stride=coords.stride(0),
            )
            codes.products.run(to_slots(call), torch.get_num_threads())
        return coords.mT

    def encode(self, pool: Pool, segment: int, start: int, coords: Tensor) -> None:
        tokens = coords.shape[1]
        padded = coords.new_zeros((len(coords), LANES + tokens + LANES))  # the kernel overwrites whole groups
        padded[:, LANES:-LANES] = coords
        call = codes.EncodeCall(
            pages=pool.pages.data_ptr(),
            page_words=pool.codebook.plan.page_words,
            constants=pool.codebook.constants.data_ptr(),
            entries=pool.codebook.entries.data_ptr(),
            segment=segment,
            coords=padded[:, LANES:].data_ptr(),
            stride=padded.stride(0),
            start=start,
            tokens=tokens,
        )
        codes.encode.run(to_slots(call), torch.get_num_threads())

    def score(self, pool: Pool, folded: Tensor) -> Tensor:
        if len(folded) > MOST_QUERIES:  # decoding once for a BLAS product then beats unpacking again
            return super().score(pool, folded)
        pages, plan, queries = pool.pages, pool.codebook.plan, len(folded)
        codec, scores = plan.codec(0), folded.new_zeros((len(pages), queries, PAGE))
        for index, segment in enumerate(codec.segments):
            segment_queries = folded.narrow(1, codec.first_coord(index), segment.channels).contiguous()
            call = codes.ProductCall(
                product=products.fastest(segment, KEYS, queries, in_bytes=False),
                strips=len(scores),
                codes=pages.data_ptr() + codec.first_word(index) * pages.itemsize,
                codes_stride=pages.stride(0),
                scales=pages.data_ptr() + (codec.code_words + index * PAGE) * pages.itemsize,
                scales_stride=pages.stride(0),
                levels=pool.codebook.tables(codec).levels[index].data_ptr(),
                streams=segment.channels // 2,
                queries=queries,
                given=segment_queries.data_ptr(),
                result=scores.data_ptr(),
                result_stride=queries * PAGE,
            )
            is_shared = scores.numel() * segment.channels >= _FEWEST_SHARED_PRODUCTS
            codes.products.run(to_slots(call), torch.get_num_threads() if is_shared else 1)
        return scores.transpose(0, 1).flatten(1)

    def pages_to_score(self, folded: Tensor) -> int:
        return super().pages_to_score(folded) if len(folded) > MOST_QUERIES else 1024
