"""In words, what a whole model's cache will save, and which layers hold the rest."""

from typing import Any

from .estimating import LayerShape, cache_bytes, dense_row_bytes, row_bytes
from .layer import PackedLayer

_LENGTHS = (1024, 4096, 32768)


def savings(layers: list[Any], shapes: list[LayerShape], skipped: list[int], longest: int | None) -> list[str]:
    pairs = list(zip(layers, shapes, strict=True))
    exact = {index: pair for index, pair in enumerate(pairs) if not isinstance(pair[0], PackedLayer) and any(pair[1])}
    lines = []
    for tokens in sorted({min(length, longest or length) for length in _LENGTHS}):
        own = cache_bytes(layers, shapes, tokens=tokens, rows=1)
        dense = sum(dense_row_bytes(layer, shape, tokens) for layer, shape in pairs)
        line = f"One row of {tokens:,} tokens takes {own / 1e6:,.2f} MB, and {dense / own:.2f}× that in DynamicCache."
        if exact:
            line += f" Uncompressed layers hold {sum(row_bytes(*pair, tokens) for pair in exact.values()) / own:.0%}."
        lines.append(line)
    by_reason: dict[str, list[str]] = {}
    for index, (layer, shape) in exact.items():
        by_reason.setdefault(_why_uncompressed(layer, shape, index in skipped), []).append(str(index))
    return lines + [f"Uncompressed, as {reason}: layers {', '.join(own)}." for reason, own in by_reason.items()]


def _why_uncompressed(layer: Any, shape: LayerShape, is_skipped: bool) -> str:
    if is_skipped:
        return "skip_layers names them"
    if shape.state_bytes:
        return "they have a recurrent state"
    return "they have a short sliding window" if layer.is_sliding else "the model has its own kind of layer for them"
