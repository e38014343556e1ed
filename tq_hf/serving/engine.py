"""transformers' continuous batching on packed pages. Every use of that engine's private parts is in this file."""

import copy
import functools
import logging
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import ContinuousBatchingConfig
from transformers.generation.continuous_batching.cache import PagedAttentionCache, group_layers_by_attn_type
from transformers.generation.continuous_batching.cache_allocators.full_attention import FullAttentionCacheAllocator
from transformers.generation.continuous_batching.continuous_api import (
    ContinuousBatchingManager,
    ContinuousBatchProcessor,
)
from transformers.generation.continuous_batching.model_runner import ModelRunner
from transformers.generation.continuous_batching.scheduler import SCHEDULER_MAPPING

from tq_kernels.format import PAGE, divide_up, page_count
from tq_kernels.tensors import plain_tensors

from ..cache.cache import TurboQuantCache
from ..cache.growing import GrowingLayer
from ..cache.settings import Settings
from .batch import Request
from .layers import ServedLayers
from .memory import LayerShape, Layout

# The engine keeps its books under these two names. A request's exact tokens are, in effect, a sliding window.
_PAGES, _ROWS = "full_attention", "sliding_attention"
_LONGEST_CONTEXT = 1 << 20  # for a model that states none


class _Allocator(FullAttentionCacheAllocator):
    """Hands out blocks of the engine's buffer. The kernels read them, so it builds no indices."""

    supports_block_sharing = False  # pages depend on their row's order and stretch
    supports_block_table = False

    def __init__(self, index: int, layout: Layout, block_bytes: int) -> None:
        self.layout = layout
        self._before_cache_tensor_init(index, [0], PAGE, block_bytes, allow_block_sharing=False)

    def register_cache_tensor(self, bytes_per_sector: int, non_trash_bytes: int, buffer: Tensor, pool: Any) -> None:
        self._copy_view = buffer.view(-1, self.bytes_per_block)
        self._after_cache_tensor_init(non_trash_bytes, bytes_per_sector, buffer, pool)


class _PageAllocator(_Allocator):
    def _compute_blocks_needed(self, allocated_blocks: int, past_length: int, query_length: int) -> int:
        return max(0, page_count(self.layout.policy.packable(past_length + query_length)) - allocated_blocks)


class _RowAllocator(_Allocator):
    layer_type = _ROWS

    def _compute_blocks_needed(self, allocated_blocks: int, past_length: int, query_length: int) -> int:
        return 1 - allocated_blocks


class PackedPagedCache(PagedAttentionCache):
    max_single_request_tokens: int

    def __init__(self, layout: Layout, config: Any, batching: Any, device: torch.device, context: int) -> None:
        self.layout, self.context = layout, context
        with plain_tensors(device):
            super().__init__(config, batching, device, cached_tensor_meta={}, dtype=layout.dtype)
            self.max_single_request_tokens = min(context, self.max_single_request_tokens)
            stores = layout.stores(self.cache_tensor, page_count(self.max_single_request_tokens))
        self.served = ServedLayers(layout.settings, stores, query_heads=config.num_attention_heads)

    def _create_allocator(self, *ignored: Any) -> _Allocator:
        self.cache_allocators[_ROWS] = _RowAllocator(1, self.layout, self.layout.sector_bytes)
        return _PageAllocator(0, self.layout, self.layout.block_bytes)

    def _max_num_sectors(
        self,
        available_bytes: int,
        probe_static_bytes: int | None,
        bytes_per_cache_token: int,
        pre_lm_head_peak: float,
        read_cost: float,
        lm_head_peak: float,
    ) -> int:
        """The engine expects a batch to read the whole pool at once. We decode part of one layer of one request."""
        context, read_cost = _context(self.config), self.layout.dense_token_bytes if self.device.type != "cpu" else 0
        beside = self.layout.bytes_beside_a_sector(page_count(context))
        token_bytes = bytes_per_cache_token + beside / self.tokens_per_sector
        sectors_for = functools.partial(super()._max_num_sectors, available_bytes, probe_static_bytes, token_bytes)
        sectors = sectors_for(pre_lm_head_peak, read_cost, lm_head_peak)
        if sectors * self.tokens_per_sector > context:  # no request is as long as the pool
            sectors = sectors_for(pre_lm_head_peak + read_cost * context, 0, lm_head_peak)
        return int(sectors)

    def can_store_request_tokens(self, state: Any, request_len: int, dry_run: bool = False) -> bool:
        if super().can_store_request_tokens(state, request_len, dry_run):
            return True
        self.pool.try_to_free_sectors()  # those that the other allocator has emptied
        return bool(super().can_store_request_tokens(state, request_len, dry_run))

    def count_storable_requests(self, list_blocks_needed: list[dict[str, int]]) -> int:
        self.pool.try_to_free_sectors()
        return int(super().count_storable_requests(list_blocks_needed))

    def extend_read_and_write_indices(
        self, request_id: str, past_length: int, query_length: int, *ignored: Any
    ) -> None:
        """The engine calls this for each request of the next forward, in order."""
        (row,) = self.cache_allocators[_ROWS].block_table[request_id]
        pages = self.cache_allocators[_PAGES].block_table[request_id]
        self.served.schedule(Request(row, past_length, query_length), pages)

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return self.served.update(keys, values, layer_idx)

    def free_blocks(self, request_id: str, no_cache: bool = False) -> None:
        for row in self.cache_allocators[_ROWS].block_table.get(request_id, ()):
            self.served.release(row)
        super().free_blocks(request_id, no_cache)

    def free_all_requests(self, clear_ledgers: bool = False) -> None:
        self.served.release_all()
        super().free_all_requests(clear_ledgers)

    def perform_cache_copy(self, copy_src_and_dst: dict[str, tuple[list[int], list[int]]]) -> None:
        """For several return sequences: the engine copies what is in its buffer, and this the rest of each row."""
        super().perform_cache_copy(copy_src_and_dst)
        self.served.fork(*copy_src_and_dst[_ROWS])

    def release_memory(self) -> NoReturn:
        raise NotImplementedError("A compressed pool cannot be released during a pause. Stop the manager instead.")


class _Manager(ContinuousBatchingManager):
    is_compressed = True
    _is_probing = False

    def __init__(self, settings: Settings, model: Any, generation_config: Any, batching: Any, hints: Any) -> None:
        self.settings, self.hints = settings, hints
        super().__init__(model, generation_config, batching, hints)
        resolved = self.continuous_batching_config
        unsupported = {
            "CUDA graphs": any(resolved.cuda_graph_booleans),
            "compilation": resolved.varlen_compile_config or resolved.decode_compile_config,
            "asynchronous batching": resolved.use_async_batching,
            "offloading to the CPU": resolved.cpu_offload_space != 0,
        }
        for feature, is_asked_for in unsupported.items():
            if is_asked_for:
                raise NotImplementedError(f"Continuous batching with a compressed cache does not support {feature}.")

    def switch_to_cb_friendly_attn(self, model: Any, auto_switch_to_flash: bool = True) -> None:
        """The model keeps SDPA, which the stand-ins hand to the kernels."""

    def _get_batch_processor(self) -> ContinuousBatchProcessor:
        is_new, processor = self.batch_processor is None, super()._get_batch_processor()
        if is_new:
            cache = processor.cache
            logging.getLogger("tq_hf").info(
                f"tq-hf: {cache.max_tokens_read:,} tokens fit in the compressed pool of "
                f"{cache.cache_tensor.nbytes / 1e6:,.0f} MB, less {cache.tokens_per_sector:,} for each request's "
                f"exact tokens. One request can have {cache.max_single_request_tokens:,}."
            )
        return processor

    def _run_probe_and_infer_num_sectors(self, cached_tensor_meta: Any) -> int:
        """On a GPU the engine measures made-up requests, which pay no heed to the model's context."""
        self._is_probing = True
        try:
            return int(super()._run_probe_and_infer_num_sectors(cached_tensor_meta))
        finally:
            self._is_probing = False

    def _sectors(self, layout: Layout, shapes: list[LayerShape], batching: Any) -> int:
        """`num_blocks` keeps its cost: it stands for the memory of so many uncompressed blocks."""
        sectors = batching.num_sectors
        if sectors is None:
            token_bytes = (
                sum(shape.heads * (shape.key_dim + shape.value_dim) for shape in shapes) * layout.dtype.itemsize
            )
            beside = layout.bytes_beside_a_sector(page_count(_context(self.model.config.get_text_config())))
            return max(1, batching.num_blocks * batching.page_size * token_bytes // (layout.sector_bytes + beside))
        if self.hints is not None and self.hints.num_requests and self.hints.max_generated_length:
            # Twice what the whole workload needs leaves the scheduler its margin, and the machine the rest.
            pages = page_count(self.hints.max_prompt_length + self.hints.max_generated_length)
            return min(sectors, 2 * self.hints.num_requests * (1 + divide_up(pages, layout.blocks_a_sector)))
        return int(sectors)

    def _build_cache_and_batch_processor(self, cached_tensor_meta: Any, batching: Any) -> ContinuousBatchProcessor:
        shapes = [
            LayerShape(heads=keys[1], key_dim=keys[3], value_dim=values[3])
            for _, ((keys, _, _), (values, _, _)) in sorted(cached_tensor_meta.items())
        ]
        layout, config = Layout(self.settings, shapes, self.model.dtype), copy.copy(self.model.config.get_text_config())
        config._attn_implementation_internal = "tq_hf"  # for SDPA the engine would build a mask over its whole pool
        if self._is_probing:
            context = batching.num_blocks * batching.page_size
            rows = min(batching.max_requests_per_batch, ModelRunner._probe_max_rows)
            batching.num_sectors = rows + divide_up(page_count(context), layout.blocks_a_sector)
        else:
            context, batching.num_sectors = _context(config), self._sectors(layout, shapes, batching)
        batching.max_blocks_per_request = 0
        cache = PackedPagedCache(layout, config, batching, self.model.device, context)
        scheduler = SCHEDULER_MAPPING[batching.scheduler_type](
            cache, batching.safety_margin, batching.max_requests_per_batch
        )
        return ContinuousBatchProcessor(
            cache=cache,
            config=config,
            generation_config=self.generation_config,
            continuous_batching_config=batching,
            logit_processor=self.logit_processor,
            input_queue=self.input_queue if self.is_tp_driver else None,
            cancel_queue=self.cancel_queue if self.is_tp_driver else None,
            output_router=self.output_router,
            background_thread_status=self.background_thread_status,
            model_device=self.model.device,
            model_dtype=self.model.dtype,
            scheduler=scheduler,
            distributed_helper=self.distributed_helper,
        )


def _context(config: Any) -> int:
    return int(getattr(config, "max_position_embeddings", _LONGEST_CONTEXT))


def _require_servable(model: Any, sample: TurboQuantCache) -> None:
    config = model.config.get_text_config(decoder=True)
    every_layer_packed = all(isinstance(layer, GrowingLayer) and not layer.is_sliding for layer in sample.layers)
    if not every_layer_packed or hasattr(config, "kv_lora_rank") or list(group_layers_by_attn_type(config)) != [_PAGES]:
        raise NotImplementedError(
            "Continuous batching with a compressed cache needs full attention in every layer, with no skip_layers, "
            "max_cache_len, sliding windows, latent attention or recurrent layers. Use generate."
        )
    if config._attn_implementation != "sdpa":
        raise NotImplementedError("Continuous batching with a compressed cache needs attn_implementation='sdpa'.")
    if len({parameter.device for parameter in model.parameters()}) > 1:
        raise NotImplementedError("Continuous batching with a compressed cache needs the model on one device.")


def start_manager(
    model: Any,
    sample: TurboQuantCache,
    generation_config: Any = None,
    continuous_batching_config: Any = None,
    workload_hints: Any = None,
) -> ContinuousBatchingManager:
    """In place of `model.init_continuous_batching`. `sample` is an empty cache with the wanted options."""
    _require_servable(model, sample)
    kept = getattr(model, "_cached_continuous_batching_manager", None)
    if isinstance(kept, _Manager):
        return kept
    if kept is not None:
        raise ValueError("This model keeps an uncompressed manager. Call destroy_cached_continuous_batching_manager().")
    generation_config = copy.deepcopy(generation_config or model.generation_config)
    if generation_config.eos_token_id is None:
        generation_config.eos_token_id = -1  # the engine's word for none
    batching = continuous_batching_config or getattr(generation_config, "continuous_batching_config", None)
    return _Manager(sample._settings, model, generation_config, batching or ContinuousBatchingConfig(), workload_hints)
