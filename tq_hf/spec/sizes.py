"""What a cache holds at any length, by arithmetic on the specs and shapes of its layers."""

import functools
from collections.abc import Sequence

import torch

from tq_kernels.format import page_count
from tq_kernels.plan import ENTRY_BYTES, Plan
from tq_kernels.store import Rows

from ..memory import held_bytes
from .layers import Kind, LayerSpec
from .shapes import LayerShape

_LENGTHS_TO_SHOW = (1024, 4096, 32768)


@functools.cache
def _small_state_bytes(plan: Plan) -> int:
    table = torch.zeros((1, 0), dtype=torch.int32, device="cpu")
    return held_bytes(Rows.empty(plan, table, sink_slots=0, tail_slots=0, dtype=torch.float32))


def _pages_and_tail_slots(spec: LayerSpec, tokens: int) -> tuple[int, int]:
    if spec.max_length is None:
        packed = spec.policy.packable(tokens)
        return page_count(packed) - spec.first_needed_page(tokens), max(1, tokens - packed)
    pages = page_count(spec.policy.packable(spec.max_length)) if spec.history is None else spec.ring_pages
    return pages, spec.fixed_tail_slots


def dense_row_bytes(spec: LayerSpec, shape: LayerShape, tokens: int) -> int:
    """What one row takes in DynamicCache."""
    return min(tokens, spec.sliding_size or tokens) * shape.token_bytes + shape.state_bytes


def row_bytes(spec: LayerSpec, shape: LayerShape, tokens: int) -> int:
    if spec.kind is Kind.SKIPPED:
        return (spec.max_length or tokens) * shape.token_bytes
    if spec.kind is not Kind.PACKED or not shape.heads:
        return dense_row_bytes(spec, shape, spec.max_length or tokens)
    plan, sinks = spec.plan(shape), spec.options.recipe.sinks
    pages, tail_slots = _pages_and_tail_slots(spec, tokens)
    indices = torch.int32.itemsize * (pages + sinks)
    return 2 * plan.page_words * pages + (sinks + tail_slots) * shape.token_bytes + indices + _small_state_bytes(plan)


def cache_bytes(specs: Sequence[LayerSpec], shapes: Sequence[LayerShape], *, tokens: int, rows: int) -> int:
    pairs = list(zip(specs, shapes, strict=True))
    plans = {spec.plan(shape) for spec, shape in pairs if spec.kind is Kind.PACKED and shape.heads}
    constants = torch.float32.itemsize * sum({plan.codecs: plan.constant_count for plan in plans}.values())
    entries = ENTRY_BYTES * sum(len(plan.blocks) * plan.most_segments for plan in plans)
    return constants + entries + rows * sum(row_bytes(spec, shape, tokens) for spec, shape in pairs)


def savings_in_words(
    specs: Sequence[LayerSpec], shapes: Sequence[LayerShape], *, skipped: Sequence[int], longest: int | None
) -> list[str]:
    """What the whole cache will save at a few lengths, and which layers hold the rest."""
    pairs = list(zip(specs, shapes, strict=True))
    exact = [(spec, shape) for spec, shape in pairs if spec.kind is not Kind.PACKED and any(shape)]
    lines = []
    for tokens in sorted({min(length, longest or length) for length in _LENGTHS_TO_SHOW}):
        own = cache_bytes(specs, shapes, tokens=tokens, rows=1)
        dense = sum(dense_row_bytes(*pair, tokens) for pair in pairs)
        line = f"One row of {tokens:,} tokens takes {own / 1e6:,.2f} MB, and {dense / own:.2f}× that in DynamicCache."
        if exact:
            line += f" Uncompressed layers hold {sum(row_bytes(*pair, tokens) for pair in exact) / own:.0%}."
        lines.append(line)
    by_reason: dict[str, list[str]] = {}
    for spec, shape in exact:
        by_reason.setdefault(_why_uncompressed(spec, shape, skipped), []).append(str(spec.index))
    return lines + [f"Uncompressed, as {reason}: layers {', '.join(own)}." for reason, own in by_reason.items()]


def _why_uncompressed(spec: LayerSpec, shape: LayerShape, skipped: Sequence[int]) -> str:
    if spec.index in skipped:
        return "skip_layers names them"
    if shape.state_bytes:
        return "they have a recurrent state"
    return "they have a short sliding window" if spec.sliding_size else "the model has its own kind of layer for them"
