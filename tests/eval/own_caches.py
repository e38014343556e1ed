"""Caches as a researcher might write them."""

import torch
from transformers import DynamicCache

from tq_eval.baselines import BaselineCache


class Plain(DynamicCache):
    """Keeps the first 4 tokens and the newest 60, and says nothing of the others."""

    def __init__(self, config):
        super().__init__(config=config)

    def update(self, keys, values, layer_idx, *arguments, **options):
        held, layer = super().update(keys, values, layer_idx, *arguments, **options), self.layers[layer_idx]
        layer.keys, layer.values = (torch.cat([side[:, :, :4], side[:, :, 4:][:, :, -60:]], 2) for side in held)
        return held


class Counting(Plain):
    seen = 0

    def update(self, keys, values, layer_idx, *arguments, **options):
        self.seen += keys.shape[2] * (layer_idx == 0)
        return super().update(keys, values, layer_idx, *arguments, **options)

    def get_seq_length(self, layer_idx=0):
        return self.seen


class Noisy(BaselineCache):
    bits = 4

    def compress(self, layer, keys, values, queries):
        assert queries.shape == (len(keys), 4, layer.new_tokens, keys.shape[3])
        noise = torch.randn(keys.shape, generator=torch.Generator().manual_seed(self.seed))
        return keys + 2.0**-self.bits * noise, values, (keys.numel() + values.numel()) * self.bits / 8


class Broken(BaselineCache):
    def compress(self, layer, keys, values, queries):
        return keys[:, 0], values
