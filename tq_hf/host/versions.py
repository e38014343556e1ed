"""Everything that differs between the supported transformers versions."""

import inspect

import torch
import transformers
from transformers import GenerationMixin
from transformers.cache_utils import DynamicLayer

# 5.17 has only the older keyword, and its `forward` silently ignores the newer one.
CACHE_KEYWORD = (
    "cache"
    if "cache" in inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
    else "past_key_values"
)

# The engine was largely rewritten after 5.17, and batching/ builds on private parts of 5.27's.
SUPPORTS_BATCHING = transformers.__version__.startswith("5.27.")

# 5.17's own chunked prefill reads the tokens of a filled cache a second time.
CHUNKS_CONTINUE_A_CACHE = CACHE_KEYWORD == "cache"


def cropped_length(length: int, tokens_to_remove: int) -> int:
    """What `DynamicLayer.crop` would leave. 5.17 may pass a 0-d tensor."""
    count = int(tokens_to_remove)
    if count <= 0:
        return max(0, length + count)
    # A positive count is a final length in 5.17 and an error in 5.27, so let the installed version decide.
    probe = DynamicLayer()
    probe.update(*torch.empty(2, 1, 1, length, 1))
    probe.crop(count)
    return int(probe.get_seq_length())


def require_continuous_batching() -> None:
    if not SUPPORTS_BATCHING:
        raise NotImplementedError(
            f"Continuous batching with a compressed cache needs transformers 5.27, and this is "
            f"{transformers.__version__}. Install that, or use generate."
        )
