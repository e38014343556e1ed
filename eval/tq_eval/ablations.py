"""The default recipe at 4 bits with one part taken out, as `module:function` methods."""

import dataclasses
from typing import Any

from tq_hf import TurboQuantCache
from tq_hf.internals import AdaptiveRecipe, Ceilings, Codec, Segment, curved_segment


class _Blind(AdaptiveRecipe):
    heeds_queries = False


class _OneSplit(AdaptiveRecipe):
    def for_even_keys(self) -> AdaptiveRecipe:
        return self


class _Recoded(AdaptiveRecipe):
    def segments(self, codec: Codec) -> tuple[Segment, ...]:
        raise NotImplementedError

    def codecs(self, ceilings: Ceilings, key_dim: int, value_dim: int) -> tuple[Codec, Codec]:
        planned = super().codecs(ceilings, key_dim, value_dim)
        keys, values = (dataclasses.replace(codec, segments=self.segments(codec)) for codec in planned)
        return keys, values


class _Unsplit(_Recoded):
    def segments(self, codec: Codec) -> tuple[Segment, ...]:
        code_bits = sum(segment.channels * segment.width for segment in codec.segments)
        return (curved_segment(codec.dim, code_bits // codec.dim),)


class _PaperCoded(_Recoded):
    def segments(self, codec: Codec) -> tuple[Segment, ...]:
        return tuple(Segment(segment.channels, segment.width) for segment in codec.segments)


def _cache(config: Any, recipe: Any) -> TurboQuantCache:
    return TurboQuantCache(config, recipe=recipe)


def no_sinks(config: Any) -> TurboQuantCache:
    return TurboQuantCache(config, sinks=0)


def no_window(config: Any) -> TurboQuantCache:
    return TurboQuantCache(config, window=0)


def no_query_statistics(config: Any) -> TurboQuantCache:
    return _cache(config, _Blind())


def no_split(config: Any) -> TurboQuantCache:
    """One segment a side, of the plan's mean width."""
    return _cache(config, _Unsplit())


def one_split(config: Any) -> TurboQuantCache:
    """The same split of bits in every layer, however even its keys are."""
    return _cache(config, _OneSplit())


def paper_codes(config: Any) -> TurboQuantCache:
    """Haar rotations, Lloyd-Max levels and plain norms, in place of flat rotations, curves and searched scales."""
    return _cache(config, _PaperCoded())
