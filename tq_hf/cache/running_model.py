"""Finding the model that is using a cache, and the arguments of its call.

transformers tells a cache neither, so they are read from the call stack, by the public names of methods' arguments.
"""

import inspect
from collections.abc import Iterator
from typing import Any

from transformers import PreTrainedModel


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
    """Of the innermost running method of a model that has one so named."""
    return next((variables[name] for variables in _model_calls() if name in variables), None)
