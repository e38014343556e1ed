"""The default recipe at 4 bits with one part taken out, as `module:function` methods."""

from collections.abc import Callable
from typing import Any

from tq_hf import TurboQuantCache
from tq_hf.codebooks import curved_segment
from tq_hf.layer import PackedLayer
from tq_hf.plan import Segments
from tq_kernels.format import Segment


def no_sinks(config: Any) -> TurboQuantCache:
    return TurboQuantCache(config, sinks=0)


def no_window(config: Any) -> TurboQuantCache:
    return TurboQuantCache(config, window=0)


class _BlindLayer(PackedLayer):
    def settle(self, call: Any, new_tokens: int = 0) -> None:
        super().settle(None)


def no_query_statistics(config: Any) -> TurboQuantCache:
    cache = TurboQuantCache(config)
    cache.layers = [_BlindLayer(layer.shared, layer.index) for layer in cache.layers]
    return cache


def _replanned(config: Any, change: Callable[[Segments], Segments]) -> TurboQuantCache:
    cache = TurboQuantCache(config)
    planned = cache._shared.segments
    cache._shared.segments = lambda *dims: tuple(map(change, planned(*dims)))  # type: ignore[method-assign, assignment]
    return cache


def no_split(config: Any) -> TurboQuantCache:
    """One segment a side, of the plan's mean width."""

    def merged(segments: Segments) -> Segments:
        dim = sum(one.channels for one in segments)
        return (curved_segment(dim, sum(one.channels * one.width for one in segments) // dim),)

    return _replanned(config, merged)


def paper_codes(config: Any) -> TurboQuantCache:
    """Haar rotations, Lloyd-Max levels and plain norms, in place of flat rotations, curves and searched scales."""
    return _replanned(config, lambda segments: tuple(Segment(one.channels, one.width) for one in segments))
