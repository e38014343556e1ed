"""The manager of transformers' continuous batching, with a compressed pool in place of its own."""

import contextlib
import copy
import logging
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import torch
from transformers import ContinuousBatchingConfig
from transformers.generation.continuous_batching.cb_logits_processors import (
    CLASSIC_TO_CB_PROCESSORS_MAP,
    ContinuousBatchingLogitsProcessorList,
)
from transformers.generation.continuous_batching.continuous_api import (
    ContinuousBatchingManager,
    ContinuousBatchProcessor,
)
from transformers.generation.continuous_batching.model_runner import ModelRunner
from typing_extensions import override

from tq_kernels.format import PAGE, page_count

from ..cache.spec import CacheSpec
from ..host.config import longest_request
from ..host.private import KEPT_MANAGER, require_overrides
from ..identity.epochs import Epochs
from ..identity.scopes import owner_of
from ..identity.state import ModelState
from ..prefixes.disk import Folder
from ..spec.shapes import LayerShape
from . import rotary
from .allocators import ALLOCATORS
from .basis import Calibration
from .layout import Layout
from .pool import PackedPagedCache
from .scheduling import OWNER, CarefulScheduler, scheduler_class
from .servable import can_share_prefixes, why_unbatched
from .shelving import BlockShelf

_CPU_POOL_BYTES = 1 << 30  # by default. The engine would take 60% of the machine's memory, and write to all of it
_SPARE_SECTORS = 2  # that the engine adds to its buffer


class Calibrator(Protocol):
    def __call__(self, spec: CacheSpec, state: ModelState, *, needs_basis: bool) -> Calibration: ...


class Setup(NamedTuple):
    spec: CacheSpec
    calibration_for: Calibrator
    read_state: Callable[[], ModelState]
    folder: Folder | None
    pool_bytes: int | None


class _Manager(ContinuousBatchingManager):
    logit_processor: Any
    is_compressed = True
    batch_processor: Any
    was_sized_by_probe = _is_probing = False
    _state_of_pool: ModelState | None = None

    def __init__(self, setup: Setup, model: Any, generation_config: Any, batching: Any, hints: Any) -> None:
        self.setup, self.spec, self.hints = setup, setup.spec, hints
        self.scheduler_class = scheduler_class(batching.scheduler_type)
        self.length_dependent = rotary.length_dependent(model)
        self.takes_little = model.device.type == "cpu" and batching.max_memory_percent is None
        super().__init__(model, generation_config, batching, hints)
        self.logit_processor.supported_keys[OWNER] = bytes
        self.epochs, self._this_thread = Epochs(setup.read_state), threading.local()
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

    @override
    def switch_to_cb_friendly_attn(self, model: Any, auto_switch_to_flash: bool = True) -> None:
        """The model keeps SDPA, which the stand-ins hand to the kernels."""

    def sample_with(self, sampling: Any) -> None:
        """Leave all sampling to this logits processor. It is called before the manager starts."""
        replaced = tuple(CLASSIC_TO_CB_PROCESSORS_MAP.values())
        kept = [processor for processor in self.logit_processor.logits_processor if not isinstance(processor, replaced)]
        self.logit_processor = ContinuousBatchingLogitsProcessorList([*kept, sampling])
        self.logit_processor.tensors_required = 1
        self.logit_processor.supported_keys[OWNER] = bytes
        self.generation_config.do_sample = False

    @override
    def add_request(self, *args: Any, prefix_scope: str = "", **kwargs: Any) -> Any:
        if not getattr(self._this_thread, "has_checked", False):
            self.epochs.check()
        owner = owner_of(self.epochs.name_for_request(), scope=prefix_scope)
        return super().add_request(*args, **kwargs, **{OWNER: owner})

    @override
    def add_requests(self, *args: Any, **kwargs: Any) -> Any:
        self.epochs.check()
        self._this_thread.has_checked = True
        try:
            return super().add_requests(*args, **kwargs)
        finally:
            self._this_thread.has_checked = False

    @override
    @contextlib.contextmanager
    def pause(self, *args: Any, **kwargs: Any) -> Iterator[Any]:
        """Weights are updated in a pause. Requests that are waiting already must not find the older pages."""
        with super().pause(*args, **kwargs) as released_bytes:
            state = self.epochs.state
            try:
                yield released_bytes
            finally:
                self.epochs.check()
                if self.epochs.state != state and self.batch_processor is not None:
                    self.batch_processor.cache.changes_of_model += 1

    def prepare_to_be_used_again(self) -> None:
        self.model.eval()  # as a new manager does
        self.epochs.check()
        if self.epochs.state != self._state_of_pool and not self.is_running():
            self.batch_processor = None  # its basis was fitted to other weights

    @override
    def _generation_step(self) -> None:
        if not self.length_dependent:
            return super()._generation_step()
        reaches = [
            rotary.Reach(request.query_length, max(request.state.current_len(), len(request.state.initial_tokens)))
            for request in self.batch_processor.inputs_and_outputs.requests_in_batch
        ]
        with rotary.by_request(self.length_dependent, reaches):
            super()._generation_step()

    @override
    def _get_batch_processor(self) -> ContinuousBatchProcessor:
        is_new = self.batch_processor is None
        with torch.accelerator.device_index(self.model.device.index):  # the engine measures the current GPU
            processor = super()._get_batch_processor()
        if is_new:
            logging.getLogger("tq_hf").info(f"tq-hf: {processor.cache.capacity_in_words()}")
        return processor

    @override
    def _run_probe_and_infer_num_sectors(self, cached_tensor_meta: Any) -> int:
        """Size the pool. On a GPU the engine measures made-up requests, which pay no heed to the model's context."""
        self.was_sized_by_probe = self._is_probing = True
        try:
            return int(super()._run_probe_and_infer_num_sectors(cached_tensor_meta))
        finally:
            self._is_probing = False

    def _sectors(self, layout: Layout, batching: Any) -> int:
        """How many sectors the pool gets.

        `num_blocks` keeps its cost: it stands for the memory of so many uncompressed blocks.
        """
        sectors, context = batching.num_sectors, longest_request(self.model.config)
        sector_cost = layout.sector_bytes + layout.bytes_beside_a_sector(page_count(context))
        if self.setup.pool_bytes is not None:
            if self.setup.pool_bytes < (least := (layout.sectors_for(2 * PAGE) + _SPARE_SECTORS) * sector_cost):
                raise ValueError(
                    f"A pool of {self.setup.pool_bytes:,} bytes holds no request. Give it {least:,} or more."
                )
            return self.setup.pool_bytes // sector_cost - _SPARE_SECTORS
        if sectors is None:
            return max(1, batching.num_blocks * batching.page_size * layout.uncompressed_token_bytes // sector_cost)
        if not self.was_sized_by_probe:
            return int(sectors)
        if self.hints is not None and self.hints.num_requests and self.hints.max_generated_length:
            # Twice what the whole workload needs leaves the scheduler its margin, and the machine the rest.
            length = self.hints.max_prompt_length + self.hints.max_generated_length
            return min(sectors, 2 * self.hints.num_requests * layout.sectors_for(length))
        if self.takes_little:
            return min(sectors, max(_CPU_POOL_BYTES // sector_cost, layout.sectors_for(context)))
        return int(sectors)

    @override
    def _build_cache_and_batch_processor(self, cached_tensor_meta: Any, batching: Any) -> ContinuousBatchProcessor:
        shapes = [
            LayerShape(heads=keys[1], key_dim=keys[3], value_dim=values[3], itemsize=self.model.dtype.itemsize)
            for _, ((keys, _, _), (values, _, _)) in sorted(cached_tensor_meta.items())
        ]
        shares = batching.allow_block_sharing and can_share_prefixes(self.model, self.spec)
        self._state_of_pool = self.epochs.state
        calibration = self.setup.calibration_for(self.spec, self._state_of_pool, needs_basis=shares)
        widths = calibration.widths
        if self.setup.folder is not None:  # blocks of one size fill a pool, and a folder's may have the usual split
            widths = {index: layer._replace(has_even_keys=False) for index, layer in widths.items()}
        layout = Layout(self.spec.with_widths(widths), shapes, self.model.dtype, shares=shares)
        config = copy.copy(self.model.config.get_text_config())
        config._attn_implementation_internal = "tq_hf"  # for SDPA the engine would build a mask over its whole pool
        if self._is_probing:
            context = batching.num_blocks * batching.page_size
            rows = min(batching.max_requests_per_batch, ModelRunner._probe_max_rows)
            batching.num_sectors = rows + layout.sectors_for(context)
        else:
            context, batching.num_sectors = longest_request(config), self._sectors(layout, batching)
        batching.max_blocks_per_request = 0
        cache = PackedPagedCache(layout, config, batching, self.model.device, context, calibration.basis or None)
        if self.setup.folder is not None:
            cache.shelf = BlockShelf(self.setup.folder, cache.served, self.epochs)
        scheduler = self.scheduler_class(cache, batching.safety_margin, batching.max_requests_per_batch)
        cache.owner_of_waiting = scheduler.owner_of_waiting
        scheduler.vocabulary = self.model.get_input_embeddings().num_embeddings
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


def start_manager(
    model: Any,
    setup: Setup,
    generation_config: Any = None,
    continuous_batching_config: Any = None,
    workload_hints: Any = None,
) -> ContinuousBatchingManager:
    """A manager with a compressed pool, in place of `model.init_continuous_batching`."""
    require_overrides("Continuous batching", _Manager, PackedPagedCache, CarefulScheduler, *ALLOCATORS)
    kept = getattr(model, KEPT_MANAGER, None)
    if isinstance(kept, _Manager):
        kept.prepare_to_be_used_again()
        return kept
    if kept is not None:
        raise ValueError("This model keeps an uncompressed manager. Call destroy_cached_continuous_batching_manager().")
    if (reason := why_unbatched(model, setup.spec)) is not None:
        raise NotImplementedError(
            f"Continuous batching with a compressed cache cannot serve this model: {reason}. Use generate."
        )
    generation_config = copy.deepcopy(generation_config or model.generation_config)
    if generation_config.eos_token_id is None:
        generation_config.eos_token_id = -1  # the engine's word for none
    batching = continuous_batching_config or getattr(generation_config, "continuous_batching_config", None)
    batching = batching or ContinuousBatchingConfig()
    if setup.folder is not None and not (batching.allow_block_sharing and can_share_prefixes(model, setup.spec)):
        raise NotImplementedError(
            "This batching engine shares no prefixes, so it cannot use prefix_folder. Leave that out, or use generate."
        )
    return _Manager(setup, model, generation_config, batching, workload_hints)
