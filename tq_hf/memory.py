"""Counting the bytes an object really holds."""

from collections.abc import Iterator

from torch import Tensor
from torch.nn import Module

from tq_kernels.torch_private import storage_identity


def held_bytes(root: object) -> int:
    """The whole storage of every tensor reachable through attributes and containers, each counted once."""
    storages = {}
    for tensor in tensors(root):
        storage = tensor.untyped_storage()
        storages[tensor.device, storage_identity(storage) if tensor.is_meta else storage.data_ptr()] = storage
    return sum(storage.nbytes() for storage in storages.values())


def tensors(root: object) -> Iterator[Tensor]:
    seen: set[int] = set()
    stack = [root]
    while stack:
        item = stack.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, Tensor) and not hasattr(item, "__tensor_flatten__"):
            yield item
        elif isinstance(item, dict):
            stack.extend(item.values())
        elif isinstance(item, list | tuple):
            stack.extend(item)
        elif hasattr(item, "__dict__") and (isinstance(item, Module) or not callable(item)):
            stack.extend(vars(item).values())
