"""What runs in the model's own process."""

import functools
import logging
import weakref
from typing import Any

import torch
from transformers.cli.serving import model_manager
from transformers.cli.serving.model_manager import ModelLoader
from transformers.cli.serving.utils import CBGenerateRunner, Modality

from ...cache.describe import savings
from ...enabling import enable, require_compressible
from ...identity.scopes import current_scope
from ...spec.cache import CacheSpec
from ..engine.servable import why_unbatched
from .kept import kept_calibration, kept_profile
from .placement import place

_PREFIX_CACHE_BYTES = 1 << 30  # for requests that are served in turn
_log = logging.getLogger("tq_hf")
_managers: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # by model
configs_served_in_turn: list[Any] = []


class CompressingLoader:
    """transformers' loader, whose models are enabled. It is pickled into the process that runs the model."""

    def __init__(self, loader: Any, options: dict[str, Any], *, batches: bool, shares_prefixes: bool) -> None:
        self.loader, self.options, self.batches, self.shares_prefixes = loader, options, batches, shares_prefixes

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
        try:
            require_compressible(model)
        except (TypeError, ValueError) as error:
            _log.warning(f"tq-hf: requests are served in turn, and nothing is compressed. {error}")
            _serve_in_turn(model)
        else:
            self._compress(model, processor)
        return model, processor

    def _compress(self, model: Any, processor: Any) -> None:
        options = dict(self.options)
        if options.get("profile") == "auto":
            options["profile"] = kept_profile(model, getattr(processor, "tokenizer", processor))
        spec = CacheSpec.of(model.config, **options)
        for line in savings(spec, model.config):
            _log.info(f"tq-hf: {line}")
        with enable(model, **options):
            reason = self._why_in_turn(model, processor, spec)
        if reason is None:
            handle = enable(model, **options)
            handle._promise_no_change()
            handle._calibrator = functools.partial(kept_calibration, model)
            _batch_for_clients(model)
        else:
            _log.warning(f"tq-hf: requests are served in turn, each with a compressed cache, since {reason}.")
            prefix_cache = _PREFIX_CACHE_BYTES if self.shares_prefixes else None
            enable(model, **options, prefix_cache=prefix_cache)._promise_no_change()
            _serve_in_turn(model)

    def _why_in_turn(self, model: Any, processor: Any, spec: CacheSpec) -> str | None:
        if not self.batches:
            return "continuous batching is turned off"
        if ModelLoader.get_model_modality(model.config, processor) != Modality.LLM:
            return "transformers batches only models that take text alone"
        reason = why_unbatched(model, spec)
        return reason and f"this model cannot be batched: {reason}"


def _serve_in_turn(model: Any) -> None:
    configs_served_in_turn.append(model.config)
    generate = model.generate

    def generate_in_scope(*, prefix_scope: str, **options: Any) -> Any:
        current_scope.set(prefix_scope)
        return generate(**options)

    model.generate = generate_in_scope


class _ScopedRunner(CBGenerateRunner):
    def _build_continuous_batching_kwargs(self, generation_kwargs: dict[str, Any]) -> dict[str, Any]:
        scope = {"prefix_scope": generation_kwargs["prefix_scope"]}
        return super()._build_continuous_batching_kwargs(generation_kwargs) | scope


def _batch_for_clients(model: Any) -> None:
    model_manager.CBGenerateRunner = _ScopedRunner  # looked up once the model has loaded
    start_manager = model.init_continuous_batching

    def start_for_clients(**options: Any) -> Any:
        _managers[model] = start_manager(**options)
        _managers[model].sample_by_request()
        return _managers[model]

    model.init_continuous_batching = start_for_clients


def pool_limit(model: Any, processor: Any) -> int | None:
    """In tokens, prompt and answer. None if requests are served in turn."""
    return int(_managers[model].batch_processor.cache.max_single_request_tokens) if model in _managers else None
