"""The table that `describe` returns."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from transformers import PreTrainedConfig

from tq_kernels.format import KEYS, VALUES, Codec, Scaling

from ..host.config import context_length
from ..host.layers import ExactLayer
from ..layers.packed import PackedLayer
from ..memory import held_bytes, tensors
from ..spec.options import Allocation
from ..spec.shapes import shape_of_exact, shapes_of_model
from ..spec.sizes import savings_in_words
from .spec import CacheSpec


class LayerSummary(NamedTuple):
    layer: int
    attention: str = "unused"  # fused, chunked, dense, unused or uncompressed
    backend: str | None = None
    packed: int | None = 0  # tokens in pages
    exact: int | None = 0  # tokens after them
    key_codes: tuple[str, ...] = ()  # for each KV head
    value_codes: tuple[str, ...] = ()
    tiers: tuple[int, ...] = ()  # for each KV head, with a profile
    nbytes: int = 0
    exact_nbytes: int = 0  # the part of them that is in the model's own floats


class Summary(str):
    """Text that also shows as a table at a prompt or in a notebook."""

    rows: tuple[LayerSummary, ...]

    def __repr__(self) -> str:
        return str(self)


def savings(spec: CacheSpec, config: PreTrainedConfig | None, layers: Sequence[Any] = ()) -> list[str]:
    """The layers' own shapes are used once they hold tokens."""
    shapes = [layer.shape if isinstance(layer, PackedLayer) else shape_of_exact(layer) for layer in layers]
    if not any(map(any, shapes)) and config is not None:
        with contextlib.suppress(ValueError):  # the rest of a description is still of use
            shapes = shapes_of_model(config)
    longest = spec.max_cache_len or (None if config is None else context_length(config))
    return savings_in_words(spec.layers, shapes, skipped=spec.skipped, longest=longest) if any(map(any, shapes)) else []


def summarize(
    layers: list[Any], allocation: Allocation | None, *, nbytes: int, bits_per_value: float, savings: list[str]
) -> Summary:
    tiers = {} if allocation is None else allocation.heads_by_layer
    rows = tuple(_summarize_layer(index, layer, tiers.get(index, ())) for index, layer in enumerate(layers))
    code_titles = ["key codes", "value codes"] if allocation is None else ["tiers"]
    table = [["layer", "attention", "backend", "packed", "exact", *code_titles, "bytes"]]
    for row in rows:
        codes = [row.key_codes[:1], row.value_codes[:1]] if allocation is None else [row.tiers]
        cells = [row.layer, row.attention, row.backend, row.packed, row.exact]
        cells += [" ".join(map(str, head_codes)) or None for head_codes in codes]
        table.append([*("-" if cell is None else str(cell) for cell in cells), f"{row.nbytes:,}"])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(cell.rjust(width) for cell, width in zip(line, widths, strict=True)) for line in table]
    for tier, (keys, values) in enumerate(allocation.tiers if allocation else ()):
        lines.append(f"tier {tier}: keys {_codes(keys)}, values {_codes(values)}")
    lines.append(f"{nbytes:,} bytes with the shared rotations, {bits_per_value:.2f} bits a value")
    summary = Summary("\n".join(lines + savings))
    summary.rows = rows
    return summary


def _summarize_layer(index: int, layer: Any, tiers: tuple[int, ...]) -> LayerSummary:
    blank = LayerSummary(index, tiers=tiers)
    if not isinstance(layer, PackedLayer):
        floats = [tensor for tensor in tensors(layer) if tensor.is_floating_point()]
        held = next((side.shape[2] for side in ExactLayer(layer).tokens()), None)
        return blank._replace(
            attention="uncompressed", packed=None, exact=held, nbytes=held_bytes(layer), exact_nbytes=held_bytes(floats)
        )
    if layer.store is None:
        return blank
    store, (length, packed) = layer.store, layer.lengths()
    return blank._replace(
        attention=layer.path,
        backend=layer.backend.name,
        packed=packed - layer.oldest(),
        exact=length - packed,
        key_codes=tuple(map(_codes, store.plan.head_codecs(KEYS))),
        value_codes=tuple(map(_codes, store.plan.head_codecs(VALUES))),
        nbytes=held_bytes([store.pool.pages, store.rows]),
        exact_nbytes=held_bytes(store.rows.exact),
    )


def _codes(codec: Codec) -> str:
    """Channels × bits of each segment, with a t for a trellis."""
    parts = []
    for segment in codec.segments:
        suffix = "t" if segment.trellis else ""
        if segment.scaling is Scaling.RESIDUAL:
            suffix = " rest" if segment.curve else " qjl"
        parts.append(f"{segment.channels}x{segment.width}{suffix}")
    return " + ".join(parts)
