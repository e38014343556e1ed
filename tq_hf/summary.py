"""The table that `describe` returns."""

from typing import Any

from torch import Tensor

from tq_kernels.format import Fit, Side

from .layer import PackedLayer
from .memory import held_bytes


class Summary(str):
    """Text that also shows as a table at a prompt or in a notebook."""

    def __repr__(self) -> str:
        return str(self)


def cached_values(layer: Any) -> int:
    if not isinstance(layer, PackedLayer):
        held = (getattr(layer, name, None) for name in ("keys", "values"))
        return sum(tokens.numel() for tokens in held if isinstance(tokens, Tensor))
    if layer.history is None:
        return 0
    return layer.history.length * (layer.history.keys.pages.order.numel() + layer.history.values.pages.order.numel())


def summarize(layers: list[Any], nbytes: int, bits_per_value: float) -> Summary:
    rows = [("layer", "attention", "backend", "packed", "exact", "key codes", "value codes", "bytes")]
    rows += [(str(index), *_describe(layer)) for index, layer in enumerate(layers)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True)) for row in rows]
    return Summary(
        "\n".join([*lines, f"{nbytes:,} bytes with the shared rotations, {bits_per_value:.2f} bits a value"])
    )


def _describe(layer: Any) -> tuple[str, str, str, str, str, str, str]:
    if not isinstance(layer, PackedLayer):
        keys = getattr(layer, "keys", None)
        exact = str(keys.shape[2]) if isinstance(keys, Tensor) and keys.dim() == 4 else "-"
        return "uncompressed", "-", "-", exact, "-", "-", f"{held_bytes(layer):,}"
    if layer.history is None:
        return layer.path, "-", "0", "0", "-", "-", "0"
    keys, values, positions, packed, recent = layer.history
    own = [positions, layer.calibration, *((side.pages[1:], side.sinks, side.tail) for side in (keys, values))]
    return (
        layer.path,
        layer.backend.name,
        str(packed),
        str(recent),
        _codes(keys),
        _codes(values),
        f"{held_bytes(own):,}",
    )


def _codes(side: Side) -> str:
    """Channels × bits of each segment."""
    return " + ".join(
        f"{one.channels}x{one.width}{' qjl' * (one.fit is Fit.RESIDUAL)}" for one in side.pages.codec.segments
    )
