"""The envelope that every file shares: its kind and version, a JSON header, tensors and a checksum."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load, save, save_file
from torch import Tensor

from tq_kernels.tensors import plain_tensors

from ..checks import require_integer
from .replacing import replacing

FilePath = str | os.PathLike[str]
_MALFORMED = (KeyError, IndexError, TypeError, AttributeError, OverflowError, RecursionError)


@dataclass(frozen=True)
class OpenFile:
    """Raises ValueError for whatever does not fit together; `Format.reading` adds the file's name."""

    version: int
    header: dict[str, Any]
    tensors: dict[str, Tensor]
    device: torch.device

    def tensor(self, name: str, dtype: torch.dtype | None, *shape: int | None) -> Tensor:
        """A dtype of None is any floating one, and a size of None is any size."""
        tensor = self.tensors[name]
        sizes_agree = tensor.dim() == len(shape) and all(
            want in (None, size) for want, size in zip(shape, tensor.shape, strict=True)
        )
        if not sizes_agree or not (tensor.dtype == dtype if dtype else tensor.is_floating_point()):
            wanted = f"{dtype or 'floats'} {shape}"
            raise ValueError(f"{name} is {tensor.dtype} {tuple(tensor.shape)}, but the other fields call for {wanted}.")
        return tensor.to(self.device, copy=True)  # a copy outlives the mapped file


@dataclass(frozen=True)
class Format:
    kind: str
    version: int  # the newest, which is the one written
    first_fully_checked: int  # in older versions, the checksum covers only the header and the tensors' bytes

    def write(self, path: FilePath, header: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        target = Path(path).resolve()
        if not target.parent.is_dir():
            raise FileNotFoundError(f"Cannot write {path}: the folder {target.parent} does not exist.")
        tensors = {
            name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
            for name, tensor in tensors.items()
        }
        metadata = self._metadata(header, tensors)
        try:
            with replacing(target) as partial:
                save_file(tensors, partial, metadata)
        except OSError as error:
            raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from None
        except SafetensorError as error:
            raise OSError(f"Cannot write {path}: {error}") from None

    def encoded(self, header: dict[str, Any], tensors: dict[str, Tensor]) -> bytes:
        """A file's bytes. The tensors are contiguous, and on the CPU."""
        return save(tensors, self._metadata(header, tensors))

    def _metadata(self, header: dict[str, Any], tensors: dict[str, Tensor]) -> dict[str, str]:
        metadata = {"format": self.kind, "version": str(self.version), "header": json.dumps(header)}
        return metadata | {"sha256": self.checksum(metadata, tensors)}

    @contextmanager
    def reading(self, path: FilePath, device: torch.device) -> Iterator[OpenFile]:
        if not Path(path).is_file():
            raise FileNotFoundError(f"Cannot load {path}: there is no such file.")
        try:
            with plain_tensors(device), safe_open(path, "pt") as file:
                version = self._checked_version(metadata := file.metadata() or {})
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
                yield OpenFile(version, self._checked_header(metadata, tensors), tensors, device)
        except SafetensorError as error:
            raise ValueError(f"Cannot load {path}: it is truncated or not a safetensors file ({error}).") from None
        except _MALFORMED as error:
            raise ValueError(f"Cannot load {path}: a field is missing or malformed ({error}).") from None
        except ValueError as error:
            raise ValueError(f"Cannot load {path}: {error}") from None

    def decoded(self, data: bytes) -> OpenFile | None:
        """Open a file's bytes, or give None if anything is wrong. A file that may vanish cannot be mapped."""
        with suppress(SafetensorError, ValueError, *_MALFORMED):
            metadata = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]
            version, tensors = self._checked_version(metadata), load(data)
            return OpenFile(version, self._checked_header(metadata, tensors), tensors, torch.device("cpu"))
        return None

    def _checked_version(self, metadata: dict[str, str]) -> int:
        if metadata.get("format") != self.kind:
            raise ValueError(f"it is not a {self.kind} file.")
        version = require_integer("Its format version", int(metadata["version"]), 1)
        if version > self.version:
            raise ValueError(f"its format version is {version}, newer than {self.version}. Upgrade tq-hf.")
        return version

    def _checked_header(self, metadata: dict[str, str], tensors: dict[str, Tensor]) -> dict[str, Any]:
        if self.checksum(metadata, tensors) != metadata["sha256"]:
            raise ValueError("its contents do not match its checksum, so it is damaged.")
        return json.loads(metadata["header"])

    def checksum(self, metadata: dict[str, str], tensors: dict[str, Tensor]) -> str:
        names, described = sorted(tensors), metadata["header"]
        if int(metadata["version"]) >= self.first_fully_checked:
            layouts = [(name, str(tensors[name].dtype), tensors[name].shape) for name in names]
            described = json.dumps([metadata["format"], metadata["version"], metadata["header"], layouts])
        digest = hashlib.sha256(described.encode())
        for name in names:
            if tensors[name].numel():
                digest.update(tensors[name].reshape(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest()
