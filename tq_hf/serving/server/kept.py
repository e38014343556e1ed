"""What a server measures once for a model, and keeps in the user's cache folder."""

import contextlib
import hashlib
import logging
from pathlib import Path
from typing import Any

from huggingface_hub import cached_assets_path

from ...files.container import Format
from ...identity.record import WeightsRecord
from ...identity.state import ModelState
from ...profiles.profile import Profile
from ..engine.basis import FIELDS, Basis, fit_basis

_BASIS_FORMAT = Format("tq-hf basis", version=1, first_fully_checked=1)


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


def kept_basis(model: Any, options: dict[str, Any], state: ModelState) -> dict[int, Basis]:
    """Fitting reads 1,024 tokens, which on a CPU takes longer than loading the model. A bad file is fitted afresh."""
    if state.doubt is not None:
        return fit_basis(model, options)
    name = hashlib.sha256(state.digest + repr(sorted((options | {"profile": None}).items())).encode()).hexdigest()
    with contextlib.suppress(OSError, ValueError), _BASIS_FORMAT.reading(_basis_path(name), model.device) as file:
        return {
            index: {field: file.tensors[f"{index}.{field}"].to(model.device, copy=True) for field in FIELDS}
            for index in file.header["layers"]
        }
    basis = fit_basis(model, options)
    tensors = {f"{index}.{field}": tensor for index, own in basis.items() for field, tensor in own.items()}
    with contextlib.suppress(OSError):  # as in a container whose home cannot be written
        _BASIS_FORMAT.write(_basis_path(name), {"layers": list(basis)}, tensors)
    return basis


def _basis_path(name: str) -> Path:
    return cached_assets_path("tq-hf", namespace="bases") / f"{name}.safetensors"
