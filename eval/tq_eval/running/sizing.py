"""What a method will hold straight after a prompt, and the size that keeps that within a share of the full cache."""

import bisect
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from transformers import DynamicCache

from tq_hf.internals import (
    CacheSpec,
    LayerShape,
    cache_bytes,
    read_zeros,
    shape_of_exact,
    spec_of,
    whole_history_layers,
    widths_of,
)

from ..baselines.authors import EXACT_BELOW
from ..baselines.layer import BaselineLayer
from ..inputs.errors import UserError
from .methods import Name, make_cache

_QUANTO_SCALE_BITS = 0.5  # a 16-bit scale and shift for each 64 values


class Shapes(NamedTuple):
    """A model's layers on the scale of 16 bits."""

    network: Any
    layers: list[LayerShape]
    windows: list[int | None]
    compressible: list[int]  # the layers that a baseline takes

    @staticmethod
    @functools.lru_cache(maxsize=1)
    def of(network: Any) -> "Shapes":
        read_zeros(network, probe := DynamicCache(config=network.config))
        layers = [
            shape._replace(itemsize=2, state_bytes=shape.state_bytes * 2 // network.dtype.itemsize)
            for shape in map(shape_of_exact, probe.layers)
        ]
        compressible = whole_history_layers(probe.layers, network.config.get_text_config(decoder=True))
        windows = [getattr(layer, "sliding_window", None) for layer in probe.layers]
        return Shapes(network, layers, windows, list(compressible))

    def full_bytes(self, tokens: int, indices: Sequence[int] | None = None) -> int:
        """The bytes of the keys and values that the full cache holds, in these layers or in all."""
        indices = range(len(self.layers)) if indices is None else indices
        kept = [tokens if window is None else min(tokens, window - 1) for window in self.windows]
        return sum(self.layers[index].token_bytes * kept[index] for index in indices)

    def bytes_beside_a_baseline(self, tokens: int) -> int:
        others = [index for index in range(len(self.layers)) if index not in self.compressible]
        return self.full_bytes(tokens, others) + sum(shape.state_bytes for shape in self.layers)


@functools.lru_cache(maxsize=256)
def _spec(method: str, network: Any) -> CacheSpec:
    spec = spec_of(make_cache(method, network.config))
    return spec.with_widths(widths_of(network)) if spec.options.may_widen and spec.packed_layers else spec


def _bytes_of_ours(method: str, shapes: Shapes, tokens: int) -> float:
    return cache_bytes(_spec(method, shapes.network).layers, shapes.layers, tokens=tokens, rows=1)


def _bytes_of_the_script(method: str, shapes: Shapes, tokens: int) -> float:
    name = Name.parse(method)
    packed = _between_exact_ends(name, tokens) // EXACT_BELOW * EXACT_BELOW
    specs = _spec(f"paper:{name.number}", shapes.network).layers
    chosen = [specs[index] for index in shapes.compressible], [shapes.layers[index] for index in shapes.compressible]
    held = cache_bytes(*chosen, tokens=packed, rows=1) if packed else 0
    return held + shapes.full_bytes(tokens - packed, shapes.compressible) + shapes.bytes_beside_a_baseline(tokens)


def _bytes_of_quanto(method: str, shapes: Shapes, tokens: int) -> float:
    name = Name.parse(method)
    packed = _between_exact_ends(name, tokens)
    return shapes.full_bytes(1) * (tokens - packed + packed * (name.number + _QUANTO_SCALE_BITS) / 16)


def _bytes_of_a_baseline(method: str, shapes: Shapes, tokens: int) -> float:
    cache, held = make_cache(method, shapes.network.config), float(shapes.bytes_beside_a_baseline(tokens))
    shown = max(0, tokens - cache.sinks - cache.window)
    for layer, shape in zip(cache.layers, shapes.layers, strict=True):
        if isinstance(layer, BaselineLayer):
            layer.seen = tokens
            held += shape.token_bytes * (tokens - shown + cache.cost_in_tokens(layer, shown, shape.value_dim))
    return held


def _between_exact_ends(name: Name, tokens: int) -> int:
    return max(0, tokens - name.options.get("sinks", 0) - name.options.get("window", 0))


class _Sizes(NamedTuple):
    numbers: Sequence[float]  # from the smallest
    held_bytes: Callable[[str, Shapes, int], float]


_BITS = [sixteenths / 16 for sixteenths in range(32, 129)]
_SHARES = [thousandths / 1000 for thousandths in range(1, 1001)]
_SIZES = {
    **dict.fromkeys(("turboquant", "paper", "paper-prod"), _Sizes(_BITS, _bytes_of_ours)),
    "paper-script": _Sizes(_BITS, _bytes_of_the_script),
    "kivi": _Sizes((2, 4), _bytes_of_a_baseline),
    "quanto": _Sizes((2, 4), _bytes_of_quanto),
    **dict.fromkeys(("snapkv", "pyramidkv", "streaming"), _Sizes(_SHARES, _bytes_of_a_baseline)),
}


def planned_share(method: str, network: Any, tokens: int) -> float:
    """The share of the full cache's bytes, for a built-in method that has a size."""
    shapes = Shapes.of(network)
    return _SIZES[Name.parse(method).head].held_bytes(method, shapes, tokens) / shapes.full_bytes(tokens)


def sized(method: str, network: Any, tokens: int, ratio: float | None) -> str:
    """A method that is named without a size gets its largest within the ratio, or else its smallest."""
    name = Name.parse(method)
    if ratio is None or not name.awaits_size:
        return method

    def share(number: float) -> float | None:
        try:
            return planned_share(name.with_number(number), network, tokens)
        except (UserError, ValueError):  # the heads are too small for so few bits
            return None

    numbers = _SIZES[name.head].numbers
    smallest = bisect.bisect_left(numbers, True, key=lambda number: share(number) is not None)
    within = bisect.bisect_right(numbers, ratio, lo=smallest, key=lambda number: share(number) or 0.0)
    return name.with_number(numbers[min(max(within - 1, smallest), len(numbers) - 1)])
