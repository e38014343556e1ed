"""Where the calls of an enabled model get their caches."""

import collections
import copy
import gc
import weakref
from typing import Any

import torch

from ..spec.budget import Budget, Demand
from ..spec.cache import CacheSpec
from ..spec.shapes import shapes_in_use
from .cache import TurboQuantCache
from .probing import extra_bits_of


class _Lease:
    """Lives as long as a lent cache and its shallow copies do."""


class CacheSource:
    """Widths are decided here, once, so that no call's text shapes another's cache."""

    def __init__(self, model: Any, options: dict[str, Any], *, most_bytes: int | None) -> None:
        self.config, self.options = model.config, options
        spec = CacheSpec.of(model.config, **options)
        self._extra_bits = extra_bits_of(model) if spec.options.may_widen and spec.packed_layers else None
        self.budget = None if most_bytes is None else Budget(most_bytes, self._spec_with, shapes_in_use(model))
        self._spare: collections.deque[TurboQuantCache] = collections.deque(maxlen=1)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_spare": collections.deque(maxlen=1)}

    def _spec_with(self, **changes: Any) -> CacheSpec:
        return CacheSpec.of(self.config, **self.options, **changes).with_extra_bits(self._extra_bits)

    @torch.compiler.disable
    def cache_for(self, demand: Demand) -> TurboQuantCache:
        if self.budget is not None:
            return TurboQuantCache._of(self.budget.spec_for(demand), self.config)
        if self.options.get("max_cache_len") is None:
            return TurboQuantCache._of(self._spec_with(), self.config)
        return self._lent()

    def _lent(self) -> TurboQuantCache:
        """A compiled graph belongs to a fixed cache's buffers, so they are lent again once nobody holds the cache."""
        if not self._spare:
            gc.collect()  # compiling leaves the first call's cache in a cycle of references
        try:
            owner = self._spare.pop()
        except IndexError:
            owner = TurboQuantCache._of(self._spec_with(), self.config)
        owner.reset()
        lent = copy.copy(owner)
        lent.lease = _Lease()
        weakref.finalize(lent.lease, self._spare.append, owner)
        return lent

    def release(self) -> None:
        self._spare = collections.deque(maxlen=1)  # a cache that is still in use goes back to the old one, and is freed
