"""The parts of a kept prefix, as they lie in memory and in a folder's files.

A page is PAGE tokens of every layer that keeps its whole history. The rest has tails, rings, recurrent states and the
basis, and counts such a layer's tokens from the end of the pages.
"""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..pages.codebooks import Codebooks
from ..spec.layers import LayerSpec
from .container import OpenFile
from .layer_reading import snapshots_in
from .layer_writing import Snapshots, layer_fields

_FIELDS_VERSION = 7  # of the cache files whose fields a piece has


class Piece(NamedTuple):
    """A header and tensors. Nothing changes one that has been kept, so threads may read it at once."""

    header: dict[str, Any]
    tensors: dict[str, Tensor]

    @property
    def nbytes(self) -> int:
        return len(json.dumps(self.header)) + sum(tensor.nbytes for tensor in self.tensors.values())

    def copied(self, device: str | None = None) -> "Piece":
        """A copy, which holds no more memory than it shows."""
        options: dict[str, Any] = {"device": device, "memory_format": torch.contiguous_format, "copy": True}
        return Piece(self.header, {name: tensor.detach().to(**options) for name, tensor in self.tensors.items()})


def page_piece(by_layer: dict[int, dict[str, Tensor]]) -> Piece:
    return Piece({}, {f"layers.{index}.{field}": page[field] for index, page in by_layer.items() for field in page})


def rest_piece(snapshots: Snapshots, *, paged: list[int]) -> Piece:
    """What is left once the paged layers have given up their first pages. The others are in order, with no table."""
    header, tensors = layer_fields(snapshots)
    for index in paged:
        tensors.pop(f"layers.{index}.page_table", None)
    devices = {str(index): str(snapshot.device) for index, snapshot in snapshots.items()}
    return Piece(header | {"paged": list(map(str, paged)), "devices": devices}, tensors)


def joined(pages: list[Piece], rest: Piece, specs: Sequence[LayerSpec], codebooks: Codebooks) -> Snapshots:
    paged, tables = list(map(int, rest.header["paged"])), {}
    for index in paged:
        count = len(rest.tensors.get(f"layers.{index}.pages", ()))
        tables[f"layers.{index}.page_table"] = torch.arange(count, dtype=torch.int32, device="cpu")[None]
    file = OpenFile(_FIELDS_VERSION, rest.header, rest.tensors | tables, torch.device("cpu"))
    snapshots = snapshots_in(file, specs, codebooks)
    for index in paged:
        fields = ("pages",) if snapshots[index].kind == "packed" else ("keys", "values")
        of_layer = [{field: page.tensors[f"layers.{index}.{field}"] for field in fields} for page in pages]
        snapshots[index] = snapshots[index].after(of_layer)
    return snapshots
