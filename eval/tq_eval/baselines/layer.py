"""What a baseline holds for one layer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

from tq_hf.internals import cropped_length

from .decoded import Decoded


class BaselineLayer(DynamicLayer):
    """`keys` and `values` are the exact tokens, and `packed` the rest. Every tensor is [batch, heads, tokens, ...].

    index, count: its place among the layers that the method has, and how many those are
    seen:         tokens so far, the newest included. Positions and masks follow it, whatever has been dropped.
    new_tokens:   of the latest step
    is_decoding:  whether a single token has followed the prompt
    scale:        of the softmax
    """

    is_croppable = False
    keys: Any
    values: Any

    def __init__(self, index: int, count: int, is_sliding: bool) -> None:
        super().__init__()
        self.index, self.count, self.is_sliding = index, count, is_sliding
        self.reset()

    def reset(self) -> None:
        self.keys = self.values = None
        self.is_initialized = self.is_decoding = False
        self.seen = self.new_tokens = 0
        self.scale = 1.0
        self.packed: dict[str, Tensor] = {}
        self.declared_row_bytes = 0.0  # what packed["keys"] and packed["values"] stand for
        self.decoded: dict[str, Decoded] = {}  # by side, while decoding with `keeps_decoded`
        self.undecoded: dict[str, Tensor] = {}  # the part of `packed` that `decoded` lacks

    def append(self, keys: Tensor, values: Tensor) -> None:
        self.new_tokens = keys.shape[2]
        self.is_decoding = self.is_decoding or (self.new_tokens == 1 and self.seen > 0)
        self.seen += self.new_tokens
        DynamicLayer.update(self, keys, values)

    def store(self, **tensors: Tensor) -> None:
        """Add tokens to these fields of `packed`."""
        for name, tensor in tensors.items():
            self.packed[name] = torch.cat([self.packed[name], tensor], 2) if name in self.packed else tensor
        if self.decoded:
            self.undecoded |= {name: tensor.clone() for name, tensor in tensors.items()}

    def get_seq_length(self) -> int:
        return self.seen

    def crop(self, tokens_to_remove: int) -> None:
        if cropped_length(self.seen, tokens_to_remove) < self.seen:
            raise NotImplementedError("The baseline caches cannot be cropped, so they do not serve assisted decoding.")

    def _map(self, change: Callable[[Tensor], Tensor]) -> None:
        if self.seen:
            self.keys, self.values = change(self.keys), change(self.values)
            self.packed = {name: change(tensor) for name, tensor in self.packed.items()}
            self.decoded, self.undecoded = {}, {}

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._map(lambda tensor: tensor[beam_idx.to(tensor.device)])

    def batch_select_indices(self, indices: Tensor) -> None:
        self.reorder_cache(torch.as_tensor(indices))

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._map(lambda tensor: tensor.repeat_interleave(repeats, 0))
