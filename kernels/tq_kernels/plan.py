"""Which codec each strip of a page has, and where its parts lie."""

import functools
import itertools
import json
import struct
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from .format import KEYS, PAGE, VALUES, Codec, Scaling, Segment, Trellis, round_up
from .once import once

TABLE_ALIGNMENT = 16  # in floats
Tiers = tuple[tuple[int, int], ...]  # pairs of key and value codec numbers


class Entry(NamedTuple):
    """One segment of one strip, as the kernels read it: every field takes four bytes."""

    codec: int  # its number in the plan
    segments: int  # how many the strip has
    centred: int
    channels: int
    width: int
    curve: int
    scaling: int
    trellis: int
    first_coord: int
    first_rank: int
    rank_count: int
    # Offsets in a page, in words.
    codes: int
    scales: int
    base: int  # 0 where scales are bfloat16
    mean: int
    # Offsets in a codebook's constants.
    levels: int
    rotation: int  # of the segment's first row
    radius: float
    noise: float


_ENTRY = struct.Struct("".join("f" if kind is float else "i" for kind in Entry.__annotations__.values()))
ENTRY_BYTES = _ENTRY.size


class Plan:
    """A page is a run of strips. In a cache, strip 2 · head + side holds that head's keys or values.

    codecs: every codec that the owner uses; plans with the same ones share their constants
    strips: the number of each strip's codec
    tiers:  the tiers that some head has
    model_tiers: those and the other layers', so that one GPU kernel serves the whole model

    Make one with `plan_of`: equal plans are then one object, which is quick to hash.
    """

    def __init__(self, codecs: tuple[Codec, ...], strips: tuple[int, ...], known_tiers: Tiers) -> None:
        self.codecs = codecs
        self.strips = strips
        self.tiers: Tiers = tuple(sorted(set(zip(strips[KEYS::2], strips[VALUES::2], strict=False))))
        self.model_tiers: Tiers = tuple(sorted({*self.tiers, *known_tiers}))
        strip_sizes = [codecs[number].strip_words for number in strips]
        *self.strip_offsets, self.page_words = itertools.accumulate(strip_sizes, initial=0)
        # The constants are one rotation for each kind of codec, and then each codec's levels.
        rotation_sizes = {codec.rotation_kind: codec.coords * codec.dim for codec in codecs}
        level_sizes = [len(codec.segments) * codec.level_count for codec in codecs]
        sizes = [round_up(size, TABLE_ALIGNMENT) for size in (*rotation_sizes.values(), *level_sizes)]
        *offsets, self.constant_count = itertools.accumulate(sizes, initial=0)
        kinds = list(rotation_sizes)
        self.rotation_offsets = [offsets[kinds.index(codec.rotation_kind)] for codec in codecs]
        self.level_offsets = offsets[len(kinds) :]
        self.most_segments = max(len(codec.segments) for codec in codecs)
        # A registered operation takes no objects, so a plan reaches it as text.
        described = [(codec.segments, codec.dim, codec.centred) for codec in codecs]
        self.text = json.dumps([described, strips, *known_tiers])

    def __reduce__(self) -> tuple[Any, ...]:
        return plan_from_text, (self.text,)

    def codec(self, strip: int) -> Codec:
        return self.codecs[self.strips[strip]]

    def head_codecs(self, side: int) -> list[Codec]:
        return [self.codecs[number] for number in self.strips[side::2]]

    def heads_by_codec(self, side: int) -> dict[Codec, list[int]]:
        heads: dict[Codec, list[int]] = {}
        for head, codec in enumerate(self.head_codecs(side)):
            heads.setdefault(codec, []).append(head)
        return heads

    def entry(self, strip: int, index: int) -> Entry:
        number = self.strips[strip]
        codec, start = self.codecs[number], self.strip_offsets[strip]
        segment = codec.segments[index]
        return Entry(
            codec=number,
            segments=len(codec.segments),
            centred=codec.centred,
            channels=segment.channels,
            width=segment.width,
            curve=segment.curve,
            scaling=segment.scaling,
            trellis=segment.trellis,
            first_coord=codec.first_coord(index),
            first_rank=codec.ranks(index).start,
            rank_count=len(codec.ranks(index)),
            codes=start + codec.first_word(index),
            scales=start + codec.code_words + index * PAGE * segment.scale_bytes // 2,
            base=start + codec.mean_start + index if codec.bases else 0,
            mean=start + codec.mean_start,
            levels=self.level_offsets[number] + index * codec.level_count,
            rotation=self.rotation_offsets[number] + codec.first_coord(index) * codec.dim,
            radius=segment.radius,
            noise=segment.noise,
        )

    def entry_bytes(self) -> bytearray:
        """Entries [strips, most segments]. A strip with fewer segments repeats its last."""
        entries = bytearray()
        for strip, index in itertools.product(range(len(self.strips)), range(self.most_segments)):
            entries += _ENTRY.pack(*self.entry(strip, min(index, len(self.codec(strip).segments) - 1)))
        return entries


_interned = once(Plan)


def plan_of(
    strips: Sequence[Codec], known: Sequence[Codec] = (), known_tiers: Iterable[tuple[Codec, Codec]] = ()
) -> Plan:
    """The plan of a page with these strips. `known` and `known_tiers` are of the plans that share its constants."""
    codecs = tuple(dict.fromkeys([*known, *strips]))
    tiers = sorted({(codecs.index(keys), codecs.index(values)) for keys, values in known_tiers})
    return _interned(codecs, tuple(map(codecs.index, strips)), tuple(tiers) if len(tiers) > 1 else ())


def segment_from_json(fields: list[Any]) -> Segment:
    segment = Segment(*fields)
    return segment._replace(
        scaling=Scaling(segment.scaling), radius=float(segment.radius), trellis=Trellis(segment.trellis)
    )


@functools.cache
def plan_from_text(text: str) -> Plan:
    described, strips, *known_tiers = json.loads(text)
    codecs = [Codec(tuple(map(segment_from_json, segments)), dim, centred) for segments, dim, centred in described]
    return _interned(tuple(codecs), tuple(strips), tuple(map(tuple, known_tiers)))
