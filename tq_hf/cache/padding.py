"""Padding, for layers that never see their attention call, such as latent ones.

transformers asks a cache for the sizes of a mask, and does not show it the mask. So it is read from the caller.
"""

import inspect
from typing import Any

from torch import Tensor
from transformers import masking_utils

_ASKS_FOR_SIZES = inspect.unwrap(masking_utils._preprocess_mask_arguments).__code__


def note_padding(layers: list[Any]) -> None:
    """Once every row is fitted, its padding lies behind it."""
    waiting = [layer for layer in layers if getattr(layer, "path", "fused") != "fused" and not layer.is_fitted]
    if not waiting:
        return
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not _ASKS_FOR_SIZES:
        frame = frame.f_back
    mask = None if frame is None else frame.f_locals.get("attention_mask")
    for layer in waiting:
        layer.real_tokens = mask if isinstance(mask, Tensor) and mask.dim() == 2 else None
