"""Where the calls of an enabled model get their caches."""

import collections
import copy
import gc
import weakref
from typing import Any, Literal

import torch

from ..budget.budget import Budget
from ..budget.needs import Demand, Needs
from ..budget.working import Forward
from ..cache.cache import TurboQuantCache
from ..cache.probing import hides_queries, widths_of
from ..cache.spec import CacheSpec


class _Lease:
    """Lives as long as a lent cache and its shallow copies do."""


class CacheSource:
    """Widths are decided here, from built-in text, so that no call's text shapes another's cache."""

    def __init__(self, model: Any, options: dict[str, Any], *, memory: int | Literal["auto"] | None) -> None:
        self.model, self.options, self.memory = model, options, memory
        self.is_fixed = options.get("max_cache_len") is not None
        spec = CacheSpec.of(model.config, **options)
        self._has_widths = spec.options.may_widen and bool(spec.packed_layers)
        self._widths = widths_of(model) if self._has_widths else None
        self._spare: collections.deque[TurboQuantCache] = collections.deque(maxlen=1)
        self._budget: tuple[Any, Budget] | None = None
        if memory is not None:
            self.budget()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_spare": collections.deque(maxlen=1), "_budget": None}

    def spec(self, **changes: Any) -> CacheSpec:
        spec = CacheSpec.of(self.model.config, **self.options, **changes)
        return spec.with_widths(self._widths, are_final=self.memory is not None)

    def follow_weights(self) -> None:
        """Before a call, give layers that cannot widen by themselves the widths for the model's present weights."""
        if self._has_widths and (self.memory is not None or hides_queries(self.model.config)):
            self._widths = widths_of(self.model)

    def budget(self) -> Budget:
        """The model's budget, which is made again when the model has been cast, moved or reshaped."""
        model, device_type = self.model, self.model.device.type
        places = {(parameter.dtype, parameter.device) for parameter in model.parameters()}
        autocast = torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type)
        state = places, autocast, self._widths, repr(vars(model.config.get_text_config(decoder=True)))
        if (latest := self._budget) is None or latest[0] != state:
            latest = self._budget = state, Budget(model, self.spec)
        return latest[1]

    @torch.compiler.disable
    def cache_for(self, demand: Demand, *, most_bytes: int | None = None) -> TurboQuantCache:
        """A cache for a forward that `generate` did not make. most_bytes: what its call has left of `memory`."""
        self.follow_weights()
        if self.memory is None:
            return self.cache_of(self.spec())
        memory = self.memory if most_bytes is None else most_bytes
        forward = Forward(demand.rows, demand.tokens, demand.tokens)
        return self.cache_of(self.budget().allot(memory, Needs([demand]), forward).spec)

    def cache_of(self, spec: CacheSpec) -> TurboQuantCache:
        return self._lent(spec) if self.is_fixed else TurboQuantCache._of(spec, self.model.config)

    def _lent(self, spec: CacheSpec) -> TurboQuantCache:
        """A compiled graph belongs to a fixed cache's buffers, so they are lent again once nobody holds the cache."""
        if not self._spare:
            gc.collect()  # compiling leaves the first call's cache in a cycle of references
        try:
            owner = self._spare.pop()
        except IndexError:
            owner = None
        if owner is None or owner._spec.identity() != spec.identity():
            owner = TurboQuantCache._of(spec, self.model.config)
        owner.reset()
        owner._awaits_model = False
        lent = copy.copy(owner)
        lent.lease = _Lease()
        weakref.finalize(lent.lease, self._spare.append, owner)
        return lent

    def release(self) -> None:
        self._spare = collections.deque(maxlen=1)  # a cache that is still in use goes back to the old one, and is freed
