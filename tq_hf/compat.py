"""Everything that differs between the supported transformers versions."""

import inspect

from transformers import GenerationMixin
from transformers.cache_utils import DynamicLayer

# 5.17 has only the older keyword, and its `forward` silently ignores the newer one.
CACHE_KEYWORD = (
    "cache"
    if "cache" in inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
    else "past_key_values"
)
_POSITIVE_CROP_IS_LENGTH = "deprecated" in inspect.getsource(DynamicLayer.crop)


def cropped_length(length: int, tokens_to_remove: int) -> int:
    """What `DynamicLayer.crop` would leave. 5.17 may pass a 0-d tensor."""
    count = int(tokens_to_remove)
    if count <= 0:
        return max(0, length + count)
    if _POSITIVE_CROP_IS_LENGTH:
        return min(length, count)
    raise ValueError(f"crop({count}) is not supported: pass a negative number, to remove that many tokens.")
