"""Codecs and their strips in a file."""

import math
from typing import Any

import torch
from torch import Tensor

from tq_kernels.format import CURVES, PAGE, TRELLIS_CURVES, Codec, Scaling, Segment, Tables, Trellis, curve_levels
from tq_kernels.pool import Codebook, Strips

from ..checks import MAX_DIM, require_integer
from .container import OpenFile

_LARGEST_CONSTANT = 1024  # real ones stay below 10


class CodecWriter:
    """Stores each codec once."""

    def __init__(self) -> None:
        self.tables: dict[Codec, Tables] = {}

    def numbers(self, codebook: Codebook) -> list[int]:
        """The file's number for each codec of the codebook's plan."""
        for codec in codebook.plan.codecs:
            self.tables.setdefault(codec, codebook.tables(codec))
        return [list(self.tables).index(codec) for codec in codebook.plan.codecs]

    def header(self) -> dict[str, Any]:
        return {"codecs": [codec.segments for codec in self.tables]}

    def tensors(self) -> dict[str, Tensor]:
        return {
            f"codecs.{number}.{name}": tensor
            for number, tables in enumerate(self.tables.values())
            for name, tensor in tables._asdict().items()
        }


def _checked(segment: Segment, centred: bool) -> Segment:
    trellis = Trellis(segment.trellis)
    return Segment(
        channels=require_integer("A segment's channels", segment.channels, 2, MAX_DIM),
        width=require_integer("A segment's width", segment.width, 1, max(TRELLIS_CURVES if trellis else CURVES)),
        scaling=Scaling(segment.scaling),
        curve=require_integer("A segment's curve", segment.curve, int(bool(trellis)), 8),
        radius=float(segment.radius),
        trellis=trellis,
        scale_bytes=require_integer("A segment's bytes a scale", segment.scale_bytes, 1 if centred else 2, 2),
    )


def read_codec(file: OpenFile, number: int, centred: bool) -> tuple[Codec, Tables]:
    name = f"codecs.{require_integer('The number of a codec', number, 0, len(file.header['codecs']) - 1)}"
    segments = tuple(_checked(Segment(*fields), centred) for fields in file.header["codecs"][number])
    rotation = file.tensor(f"{name}.rotation", torch.float32, sum(segment.channels for segment in segments), None)
    codec = Codec(segments, rotation.shape[1], centred)
    levels = file.tensor(f"{name}.levels", torch.float32, len(segments), codec.level_count)
    for index, (segment, own_levels) in enumerate(zip(segments, levels.cpu(), strict=True)):
        table = own_levels[: 1 << segment.level_width]
        on_curve = not segment.curve or torch.equal(table, curve_levels(segment.level_width, segment.curve))
        fits = segment.channels == len(codec.ranks(index)) and codec.ranks(index).stop <= codec.dim
        in_place = segment.scaling is not Scaling.RESIDUAL or index == len(segments) - 1
        is_sound = segment.channels % 2 == 0 and 0 < segment.radius < math.inf and fits and in_place
        is_searched = segment.scaling in (Scaling.UNBIASED, Scaling.SAME_NORM)
        is_sound = is_sound and segment.scale_bytes == segments[0].scale_bytes
        is_sound = is_sound and (is_searched or not (segment.trellis or segment.scale_bytes == 1))
        if not is_sound or not on_curve or not (table.diff() > 0).all():
            raise ValueError(f"{name} has a segment, {segment}, that is invalid or contradicts its levels.")
    if not (rotation.abs() < _LARGEST_CONSTANT).all() or not (levels.abs() < _LARGEST_CONSTANT).all():
        raise ValueError(f"{name} has a rotation or levels that are huge or not finite.")
    return codec, Tables(levels, rotation)


def read_strips(file: OpenFile, name: str, codec: Codec, *lead: int) -> Strips:
    """Strips that are stored a field at a time, with these leading axes."""
    return Strips(
        codes=file.tensor(f"{name}.words", torch.int16, *lead, codec.code_words),
        scales=file.tensor(f"{name}.scales", torch.bfloat16, *lead, len(codec.segments), PAGE),
        mean=file.tensor(f"{name}.means", torch.bfloat16, *lead, codec.mean_words),
    )
