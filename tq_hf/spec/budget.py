"""`memory=`: the most accurate cache that fits in a number of bytes."""

import bisect
import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from .cache import CacheSpec
from .shapes import LayerShape
from .sizes import cache_bytes

_BITS = [quarters / 4 for quarters in range(32, 7, -1)]  # from the most to the fewest


class Demand(NamedTuple):
    """The most that one call will put in its cache."""

    rows: int
    tokens: int
    records_past: bool = False  # as for drafts. A sliding layer may then hold every token


@dataclasses.dataclass
class Budget:
    most_bytes: int
    spec_with: Callable[..., CacheSpec]  # from options
    shapes: list[LayerShape]
    _specs: dict[float, CacheSpec | None] = dataclasses.field(default_factory=dict)  # by bits

    def spec_for(self, demand: Demand) -> CacheSpec:
        rows, tokens, records_past = demand

        def size(spec: CacheSpec) -> int:
            layers = spec.layers
            if records_past:
                layers = tuple(dataclasses.replace(layer, sliding_size=None) for layer in layers)
            return cache_bytes(layers, self.shapes, tokens=tokens, rows=rows, at_peak=True)

        def fits_or_is_impossible(bits: float) -> bool:
            spec = self._spec(bits)
            return spec is None or size(spec) <= self.most_bytes

        exact = self.spec_with().uncompressed()
        if size(exact) <= self.most_bytes:
            return exact
        place = bisect.bisect_left(_BITS, True, key=fits_or_is_impossible)
        if place < len(_BITS) and (spec := self._spec(_BITS[place])) is not None:
            return spec
        narrowest = next(filter(None, map(self._spec, reversed(_BITS))), exact)
        raise ValueError(
            f"memory is {self.most_bytes:,} bytes, but a batch of {rows} with up to {tokens:,} tokens each would "
            f"need at least {min(size(exact), size(narrowest)):,}. Give that much, or ask for fewer rows or tokens."
        )

    def _spec(self, bits: float) -> CacheSpec | None:
        """None if the heads are too small for so few bits."""
        if bits not in self._specs:
            spec: CacheSpec | None
            try:
                spec = self.spec_with(bits=bits)
                cache_bytes(spec.layers, self.shapes, tokens=1, rows=1)
            except ValueError:
                spec = None
            self._specs[bits] = spec
        return self._specs[bits]
