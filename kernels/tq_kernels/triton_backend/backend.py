import warnings

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.runtime.errors import OutOfResources

from ..backend import Appender, Attender, Backend
from ..calls import Attention, Observed, Spans
from ..format import PAGE, Codec, page_count
from ..plan import Plan
from ..pool import Blocks, Pool
from ..store import Store
from ..torch_backend.attend import attend_in_chunks
from ..torch_backend.backend import TorchBackend
from . import codes, steps
from .launching import Launcher


@triton.jit
def _nothing(pointer: tl.tensor) -> None:
    pass


class TritonBackend(Backend, Launcher):
    name = "triton"

    def __init__(self) -> None:
        Launcher.__init__(self)
        self.too_large: set[Plan] = set()  # for the GPU's shared memory

    def try_out(self, device: torch.device) -> None:
        """Raises if Triton cannot build its launchers, for which it needs a C compiler and Python's headers."""
        self.launch(_nothing, (1, 1, 1), device, pointer=torch.empty(1, device=device))

    def appender(self, store: Store, keys: Tensor, values: Tensor, spans: Spans | None) -> Appender:
        return steps.appender(self, store, keys, values, spans)

    def pack(self, store: Store, observed: Observed, spans: Spans | None) -> None:
        if self.fuses(store):
            try:
                return steps.launch_pack(self, store, observed, spans)
            except OutOfResources as error:  # raised before the kernel runs
                self._give_up(store, error)
        TorchBackend().pack(store, observed, spans)

    def attender(self, store: Store, query: Tensor, attention: Attention, spans: Spans | None) -> Attender:
        launches = steps.AttentionLaunches(self, store, query, attention, spans)

        def attend(store: Store, query: Tensor, attention: Attention) -> Tensor:
            if self.fuses(store):
                try:
                    return launches(query, attention)
                except OutOfResources as error:
                    self._give_up(store, error)
            return attend_in_chunks(self, store, query, attention, spans)

        return attend

    def fuses(self, store: Store) -> bool:
        return store.plan not in self.too_large

    def _give_up(self, store: Store, error: Exception) -> None:
        self.too_large.add(store.plan)
        warnings.warn(
            f"TurboQuantCache's kernels for heads of {store.key_dim} channels do not fit this GPU ({error}). These "
            "layers stay compressed, but attend more slowly. Fewer bits may fit, or list them in skip_layers.",
            stacklevel=2,
        )

    def decode(self, blocks: Blocks, codec: Codec, levels: Tensor) -> Tensor:
        coords = levels.new_empty((len(blocks.codes), PAGE, codec.coords))
        for index, segment in enumerate(codec.segments):
            self.launch(
                codes.decode,
                (len(coords), 1, 1),
                coords.device,
                coords_ptr=coords[..., codec.first_coord(index) :],
                codes_ptr=blocks.codes[:, codec.first_word(index) :],
                scales_ptr=blocks.scales[:, index],
                levels_ptr=levels[index],
                codes_stride=blocks.codes.stride(0),
                scales_stride=blocks.scales.stride(0),
                coord_count=codec.coords,
                CHANNELS=segment.channels,
                WIDTH=segment.width,
            )
        return coords

    def encode(self, pool: Pool, segment: int, start: int, coords: Tensor) -> None:
        self.launch(
            codes.encode,
            (page_count(start + coords.shape[1]) - start // PAGE, 1, 1),
            coords.device,
            pages_ptr=pool.pages,
            constants_ptr=pool.codebook.constants,
            entries_ptr=pool.codebook.entries,
            coords_ptr=coords.clone(memory_format=torch.contiguous_format),  # the kernel overwrites them
            segment=segment,
            start=start,
            tokens=coords.shape[1],
            page_words=pool.codebook.plan.page_words,
        )
