"""How long a chunk is, and where a prompt is cut."""

from collections.abc import Iterable
from typing import Literal, TypeAlias

from transformers import PreTrainedConfig

from tq_kernels.format import PAGE

from ..checks import require_integer
from ..host.config import has_experts, model_shape

ChunkSetting: TypeAlias = int | Literal["auto"] | None

# The fewest and the most tokens of all rows together. Past 1,024, a CPU's kernel leaves attention to SDPA.
_CPU_TOKENS, _ACCELERATOR_TOKENS = (512, 1024), (2048, 8192)
_ACCELERATOR_VALUES = 2048 * 4096  # of hidden states. With fewer, a layer's kernels finish before the next are launched


def checked_setting(setting: object) -> ChunkSetting:
    if setting is None or setting == "auto":
        return "auto" if setting else None
    return require_integer('prefill_chunk_size, unless it is "auto" or None,', setting, 1)


def automatic_chunk(config: PreTrainedConfig, device_type: str, *, rows: int) -> int:
    """The tokens a row that keep the device busy. Each expert sees only a share of them, so experts get the most."""
    fewest, most = _CPU_TOKENS if device_type == "cpu" else _ACCELERATOR_TOKENS
    if has_experts(config):
        tokens = most
    elif device_type == "cpu":
        tokens = fewest
    else:
        tokens = min(most, max(fewest, _ACCELERATOR_VALUES // (model_shape(config)["hidden_size"] or 1)))
    return max(1, tokens // rows // PAGE) * PAGE


def cut_places(new: range, allowed: range, *, chunk: int | None, resume_points: Iterable[int] = ()) -> list[int]:
    """The positions at which a chunk begins, other than the first.

    They are multiples of the chunk, so a prompt is cut alike wherever its new tokens start.
    """
    places = set(resume_points)
    if chunk is not None and len(new) > chunk:
        places.update(range(chunk, new.stop, chunk))
    return sorted(place for place in places if place > new.start and place in allowed)
