"""Options, plans and bytes."""

import gc

import pytest
import torch
from transformers import MistralConfig, T5Config

from helpers import feed, filled, llama_config, relative_error, run_python
from tq_hf import TurboQuantCache


def walked_bytes(root):
    """By the garbage collector's references, so independent of the walk behind `nbytes`."""
    storages, seen, stack = {}, set(), [root]
    while stack:
        item = stack.pop()
        if isinstance(item, torch.Tensor):
            storages[item.untyped_storage().data_ptr()] = item.untyped_storage().nbytes()
        elif id(item) not in seen and not callable(item):
            seen.add(id(item))
            stack += gc.get_referents(item)
    return sum(storages.values())


@pytest.mark.parametrize("bits", [2.5, 3.5, 4])
def test_32k_tokens_of_llama_8b_cost_at_most_a_tenth_over_the_ceiling(bits):
    """One of its 32 layers, which then carries the shared rotations alone; just after storage has grown."""
    keys, values = torch.randn(2, 1, 8, 32768 + 64, 128, dtype=torch.bfloat16)
    cache = filled(keys[:, :, :32768], values[:, :, :32768], bits=bits)
    feed(cache, keys[:, :, 32768:], values[:, :, 32768:])
    assert cache.nbytes == walked_bytes(cache)
    assert cache.bits_per_value == 8 * cache.nbytes / (2 * keys.numel())
    assert 0.95 * bits < cache.bits_per_value <= 1.10 * bits


@pytest.mark.parametrize("recipe", ["adaptive", "paper", "paper-prod"])
@pytest.mark.parametrize("dim", [32, 64, 80, 96, 128, 256])
def test_pages_never_cost_more_than_the_ceiling(recipe, dim):
    for bits in (3, 3.3, 4, 5.75, 8):
        held = (
            filled(*torch.randn(2, 1, 1, 128, dim), bits=bits, recipe=recipe, window=0)
            .layers[0]
            .store.pool.pages.nbytes
        )
        assert bits - 0.75 < 8 * held / (2 * 128 * dim) <= bits


@pytest.mark.parametrize(("bits", "widths"), [(2.5, [(32, 3), (96, 2)]), (3.5, [(32, 4), (96, 3)])])
def test_the_paper_recipe_has_the_papers_split(bits, widths):
    keys = torch.randn(1, 1, 50, 128)
    keys[..., 3::4] *= 5
    store = filled(keys, keys, recipe="paper", bits=bits).layers[0].store
    assert [(segment.channels, segment.width) for segment in store.plan.codec(0).segments] == widths
    assert sorted(store.rows.order[0, 0, :32].tolist()) == list(range(3, 128, 4))


def test_each_side_can_have_its_own_ceiling():
    keys, values = torch.randn(2, 1, 2, 192, 64)
    layer = filled(keys, values, bits=2, key_bits=8).layers[0]
    assert relative_error(layer.keys, keys) < 0.02 < 0.2 < relative_error(layer.values, values)
    assert layer.store.plan is filled(keys, values, bits=8, value_bits=2).layers[0].store.plan


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 1.5}, "bits must be a number from 2 to 8"),
        ({"bits": float("nan")}, "from 2 to 8"),
        ({"key_bits": "4"}, "key_bits must be a number"),
        ({"recipe": "best"}, "Use one of 'adaptive', 'paper', 'paper-prod'"),
        ({"backend": "cuda"}, "Use one of 'auto'"),
        ({"window": -1}, "window must be an integer of 0 or more"),
        ({"sinks": 2.5}, "sinks must be an integer"),
        ({"skip_layers": [2]}, "skip_layers must be an integer from -2 to 1"),
        ({"max_cache_len": 0}, "max_cache_len must be an integer from 1"),
        ({"skip_layers": 0}, r"such as \(0,\)"),
        ({"bits": 2}, "bits=2 is too few for head_dim=8.* cost 2.125"),
    ],
)
def test_bad_options_raise_at_once(options, message):
    with pytest.raises(ValueError, match=message):
        TurboQuantCache(llama_config(8, layers=2), **options)


@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton can run here")
def test_triton_without_a_gpu_is_refused_not_replaced():
    script = """
import tq_hf, transformers
try:
    tq_hf.TurboQuantCache(transformers.LlamaConfig(), backend="triton")
except ValueError as error:
    print(error)
"""
    assert "Use backend='auto'" in run_python("-c", script)


def test_an_encoder_decoder_is_refused():
    with pytest.raises(ValueError, match="t5 is an encoder-decoder"):
        TurboQuantCache(T5Config())


def test_compressing_nothing_warns():
    with pytest.warns(UserWarning, match="compress nothing"):
        TurboQuantCache(MistralConfig(sliding_window=8))


def test_skipped_layers_stay_exact_and_are_counted_and_described():
    cache, (keys, values) = TurboQuantCache(llama_config(layers=2), skip_layers=[-1]), torch.randn(2, 1, 2, 300, 64)
    for layer in (0, 1):
        feed(cache, keys, values, layer=layer)
    assert torch.equal(cache.layers[1].keys, keys)
    assert cache.nbytes == walked_bytes(cache) > 2 * keys.nbytes
    _, first, second, total, *_ = str(cache.describe()).split("\n")
    assert first.split()[:8] == ["0", "fused", "numba", "128", "172", "32x5", "+", "32x3"]
    assert second.split()[1] == "uncompressed"
    assert [(row.attention, row.packed, row.exact) for row in cache.describe().rows] == [
        ("fused", 128, 172),
        ("uncompressed", None, 300),
    ]
    assert f"{cache.nbytes:,} bytes" in total


def test_the_seed_decides_the_codes_and_the_global_generator_is_left_alone():
    keys, query = torch.randn(1, 2, 200, 64), torch.randn(1, 2, 1, 64)
    state, decoded = torch.get_rng_state(), []
    for seed in (1, 1, 2):
        cache = TurboQuantCache(llama_config(), seed=seed)
        feed(cache, keys, keys, query)
        decoded.append(cache.layers[0].keys)
    assert torch.equal(decoded[0], decoded[1])
    assert not torch.equal(decoded[0], decoded[2])
    assert torch.equal(torch.get_rng_state(), state)
