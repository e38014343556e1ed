"""What is kept: a cache's fields, as in its file, cut into pages and the rest.

A page is PAGE tokens of every layer that keeps its whole history. The rest has tails, rings, recurrent states and the
basis, and counts such a layer's tokens from the end of the pages.
"""

import json
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tq_kernels.format import PAGE

# For a packed layer and an exact one: the field that counts its tokens, and the axis and size of a page in its tensors.
_PAGED = {"packed": {"pages": (0, 1)}, "length": {"keys": (2, PAGE), "values": (2, PAGE)}}


class Piece(NamedTuple):
    """Nothing changes one that has been kept, so threads may read it at once."""

    header: dict[str, Any]
    tensors: dict[str, Tensor]

    @property
    def nbytes(self) -> int:
        return len(json.dumps(self.header)) + sum(tensor.nbytes for tensor in self.tensors.values())

    def copied(self, device: str | None = None) -> "Piece":
        """It holds no more than it shows."""
        options: dict[str, Any] = {"device": device, "memory_format": torch.contiguous_format, "copy": True}
        return Piece(self.header, {name: tensor.detach().to(**options) for name, tensor in self.tensors.items()})


def _counters(header: dict[str, Any]) -> dict[str, str]:
    """By each layer that has pages."""
    return {layer: "packed" if "packed" in header["layers"][layer] else "length" for layer in header["paged"]}


def _recounted(header: dict[str, Any], added: int) -> dict[str, Any]:
    layers = dict(header["layers"])
    for layer, counter in _counters(header).items():
        layers[layer] = layers[layer] | {counter: layers[layer][counter] + added}
    return header | {"layers": layers}


def cut(whole: Piece, count: int) -> tuple[list[Piece], Piece]:
    """So many pages of one row, and the rest. They are views."""
    pages, rest = [Piece({}, {}) for _ in range(count)], dict(whole.tensors)
    for layer, counter in _counters(whole.header).items():
        if counter == "packed":
            order = rest.pop(f"layers.{layer}.page_table")[0].long()
            if not torch.equal(order, torch.arange(len(order), device="cpu")):
                rest[f"layers.{layer}.pages"] = rest[f"layers.{layer}.pages"][order]
        for field, (axis, size) in _PAGED[counter].items():
            name = f"layers.{layer}.{field}"
            *parts, rest[name] = rest[name].tensor_split([size * (page + 1) for page in range(count)], axis)
            for page, part in zip(pages, parts, strict=True):
                page.tensors[name] = part
    return pages, Piece(_recounted(whole.header, -count * PAGE), rest)


def without_tokens(rest: Piece) -> Piece:
    """What any number of the pages need besides, if every layer has pages."""
    layers, tensors = dict(rest.header["layers"]), dict(rest.tensors)
    for layer, counter in _counters(rest.header).items():
        is_packed = counter == "packed"
        layers[layer] = layers[layer] | ({"packed": 0, "recent": 0} if is_packed else {"length": 0})
        for field, (axis, _) in (_PAGED[counter] | ({"tail": (1, 0)} if is_packed else {})).items():
            tensors[f"layers.{layer}.{field}"] = tensors[f"layers.{layer}.{field}"].narrow(axis, 0, 0)
    return Piece(rest.header | {"layers": layers}, tensors)


def joined(pages: list[Piece], rest: Piece) -> Piece:
    tensors = dict(rest.tensors)
    for layer, counter in _counters(rest.header).items():
        device = rest.header["devices"][layer]
        for field, (axis, _) in _PAGED[counter].items():
            name = f"layers.{layer}.{field}"
            tensors[name] = torch.cat([piece.tensors[name].to(device) for piece in (*pages, rest)], axis)
        if counter == "packed":
            count = len(tensors[f"layers.{layer}.pages"])
            tensors[f"layers.{layer}.page_table"] = torch.arange(count, dtype=torch.int32, device="cpu")[None]
    return Piece(_recounted(rest.header, len(pages) * PAGE), tensors)
