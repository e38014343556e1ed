"""Running a user's model for the library's own ends, and finding the model that is running.

transformers tells a cache neither its model nor the arguments of the call, so they are read from the call stack, by the
public names of methods' arguments.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import Cache, PreTrainedModel

from .versions import CACHE_KEYWORD


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Run the model in eval mode, with no dropout or checkpointing. Each module gets its own mode back."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def prefill_progress(cache: Cache) -> str:
    """How far the first forward over a new cache has come."""
    reached = [number for number, layer in enumerate(cache.layers, 1) if getattr(layer, "is_initialized", False)]
    return f"layer {max(reached, default=1)} of {len(cache.layers)}"


def read_zeros(model: Any, cache: Cache, tokens: int = 1, *, rows: int = 1) -> None:
    """Run the model over so many tokens, for their shapes alone."""
    prompt = torch.zeros((rows, tokens), dtype=torch.long, device=model.device)
    with torch.no_grad(), evaluating(model):
        model.base_model(input_ids=prompt, use_cache=True, **{CACHE_KEYWORD: cache})


def _model_calls() -> Iterator[dict[str, Any]]:
    """The variables of this thread's running methods of models, from the innermost on."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",) and isinstance(frame.f_locals.get("self"), PreTrainedModel):
            yield frame.f_locals
        frame = frame.f_back


def running_model() -> Any:
    """The innermost model that is running, with any that wrap it, as one with a head does. None if there is none."""
    found = None
    for variables in _model_calls():
        model = variables["self"]
        if found is None or (model is not found and any(module is found for module in model.modules())):
            found = model
    return found


def running_argument(name: str) -> Any:
    """The argument of this name in the innermost running method of a model that has one."""
    return next((variables[name] for variables in _model_calls() if name in variables), None)
