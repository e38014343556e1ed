"""Counting the bytes of the tensors that torch makes, on any device, the meta one included."""

import weakref
from typing import Any

from torch import Tensor, UntypedStorage, strided
from torch.nn import Parameter

from .torch_private import DispatchMode, storage_identity, tree_leaves


class Allocations(DispatchMode):
    """While it is entered, it counts the results of this thread's operators. It cannot see their scratch space."""

    def __init__(self) -> None:
        super().__init__()
        self.peak_bytes = self.largest_bytes = 0
        self._live: dict[int, int] = {}

    @property
    def live_bytes(self) -> int:
        return sum(self._live.values())

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, given = operator(*args, **kwargs or {}), _storages((args, kwargs))
        for identity, storage in _storages(result).items():
            if identity not in given and identity not in self._live:
                self._live[identity] = storage.nbytes()
                self.largest_bytes = max(self.largest_bytes, storage.nbytes())
                weakref.finalize(storage, self._live.pop, identity)
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)
        return result


def _storages(tree: Any) -> dict[int, UntypedStorage]:
    storages = [leaf.untyped_storage() for leaf in tree_leaves(tree) if _has_plain_storage(leaf)]
    return {storage_identity(storage): storage for storage in storages}


def _has_plain_storage(leaf: Any) -> bool:
    return type(leaf) in (Tensor, Parameter) and leaf.layout == strided
