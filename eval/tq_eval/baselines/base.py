"""What the baselines share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedConfig
from transformers.cache_utils import DynamicLayer

from tq_hf.internals import cropped_length, whole_history_layers


class BaselineCache(DynamicCache):
    def __init__(self, config: PreTrainedConfig, make_layer: Callable[[int, int], "BaselineLayer"]) -> None:
        super().__init__(config=config)
        chosen = whole_history_layers(self.layers, config.get_text_config(decoder=True))
        if not chosen:
            raise ValueError(f"{type(self).__name__} needs a model with full-attention layers.")
        for nth, (index, window) in enumerate(chosen.items()):
            self.layers[index] = make_layer(nth, len(chosen))
            self.layers[index].is_sliding = window is not None


class BaselineLayer(DynamicLayer):
    """`keys` and `values` are the exact tokens, and `packed` the rest. Every tensor is [batch, heads, tokens, ...]."""

    is_croppable = False
    keys: Any
    values: Any

    def __init__(self) -> None:
        super().__init__()
        self.seen = 0
        self.packed: dict[str, Tensor] = {}

    def append(self, keys: Tensor, values: Tensor) -> None:
        self.seen += keys.shape[2]
        DynamicLayer.update(self, keys, values)

    def store(self, **tensors: Tensor) -> None:
        for name, tensor in tensors.items():
            self.packed[name] = torch.cat([self.packed[name], tensor], 2) if name in self.packed else tensor

    def get_seq_length(self) -> int:
        return self.seen

    def reset(self) -> None:
        self.keys = self.values = None
        self.is_initialized, self.seen, self.packed = False, 0, {}

    def crop(self, tokens_to_remove: int) -> None:
        if cropped_length(self.seen, tokens_to_remove) < self.seen:
            raise NotImplementedError("The baseline caches cannot be cropped, so they do not serve assisted decoding.")

    def _map(self, change: Callable[[Tensor], Tensor]) -> None:
        if self.seen:
            self.keys, self.values = change(self.keys), change(self.values)
            self.packed = {name: change(tensor) for name, tensor in self.packed.items()}

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._map(lambda tensor: tensor[beam_idx.to(tensor.device)])

    def batch_select_indices(self, indices: Tensor) -> None:
        self.reorder_cache(torch.as_tensor(indices))

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._map(lambda tensor: tensor.repeat_interleave(repeats, 0))


def pack_bytes(codes: Tensor, bits: int) -> Tensor:
    """Neighbours along the last axis share a byte, lowest bits first."""
    shifts = torch.arange(0, 8, bits, device=codes.device, dtype=torch.uint8)
    return (codes.to(torch.uint8).unflatten(-1, (-1, 8 // bits)) << shifts).sum(-1, dtype=torch.uint8)


def unpack_bytes(packed: Tensor, bits: int, table: Tensor) -> Tensor:
    """table[code] for every code, flattened into the last axis, by one look-up a byte."""
    every_byte = torch.arange(256, device=packed.device)[:, None] >> torch.arange(0, 8, bits, device=packed.device)
    by_byte = table.to(packed.device)[every_byte & (1 << bits) - 1].flatten(1)
    return torch.nn.functional.embedding(packed.int(), by_byte).flatten(-2)
