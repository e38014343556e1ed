import torch
from torch import Tensor

from ..backend import Appender, Attender, Backend, Packer
from ..calls import Attention, Observed, Part, Spans
from ..format import PAGE, Codec, page_count
from ..pool import Pool, Strips
from ..store import Store
from . import codes, steps
from .launching import Launcher


class TritonBackend(Backend):
    name = "triton"

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.launcher = Launcher(device)
        self.is_compiled = self.launcher.gpu is not None  # or else interpreted
        self.may_be_slower = self.launcher.gpu is not None and not self.launcher.gpu.suits_the_kernel

    def appender(self, store: Store, keys: Tensor, values: Tensor, spans: Spans | None) -> Appender:
        return steps.appender(self.launcher, store, keys, values, spans)

    def packer(self, store: Store, observed: Observed, spans: Spans | None) -> Packer:
        return steps.packer(self.launcher, store, observed, spans)

    def attender(self, store: Store, query: Tensor, attention: Attention, spans: Spans | None) -> Attender:
        return steps.AttentionLaunches(self.launcher, store, query, attention, spans)

    def decode(self, store: Store, part: Part) -> Tensor:
        return steps.launch_decode(self.launcher, store, part)

    def unpack(self, strips: Strips, codec: Codec, levels: Tensor) -> Tensor:
        coords = levels.new_empty((len(strips.codes), PAGE, codec.coords))
        for index, segment in enumerate(codec.segments):
            self.launcher.launch(
                codes.unpack,
                (len(coords), 1, 1),
                coords_ptr=coords[..., codec.first_coord(index) :],
                codes_ptr=strips.codes[:, codec.first_word(index) :],
                scales_ptr=strips.scales[:, index],
                levels_ptr=levels[index],
                codes_stride=strips.codes.stride(0),
                scales_stride=strips.scales.stride(0),
                coord_count=codec.coords,
                CHANNELS=segment.channels,
                WIDTH=segment.width,
                TRELLIS=int(segment.trellis),
            )
        return coords

    def encode(self, pool: Pool, segment: int, start: int, coords: Tensor) -> None:
        self.launcher.launch(
            codes.encode,
            (page_count(start + coords.shape[1]) - start // PAGE, 1, 1),
            pages_ptr=pool.pages,
            constants_ptr=pool.codebook.constants,
            entries_ptr=pool.codebook.entries,
            coords_ptr=coords.clone(memory_format=torch.contiguous_format),  # the kernel overwrites them
            segment=segment,
            start=start,
            tokens=coords.shape[1],
            page_words=pool.codebook.plan.page_words,
            TRELLIS=bool(pool.codebook.plan.codec(0).segments[segment].trellis),
        )
