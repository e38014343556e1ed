"""What a server measures once for a model, and keeps in the user's cache folder."""

import contextlib
import hashlib
import logging
from pathlib import Path
from typing import Any

from huggingface_hub import cached_assets_path

from ...batching.basis import FIELDS, Calibration, calibrate
from ...cache.probing import note_widths
from ...cache.spec import CacheSpec
from ...files.container import Format
from ...identity.state import ModelState, state_of
from ...profiles.automatic import automatic_profile
from ...profiles.profile import Profile
from ...spec.widths import Widths

_FORMAT = Format("tq-hf calibration", version=1, first_fully_checked=1)


def kept_profile(model: Any, tokenizer: Any) -> Profile | None:
    try:
        return automatic_profile(model, tokenizer)
    except ValueError as error:
        logging.getLogger("tq_hf").warning(f"tq-hf: serving without a profile. {error}")
        return None


def with_kept_widths(model: Any, spec: CacheSpec) -> CacheSpec:
    """The spec with the model's widths. From now on, the model need not be run to know them."""
    widths = kept_calibration(model, spec, state_of(model), needs_basis=False).widths
    if spec.options.may_widen:
        note_widths(model, widths)
    return spec.with_widths(widths)


def kept_calibration(model: Any, spec: CacheSpec, state: ModelState, *, needs_basis: bool) -> Calibration:
    """Calibrating takes a CPU longer than loading the model does. A file that cannot be read is made afresh."""
    if state.doubt is not None:
        return calibrate(model, spec, needs_basis=needs_basis)
    options = (spec.options.arguments(), spec.skipped, needs_basis)
    name = hashlib.sha256(state.digest + repr(options).encode()).hexdigest()
    with contextlib.suppress(OSError, ValueError), _FORMAT.reading(_path(name), model.device) as file:
        basis = {
            index: {field: file.tensors[f"{index}.{field}"].to(model.device, copy=True) for field in FIELDS}
            for index in file.header["layers"]
        }
        even = file.header.get("even_keys", [])
        return Calibration({index: Widths(bits, index in even) for index, bits in file.header["extra_bits"]}, basis)
    widths, basis = calibration = calibrate(model, spec, needs_basis=needs_basis)
    tensors = {f"{index}.{field}": tensor for index, fields in basis.items() for field, tensor in fields.items()}
    header = {
        "layers": list(basis),
        "extra_bits": [(index, layer.extra_bits) for index, layer in widths.items()],
        "even_keys": [index for index, layer in widths.items() if layer.has_even_keys],
    }
    with contextlib.suppress(OSError):  # as in a container whose home cannot be written
        _FORMAT.write(_path(name), header, tensors)
    return calibration


def _path(name: str) -> Path:
    return cached_assets_path("tq-hf", namespace="calibrations") / f"{name}.safetensors"
