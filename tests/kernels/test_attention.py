"""Each back end against float64 attention over the decoded cache. Triton runs on a GPU, or else in its interpreter."""

import pytest
import torch

from helpers import TRITON, device_for, exact_attention, feed, llama_config, relative_error
from tq_hf import TurboQuantCache
from tq_kernels.backend import select_backend

BACKENDS = ["torch", "numba", TRITON]
TOLERANCE = {"torch": 1e-4, "numba": 1e-4, "triton": 3e-3}  # Triton's dots are fp16


def build(
    backend, dim, length, *, value_dim=None, batch=1, heads=1, dtype=torch.float32, real=None, gain=1.0, **options
):
    device = device_for(backend)
    keys = gain * (torch.randn(batch, heads, length, dim) * torch.rand(dim) * 2 + torch.randn(dim))
    values = gain * (torch.randn(batch, heads, length, value_dim or dim) * (0.2 + torch.rand(length, 1)) + 0.5)
    cache = TurboQuantCache(llama_config(dim, heads=heads), **options)
    mask = None if real is None else real[:, None, None].to(device)
    feed(cache, keys.to(device, dtype), values.to(device, dtype), mask=mask)
    assert cache.layers[0].history.packed > 0
    return cache.layers[0]


def check(backend, layer, query, mask=None, scale=0.11, tolerance=0.0):
    query = query.to(layer.device)
    mask = None if mask is None else mask.to(layer.device)
    output = select_backend(backend, layer.device).attend(query, layer.history, mask, scale)
    assert output.dtype == query.dtype
    expected = exact_attention(query, layer.keys, layer.values, mask, scale)
    assert relative_error(output, expected) < TOLERANCE[backend] + tolerance
    return output


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("recipe", "bits"), [("adaptive", 4), ("adaptive", 2.5), ("paper", 3.5), ("paper-prod", 3.5)], ids=str
)
@pytest.mark.parametrize(("dim", "length"), [(64, 333), (80, 257), (128, 321), (256, 193)])
def test_every_recipe_and_head_size(backend, recipe, bits, dim, length):
    check(backend, build(backend, dim, length, recipe=recipe, bits=bits), torch.randn(1, 3, 1, dim))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("width", range(1, 8))
def test_every_width(backend, width):
    layer = build(backend, 16, 200, key_bits=width + 1.125 if width < 7 else 8, value_bits=8)
    check(backend, layer, torch.randn(1, 1, 1, 16))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("length", [1, 127, 128, 129])
def test_partial_pages_without_a_tail(backend, length):
    check(backend, build(backend, 32, length, recipe="paper", bits=8), torch.randn(1, 2, 1, 32))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("additive", [False, True])
def test_padded_rows_verify_a_draft(backend, additive):
    length, draft = 330, 5
    real = torch.arange(length) >= torch.tensor([[0], [131]])
    layer = build(backend, 32, length, batch=2, heads=2, value_dim=48, real=real)
    assert layer.history.sink_positions.tolist() == [[0, 1, 2, 3], [131, 132, 133, 134]]
    mask = real[:, None, None] & torch.ones(draft, length, dtype=torch.bool).tril(length - draft)
    if additive:
        mask = torch.randn(2, 4, draft, length).masked_fill(~mask, torch.finfo(torch.float32).min)
    check(backend, layer, torch.randn(2, draft, 4, 32).transpose(1, 2), mask)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_mask_can_hide_the_sinks_or_everything(backend):
    mask = torch.arange(200) >= torch.tensor([[2], [150], [200]])
    output = check(backend, build(backend, 32, 200), torch.randn(1, 1, 3, 32), mask)
    assert not output[0, 0, 2].any()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(backend, dtype):
    layer = build(backend, 64, 300, dtype=dtype)
    check(backend, layer, torch.randn(1, 4, 1, 64, dtype=dtype), tolerance=2 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("gain", [1e-20, 1e25])
def test_the_whole_range_of_bfloat16(backend, gain):
    check(backend, build(backend, 32, 300, gain=gain), torch.randn(1, 2, 1, 32) / gain)


@pytest.mark.parametrize("backend", BACKENDS)
def test_long_context_with_several_pages_a_split(backend):
    check(backend, build(backend, 16, 2500, window=0, sinks=40), 3 * torch.randn(1, 2, 1, 16))


def test_numba_splits_the_context_among_threads(monkeypatch):
    layer = build("numba", 64, 1500)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 5)
    monkeypatch.setattr(torch, "set_num_threads", lambda threads: None)
    check("numba", layer, torch.randn(1, 4, 1, 64), torch.rand(1, 1500) > 0.3)
