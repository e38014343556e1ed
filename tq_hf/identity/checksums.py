"""Checksums of tensors' contents. Version counters miss fused optimizers, `.data` and inference mode."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

# Words are summed in so many columns. It is prime, so that rows or heads that change places change columns too.
_COLUMNS = 251
_ROW_BYTES = 8 * _COLUMNS
_ROWS_A_RUN = 32  # summed first, so that each thread reads memory in order. It doubles a CPU's speed


def plain_parts(tensor: Any) -> Iterator[Tensor]:
    """The tensors that hold its contents: itself, or those inside a quantized or distributed one."""
    if tensor.is_quantized:
        is_by_channel = tensor.qscheme() != torch.per_tensor_affine
        yield tensor.int_repr()
        yield tensor.q_per_channel_scales() if is_by_channel else torch.tensor(tensor.q_scale(), device="cpu")
        yield tensor.q_per_channel_zero_points() if is_by_channel else torch.tensor(tensor.q_zero_point(), device="cpu")
        return
    if not hasattr(tensor, "__tensor_flatten__"):
        yield tensor
        return
    for name in tensor.__tensor_flatten__()[0]:
        if isinstance(inner := getattr(tensor, name), Tensor):
            yield from plain_parts(inner)


def is_readable(tensor: Tensor) -> bool:
    return not tensor.is_meta and tensor.layout == torch.strided and not tensor.is_quantized


def checksums(tensors: Iterable[Tensor]) -> list[bytes]:
    """One for each plain, readable tensor. Each is read once, on its own device, and each device is waited for once."""
    summaries = [_summary(tensor) for tensor in tensors]
    digests = [b""] * len(summaries)
    for device in {summary.device for summary in summaries}:
        places = [place for place, summary in enumerate(summaries) if summary.device == device]
        joined, start = torch.cat([summaries[place] for place in places]).cpu().numpy(), 0
        for place in places:
            stop = start + len(summaries[place])
            digests[place] = hashlib.sha256(joined[start:stop].data).digest()
            start = stop
    return digests


def _summary(tensor: Tensor) -> Tensor:
    """A tensor's bytes in short: the sum of each column of 64-bit words, and then what does not fill a row."""
    flat = tensor.data.reshape(-1)
    if flat.stride(0) != 1 or flat.storage_offset() * flat.itemsize % 8:
        flat = flat.clone(memory_format=torch.contiguous_format)
    flat = flat.view(torch.uint8)
    if len(flat) < _ROW_BYTES:
        return flat
    whole = len(flat) // _ROW_BYTES * _ROW_BYTES
    rows = flat[:whole].view(torch.int64).view(-1, _COLUMNS)
    in_runs = len(rows) // _ROWS_A_RUN * _ROWS_A_RUN
    sums = torch.cat([rows[:in_runs].view(-1, _ROWS_A_RUN, _COLUMNS).sum(1), rows[in_runs:]]).sum(0)
    return torch.cat([sums.view(torch.uint8), flat[whole:]])
