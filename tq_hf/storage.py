"""Versioned safetensors files: written atomically, and checked before a kernel reads anything from them."""

import hashlib
import json
import math
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from tq_kernels.coding import plain_tensors
from tq_kernels.format import PAGE, Codec, Fit, Pages, Segment, curve_levels, offsets, page_count

from .checks import require_integer

VERSION = 1
FilePath = str | os.PathLike[str]


class Writer:
    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.codecs: list[tuple[Segment, ...]] = []

    def add(self, name: str, tensor: Tensor) -> None:
        self.tensors[name] = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)

    def add_pages(self, name: str, pages: Pages, tokens: int) -> int:
        """Returns the number of the pages' codec, which is stored once."""
        if pages.codec.segments not in self.codecs:
            self.add(f"codecs.{len(self.codecs)}.levels", pages.codec.levels)
            self.add(f"codecs.{len(self.codecs)}.rotation", pages.codec.rotation)
            self.codecs.append(pages.codec.segments)
        for field in ("words", "scales", "means"):
            self.add(f"{name}.{field}", getattr(pages, field)[:, :, : page_count(tokens)])
        self.add(f"{name}.order", pages.order)
        self.add(f"{name}.stretch", pages.stretch)
        return self.codecs.index(pages.codec.segments)

    def write(self, path: FilePath, kind: str, header: dict[str, Any]) -> None:
        target = Path(path).resolve()
        if not target.parent.is_dir():
            raise FileNotFoundError(f"Cannot write {path}: the folder {target.parent} does not exist.")
        text = json.dumps({**header, "codecs": self.codecs})
        metadata = {"format": kind, "version": str(VERSION), "header": text, "sha256": _digest(text, self.tensors)}
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".tq-") as folder:
            partial = Path(folder, "partial")
            save_file(self.tensors, partial, metadata)
            with partial.open("rb+") as written:
                os.fsync(written.fileno())
            partial.replace(target)


class Reader:
    """Raises ValueError for whatever does not fit together; `reading` adds the file's name."""

    def __init__(self, header: dict[str, Any], tensors: dict[str, Tensor], device: torch.device) -> None:
        self.header = header
        self.tensors = tensors
        self.device = device
        self.codecs = [self._codec(f"codecs.{index}", fields) for index, fields in enumerate(header["codecs"])]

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

    def pages(self, name: str, codec_number: int, batch: int, heads: int, tokens: int, centred: bool) -> Pages:
        codec = self.codecs[require_integer(f"The codec of {name}", codec_number, 0, len(self.codecs) - 1)]
        dim, lead = codec.rotation.shape[1], (batch, heads, page_count(tokens))
        pages = Pages(
            codec,
            self.tensor(f"{name}.words", torch.int16, *lead, offsets(codec.segments, len(codec.segments))[1]),
            self.tensor(f"{name}.scales", torch.bfloat16, *lead, len(codec.segments), PAGE),
            self.tensor(f"{name}.means", torch.bfloat16, *lead, dim if centred else 0),
            self.tensor(f"{name}.order", torch.int16, batch, heads, dim),
            self.tensor(f"{name}.stretch", torch.float32, batch, heads, dim),
        )
        if not (pages.order.sort().values == torch.arange(dim, device=self.device)).all():
            raise ValueError(f"{name}.order is not a permutation of the channels.")
        if not (pages.stretch.isfinite() & (pages.stretch > 0)).all():
            raise ValueError(f"{name}.stretch is not positive and finite.")
        return pages

    def _codec(self, name: str, fields: list[list[Any]]) -> Codec:
        segments = tuple(
            Segment(
                require_integer("A segment's channels", channels, 2),
                require_integer("A segment's width", width, 1, 8),
                Fit(fit),
                require_integer("A segment's curve", curve, 0, 8),
                float(radius),
            )
            for channels, width, fit, curve, radius in fields
        )
        levels = self.tensor(f"{name}.levels", torch.float32, len(segments), 1 << max(one.width for one in segments))
        rotation = self.tensor(f"{name}.rotation", torch.float32, offsets(segments, len(segments))[0], None)
        for segment, row in zip(segments, levels.cpu(), strict=True):
            table = row[: 1 << segment.width]
            on_curve = not segment.curve or torch.equal(table, curve_levels(segment.width, segment.curve))
            if (
                segment.channels % 2
                or not 0 < segment.radius < math.inf
                or not on_curve
                or not (table.diff() > 0).all()
            ):
                raise ValueError(f"{name} has a segment, {segment}, that is invalid or contradicts its levels.")
        if not rotation.isfinite().all():
            raise ValueError(f"{name}.rotation is not finite.")
        return Codec(segments, levels, rotation)


@contextmanager
def reading(path: FilePath, kind: str, device: torch.device) -> Iterator[Reader]:
    if not Path(path).is_file():
        raise FileNotFoundError(f"Cannot load {path}: there is no such file.")
    try:
        with plain_tensors(device), safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != kind:
                raise ValueError(f"it is not a {kind} file.")
            if int(metadata["version"]) > VERSION:
                raise ValueError(f"its format version is {metadata['version']}, newer than {VERSION}. Upgrade tq-hf.")
            require_integer("Its format version", int(metadata["version"]), 1)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
            yield Reader(json.loads(metadata["header"]), tensors, device)
            # Last, so that a contradiction is reported as itself.
            if _digest(metadata["header"], tensors) != metadata["sha256"]:
                raise ValueError("its contents do not match its checksum, so it is damaged.")
    except SafetensorError as error:
        raise ValueError(f"Cannot load {path}: it is truncated or not a safetensors file ({error}).") from None
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"Cannot load {path}: a field is missing or malformed ({error}).") from None
    except ValueError as error:
        raise ValueError(f"Cannot load {path}: {error}") from None


def _digest(header: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(header.encode())
    for name in sorted(tensors):
        if tensors[name].numel():
            digest.update(tensors[name].reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
