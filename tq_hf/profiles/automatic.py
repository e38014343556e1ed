"""`profile="auto"`: a profile that is measured once for some weights, and kept in the user's cache folder."""

import logging
from pathlib import Path
from typing import Any

from huggingface_hub import cached_assets_path
from transformers import AutoTokenizer, PreTrainedConfig

from ..identity.record import WeightsRecord
from .profile import Profile


def automatic_profile(model: Any, tokenizer: Any = None) -> Profile:
    """The tokenizer is by default the one beside the model's checkpoint."""
    if isinstance(model, PreTrainedConfig):
        raise ValueError('profile="auto" needs the model itself, and not its config.')
    log, name = logging.getLogger("tq_hf"), Path(model.name_or_path).resolve().name
    folder = cached_assets_path("tq-hf", namespace="profiles", subfolder=name)
    path = folder / f"{WeightsRecord.of(model).digest()}.safetensors"
    if not path.exists():
        tokenizer = tokenizer or _tokenizer_of(model)
        log.warning("tq-hf: measuring a profile. This takes some minutes, once for these weights.")
        Profile.measure(model, tokenizer).save(path)
    log.info(f"tq-hf: using the profile {path}")
    return Profile.load(path)


def _tokenizer_of(model: Any) -> Any:
    try:
        return AutoTokenizer.from_pretrained(model.name_or_path, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ValueError(
            f'profile="auto" finds no tokenizer at {model.name_or_path!r}. Use Profile.measure(model, tokenizer).'
        ) from error
