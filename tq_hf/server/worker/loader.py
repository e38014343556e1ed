"""Loading and enabling the model, in its own process."""

import functools
import logging
import os
import signal
from collections.abc import Callable
from typing import Any

import torch
from transformers import ContinuousBatchingConfig
from transformers.cli.serving import model_manager
from transformers.cli.serving.model_manager import ModelLoader
from transformers.cli.serving.utils import Modality

from ...batching.servable import can_share_prefixes, why_unbatched
from ...cache.describe import savings
from ...cache.spec import CacheSpec
from ...enabling.enable import enable, generating_part, require_compressible
from ...enabling.handle import Enabled
from ...host.private import require_overrides
from ..settings import Settings
from .batched_sampling import RequestSampling
from .kept import kept_calibration, kept_profile, with_kept_widths
from .placement import place
from .runners import Batched, InTurn

_PREFIX_CACHE_BYTES = 1 << 30  # by default, for requests that are served in turn
_log = logging.getLogger("tq_hf")


class CompressingLoader:
    """transformers' loader, whose models are enabled. It is pickled into the process that runs the model."""

    def __init__(self, loader: Any, settings: Settings, generation_state: Any) -> None:
        self.loader, self.settings, self.generation_state = loader, settings, generation_state

    def __getattr__(self, name: str) -> Any:
        if name == "loader":  # while it is being unpickled
            raise AttributeError(name)
        return getattr(self.loader, name)

    def load_model_and_processor(self, model_id: str, **options: Any) -> tuple[Any, Any]:
        _log.setLevel(logging.INFO)
        _log.addHandler(logging.StreamHandler())
        _log.propagate = False
        torch.backends.cuda.enable_cudnn_sdp(False)  # it would build a plan for each length of an uncompressed layer
        place(self.loader, self.loader.load_config(model_id)[0])
        model, processor = self.loader.load_model_and_processor(model_id, **options)
        devices = sorted({str(parameter.device) for parameter in model.parameters()})
        _log.info(f"tq-hf: the model is on {' and '.join(devices)}, in {model.dtype}.")
        # The runner is looked up once the model has loaded.
        model_manager.GenerateRunner = self._runner_for(generating_part(model), processor)
        return model, processor

    def _runner_for(self, model: Any, processor: Any) -> Callable[..., Any]:
        try:
            require_compressible(model)
        except (TypeError, ValueError) as error:
            if self.settings.prefix_folder is not None:
                raise ValueError(f"--prefix-folder needs a compressed cache. {error}") from None
            self._require_no_pool_flags(str(error).rstrip("."))
            _log.warning(f"tq-hf: requests are served in turn, and nothing is compressed. {error}")
            return functools.partial(InTurn, cache_use=lambda: 0.0)
        options = dict(self.settings.options)
        if options.get("profile") == "auto":
            options["profile"] = kept_profile(model, getattr(processor, "tokenizer", processor))
        spec = with_kept_widths(model, CacheSpec.of(model.config, **options))
        for line in savings(spec, model.config):
            _log.info(f"tq-hf: {line}")
        with enable(model, **options):
            reason = self._why_in_turn(model, processor, spec)
        if reason is None:
            return self._batched(model, self._enabled(model, options))
        self._require_no_pool_flags(reason)
        _log.warning(f"tq-hf: requests are served in turn, each with a compressed cache, since {reason}.")
        most_bytes = self.settings.cache_bytes or _PREFIX_CACHE_BYTES
        handle = self._enabled(model, options | {"prefix_cache": most_bytes if self.settings.shares_prefixes else None})
        return functools.partial(InTurn, cache_use=lambda: handle.stats.kept_bytes / most_bytes)

    def _require_no_pool_flags(self, reason: str) -> None:
        if self.generation_state.cb_config is not None:
            raise ValueError(f"the --cb-* flags set up a pool, but requests are served in turn, since {reason}.")

    def _why_in_turn(self, model: Any, processor: Any, spec: CacheSpec) -> str | None:
        if not self.settings.batches:
            return "continuous batching is turned off"
        if ModelLoader.get_model_modality(model.config, processor) != Modality.LLM:
            return "transformers batches only models that take text alone"
        if self.settings.prefix_folder is not None and not can_share_prefixes(model, spec):
            return "this model's prefixes can reach --prefix-folder in no other way"
        reason = why_unbatched(model, spec)
        return reason and f"this model cannot be batched: {reason}"

    def _enabled(self, model: Any, options: dict[str, Any]) -> Enabled:
        settings = self.settings
        folder = {"prefix_folder": settings.prefix_folder, "prefix_folder_size": settings.prefix_folder_size}
        handle = enable(model, **options, **folder)  # type: ignore[arg-type]
        handle._promise_no_change()

        def stop(*signalled: Any) -> None:
            handle._flush()
            os._exit(0)

        signal.signal(signal.SIGTERM, stop)
        return handle

    def _batched(self, model: Any, handle: Enabled) -> Callable[..., Batched]:
        require_overrides("tq-serve", Batched, RequestSampling)
        handle._calibrator, handle._pool_bytes = functools.partial(kept_calibration, model), self.settings.cache_bytes
        start_manager = model.init_continuous_batching

        def start_for_clients(**options: Any) -> Any:
            manager = start_manager(**options)
            manager.sample_with(RequestSampling())
            return manager

        model.init_continuous_batching = start_for_clients
        batching = self.generation_state.cb_config or ContinuousBatchingConfig()
        batching.allow_block_sharing = self.settings.shares_prefixes
        return functools.partial(Batched, batching=batching, context=self.generation_state.context_length(model.config))
