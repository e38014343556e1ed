"""Codes of 2, 4 or 8 bits, side by side in bytes."""

import torch
from torch import Tensor


def pack_bytes(codes: Tensor, bits: int) -> Tensor:
    """Neighbours along the last axis share a byte, lowest bits first."""
    shifts = torch.arange(0, 8, bits, device=codes.device, dtype=torch.uint8)
    return (codes.to(torch.uint8).unflatten(-1, (-1, 8 // bits)) << shifts).sum(-1, dtype=torch.uint8)


def unpack_bytes(packed: Tensor, bits: int, table: Tensor) -> Tensor:
    """table[code] for every code, flattened into the last axis, by one look-up a byte."""
    every_byte = torch.arange(256, device=packed.device)[:, None] >> torch.arange(0, 8, bits, device=packed.device)
    by_byte = table.to(packed.device)[every_byte & (1 << bits) - 1].flatten(1)
    return torch.nn.functional.embedding(packed.int(), by_byte).flatten(-2)
