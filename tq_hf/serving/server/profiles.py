"""`--profile auto`: a profile that is measured once, and kept in the user's cache folder."""

import hashlib
import logging
from pathlib import Path
from typing import Any

from huggingface_hub import cached_assets_path
from transformers.cli.serving.utils import parse_model_id
from transformers.utils import CONFIG_NAME, cached_file

from ...profiles.profile import Profile


def _revision(model_id: str) -> str:
    name, revision, gguf_file = parse_model_id(model_id)
    if not Path(name).is_dir():  # the Hub's cache keeps each commit's files in a folder of its name
        return Path(cached_file(name, gguf_file or CONFIG_NAME, revision=revision)).parent.name + (gguf_file or "")
    files = sorted(
        (str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in Path(name).glob("*.*")
    )
    return hashlib.sha256(repr((files, gguf_file)).encode()).hexdigest()


def kept_profile(model_id: str, model: Any, tokenizer: Any) -> Profile | None:
    log, name = logging.getLogger("tq_hf"), Path(model.name_or_path).resolve().name
    path = cached_assets_path("tq-hf", namespace="profiles", subfolder=name) / f"{_revision(model_id)}.safetensors"
    if not path.exists():
        log.info("tq-hf: measuring a profile. This takes some minutes, once for this revision of the model.")
        try:
            profile = Profile.measure(model, tokenizer)
        except ValueError as error:
            log.warning(f"tq-hf: serving without a profile. {error}")
            return None
        profile.save(path)
    log.info(f"tq-hf: using the profile {path}")
    return Profile.load(path)
