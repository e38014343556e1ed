"""What runs in the model's own process."""

import logging
import weakref
from typing import Any

from ..enable import enable

_managers: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # by model


class CompressingLoader:
    """transformers' loader, whose models are enabled. It is pickled into the process that runs the model."""

    def __init__(self, loader: Any, options: dict[str, Any]) -> None:
        self.loader = loader
        self.options = options

    def __getattr__(self, name: str) -> Any:
        if name == "loader":  # while it is being unpickled
            raise AttributeError(name)
        return getattr(self.loader, name)

    def load_model_and_processor(self, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        logger = logging.getLogger("tq_hf")
        logger.setLevel(logging.INFO)
        logger.addHandler(logging.StreamHandler())
        logger.propagate = False
        model, processor = self.loader.load_model_and_processor(*args, **kwargs)
        enable(model, **self.options)
        start_manager = model.init_continuous_batching

        def start_for_clients(**options: Any) -> Any:
            _managers[model] = start_manager(**options)
            _managers[model].sample_by_request()
            return _managers[model]

        model.init_continuous_batching = start_for_clients
        return model, processor


def pool_limit(model: Any, processor: Any) -> int:
    """In tokens, prompt and answer."""
    return int(_managers[model].batch_processor.cache.max_single_request_tokens)
