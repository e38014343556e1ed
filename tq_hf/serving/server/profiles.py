"""`--profile auto`: a profile that is measured once, and kept in the user's cache folder."""

import logging
from pathlib import Path
from typing import Any

from huggingface_hub import cached_assets_path

from ...identity.record import WeightsRecord
from ...profiles.profile import Profile


def kept_profile(model: Any, tokenizer: Any) -> Profile | None:
    log, name = logging.getLogger("tq_hf"), Path(model.name_or_path).resolve().name
    folder = cached_assets_path("tq-hf", namespace="profiles", subfolder=name)
    path = folder / f"{WeightsRecord.of(model).digest()}.safetensors"
    if not path.exists():
        log.info("tq-hf: measuring a profile. This takes some minutes, once for these weights.")
        try:
            profile = Profile.measure(model, tokenizer)
        except ValueError as error:
            log.warning(f"tq-hf: serving without a profile. {error}")
            return None
        profile.save(path)
    log.info(f"tq-hf: using the profile {path}")
    return Profile.load(path)
