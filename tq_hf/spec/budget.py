"""`memory=`: the most accurate cache that fits in a number of bytes."""

import bisect
import dataclasses
from typing import Any

from transformers import PreTrainedConfig

from .cache import CacheSpec
from .shapes import LayerShape
from .sizes import cache_bytes

_BITS = [quarters / 4 for quarters in range(32, 7, -1)]  # from the most to the fewest


@dataclasses.dataclass
class Budget:
    most_bytes: int
    config: PreTrainedConfig
    options: dict[str, Any]
    shapes: list[LayerShape]
    extra_bits: dict[int, int]
    _specs: dict[float, CacheSpec | None] = dataclasses.field(default_factory=dict)  # by bits

    def spec_for(self, *, rows: int, tokens: int, records_past: bool = False) -> CacheSpec:
        """While a cache records its past, as it does for drafts, a sliding layer may hold every token."""

        def size(spec: CacheSpec) -> int:
            layers = spec.layers
            if records_past:
                layers = tuple(dataclasses.replace(layer, sliding_size=None) for layer in layers)
            return cache_bytes(layers, self.shapes, tokens=tokens, rows=rows, at_peak=True)

        def fits_or_is_impossible(bits: float) -> bool:
            spec = self._spec(bits)
            return spec is None or size(spec) <= self.most_bytes

        exact = CacheSpec.of(self.config, **self.options | {"profile": None}).uncompressed()
        if size(exact) <= self.most_bytes:
            return exact
        place = bisect.bisect_left(_BITS, True, key=fits_or_is_impossible)
        if place < len(_BITS) and (spec := self._spec(_BITS[place])) is not None:
            return spec
        narrowest = next(filter(None, map(self._spec, reversed(_BITS))), exact)
        raise ValueError(
            f"memory is {self.most_bytes:,} bytes, but {rows} rows of up to {tokens:,} tokens need at least "
            f"{min(size(exact), size(narrowest)):,}. Give that much, or use fewer rows or a lower max_new_tokens."
        )

    def _spec(self, bits: float) -> CacheSpec | None:
        """None if the heads are too small for so few bits."""
        if bits not in self._specs:
            spec: CacheSpec | None
            try:
                spec = CacheSpec.of(self.config, **self.options, bits=bits).with_extra_bits(self.extra_bits)
                cache_bytes(spec.layers, self.shapes, tokens=1, rows=1)
            except ValueError:
                spec = None
            self._specs[bits] = spec
        return self._specs[bits]
