"""What a cache holds at any length, by arithmetic on the specs and shapes of its layers."""

import functools
import math
from collections.abc import Sequence

import torch

from tq_kernels.format import PAGE, page_count
from tq_kernels.plan import ENTRY_BYTES, Plan
from tq_kernels.pool import SPARE_PAGES
from tq_kernels.store import Rows

from ..memory import held_bytes
from .layers import Kind, LayerSpec, spare_slots
from .shapes import LayerShape

_LENGTHS_TO_SHOW = (1024, 4096, 32768)


@functools.cache
def _small_state_bytes(plan: Plan) -> int:
    table = torch.zeros((1, 0), dtype=torch.int32, device="cpu")
    return held_bytes(Rows.empty(plan, table, sink_slots=0, tail_slots=0, dtype=torch.float32))


def _pages_and_tail_slots(spec: LayerSpec, tokens: int) -> tuple[int, int]:
    """Straight after a prompt."""
    if spec.max_length is None:
        packed = spec.policy.packable(tokens)
        return page_count(packed) - spec.first_needed_page(tokens), max(1, tokens - packed)
    pages = page_count(spec.policy.packable(spec.max_length)) if spec.history is None else spec.ring_pages
    return pages, spec.fixed_tail_slots


def _with_spare_room(spec: LayerSpec, shape: LayerShape, tokens: int) -> tuple[float, int]:
    """The most pages and tail slots that a growing row has at this length, however it came to it."""
    pages, tail_slots = _pages_and_tail_slots(spec, tokens)
    roomy_pages = pages * (1 + 1 / SPARE_PAGES)
    spare = spare_slots(page_bytes=2 * spec.plan(shape).page_words * roomy_pages, slot_bytes=shape.token_bytes)
    return roomy_pages, min(tail_slots + spare, spec.policy.window + spec.policy.granule)


def dense_row_bytes(spec: LayerSpec, shape: LayerShape, tokens: int) -> int:
    """What one row takes in DynamicCache."""
    return min(tokens, spec.sliding_size or tokens) * shape.token_bytes + shape.state_bytes


def row_bytes(spec: LayerSpec, shape: LayerShape, tokens: int, *, at_peak: bool = False) -> int:
    """Straight after a prompt of so many tokens, or at the peak on any way to that length."""
    if spec.kind is Kind.SKIPPED:
        return (spec.max_length or tokens) * shape.token_bytes
    if spec.kind is not Kind.PACKED or not shape.heads:
        return dense_row_bytes(spec, shape, spec.max_length or tokens)
    plan, sinks = spec.plan(shape), spec.options.recipe.sinks
    extents: list[tuple[float, int]] = [_pages_and_tail_slots(spec, tokens)]
    if at_peak and spec.max_length is None:
        # The tail is longest just before a page is packed.
        before_packing = min(tokens, spec.policy.packable(tokens) + spec.policy.window - 1)
        extents = [_with_spare_room(spec, shape, length) for length in (tokens, max(1, before_packing))]
    page_bytes = 2 * plan.page_words + torch.int32.itemsize
    most = max(pages * page_bytes + tail_slots * shape.token_bytes for pages, tail_slots in extents)
    return math.ceil(most) + sinks * (shape.token_bytes + torch.int32.itemsize) + _small_state_bytes(plan)


def cache_bytes(
    specs: Sequence[LayerSpec], shapes: Sequence[LayerShape], *, tokens: int, rows: int, at_peak: bool = False
) -> int:
    pairs = list(zip(specs, shapes, strict=True))
    plans = {spec.plan(shape) for spec, shape in pairs if spec.kind is Kind.PACKED and shape.heads}
    constants = torch.float32.itemsize * sum({plan.codecs: plan.constant_count for plan in plans}.values())
    entries = ENTRY_BYTES * sum(len(plan.strips) * plan.most_segments for plan in plans)
    return constants + entries + rows * sum(row_bytes(spec, shape, tokens, at_peak=at_peak) for spec, shape in pairs)


def widening_in_words(layers: Sequence[tuple[LayerSpec, LayerShape]]) -> list[str]:
    """One line if any layer has extra bits, and otherwise none."""
    packed = [(spec, shape) for spec, shape in layers if spec.kind is Kind.PACKED and shape.heads]
    widened = sorted(spec.index for spec, shape in packed if spec.is_widened(shape))
    if not widened:
        return []
    values = PAGE * sum(shape.heads * (shape.key_dim + shape.value_dim) for _, shape in packed)
    bits = 16 * sum(spec.plan(shape).page_words for spec, shape in packed) / values
    return [
        f"Extra bits, as their keys are very large: layers {', '.join(map(str, widened))}. A packed value costs "
        f"{bits:.1f} bits on average, and not {packed[0][0].options.ceilings.bits:g}."
    ]


def savings_in_words(
    specs: Sequence[LayerSpec], shapes: Sequence[LayerShape], *, skipped: Sequence[int], longest: int | None
) -> list[str]:
    """What the whole cache will save at a few lengths, and which layers hold the rest."""
    pairs = list(zip(specs, shapes, strict=True))
    exact = [(spec, shape) for spec, shape in pairs if spec.kind is not Kind.PACKED and any(shape)]
    lines = []
    for tokens in sorted({min(length, longest or length) for length in _LENGTHS_TO_SHOW}):
        ours = cache_bytes(specs, shapes, tokens=tokens, rows=1)
        dense = sum(dense_row_bytes(*pair, tokens) for pair in pairs)
        line = f"One row of {tokens:,} tokens takes {ours / 1e6:,.2f} MB, and {dense / ours:.2f}× that in DynamicCache."
        if exact:
            line += f" Uncompressed layers hold {sum(row_bytes(*pair, tokens) for pair in exact) / ours:.0%}."
        lines.append(line)
    by_reason: dict[str, list[str]] = {}
    for spec, shape in exact:
        by_reason.setdefault(_why_uncompressed(spec, shape, skipped), []).append(str(spec.index))
    lines += widening_in_words(pairs)
    return lines + [f"Uncompressed, as {reason}: layers {', '.join(indices)}." for reason, indices in by_reason.items()]


def _why_uncompressed(spec: LayerSpec, shape: LayerShape, skipped: Sequence[int]) -> str:
    if spec.index in skipped:
        return "skip_layers names them"
    if shape.state_bytes:
        return "they have a recurrent state"
    return "they have a short sliding window" if spec.sliding_size else "the model has its own kind of layer for them"
