"""Layers of random tokens, and the check of their attention against float64 attention over the decoded cache."""

import torch

from helpers import exact_attention, feed, llama_config, relative_error
from stores import backend_named, device_for
from tq_hf import TurboQuantCache
from tq_hf.spec.adaptive import AdaptiveRecipe
from tq_hf.spec.tables import curved_segment
from tq_kernels import operations
from tq_kernels.calls import Attention
from tq_kernels.format import Codec

TOLERANCE = {"torch": 1e-4, "numba": 1e-4, "triton": 3e-3}  # Triton's dots are fp16


def build(
    backend,
    dim,
    length,
    *,
    value_dim=None,
    batch=1,
    heads=1,
    dtype=torch.float32,
    real=None,
    gain=1.0,
    value_mean=0.5,
    **options,
):
    device = device_for(backend)
    keys = gain * (torch.randn(batch, heads, length, dim) * torch.rand(dim) * 2 + torch.randn(dim))
    values = gain * (torch.randn(batch, heads, length, value_dim or dim) * (0.2 + torch.rand(length, 1)) + value_mean)
    cache = TurboQuantCache(llama_config(dim, heads=heads), **options)
    mask = None if real is None else real[:, None, None].to(device)
    feed(cache, keys.to(device, dtype), values.to(device, dtype), mask=mask)
    assert cache.layers[0].lengths()[1] > 0
    return cache.layers[0]


def check(backend, layer, query, mask=None, scale=0.11, tolerance=0.0):
    query = query.to(layer.device)
    mask = None if mask is None else mask.to(layer.device)
    four_axes = None if mask is None else mask[(None,) * (4 - mask.dim())]
    output = operations.attend(backend_named(backend), layer.store, query, Attention(scale, four_axes))
    assert output.dtype == query.dtype
    expected = exact_attention(query, layer.keys, layer.values, mask, scale)
    assert relative_error(output, expected) < TOLERANCE[backend] + tolerance
    return output


def one_width(width, *, trellis=False, **options):
    class OneWidth(AdaptiveRecipe):
        def codecs(self, ceilings, key_dim, value_dim):
            return (Codec((curved_segment(key_dim, width, trellis=trellis),), key_dim, centred=True),) * 2

    return OneWidth(**options)
