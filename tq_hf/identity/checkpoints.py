"""The files that a model came from. Nothing here downloads anything."""

import contextlib
import functools
import json
import pickle
from collections.abc import Iterator
from pathlib import Path

import torch
from huggingface_hub import constants
from safetensors import SafetensorError, safe_open
from transformers import PreTrainedConfig

from ..host.private import commit_of
from .samples import Samples, Weight, samples_of

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # in the order in which transformers prefers them
_UNREADABLE = (OSError, ValueError, KeyError, RuntimeError, SafetensorError, pickle.UnpicklingError)


def checkpoint_samples(config: PreTrainedConfig) -> Samples:
    """Samples of the checkpoint that this config was loaded from. Empty if that is not at hand."""
    try:
        files = _weight_files(config)
        return _samples_in(tuple((file, _stamp(file)) for file in files))
    except _UNREADABLE:
        return {}


def _weight_files(config: PreTrainedConfig) -> list[Path]:
    name = str(config.name_or_path)
    if not name:
        return []
    if Path(name).is_dir():
        return _weight_files_in(Path(name).resolve())
    # From transformers 5.27 on, a config does not say which commit it came from. Among several, none is assumed.
    snapshots = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "snapshots")
    commit = commit_of(config) or "*"
    found = [files for folder in snapshots.glob(commit) if (files := _weight_files_in(folder))]
    return found[0] if len(found) == 1 else []


def _weight_files_in(folder: Path) -> list[Path]:
    for name in _WEIGHT_FILES:
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            return [folder / shard for shard in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    return []


def _stamp(file: Path) -> tuple[int, ...]:
    status = file.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@functools.lru_cache(maxsize=16)  # every new cache asks again
def _samples_in(stamped_files: tuple[tuple[Path, tuple[int, ...]], ...]) -> Samples:
    with contextlib.ExitStack() as open_files:
        return samples_of(weight for file, _ in stamped_files for weight in _weights_in(file, open_files))


def _weights_in(path: Path, open_files: contextlib.ExitStack) -> Iterator[Weight]:
    if path.suffix == ".safetensors":
        file = open_files.enter_context(safe_open(path, "pt"))
        for name in file.keys():  # noqa: SIM118 (not a dict)
            yield Weight(name, file.get_slice(name).get_shape(), file.get_slice(name))
    else:
        for name, tensor in torch.load(path, map_location="cpu", mmap=True, weights_only=True).items():
            yield Weight(name, tensor.shape, tensor)
