"""Copies, writes and reads of a cache's layers: each must act as it does on a DynamicCache."""

import copy

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

from helpers import feed, filled, llama_config, relative_error
from tq_hf import TurboQuantCache

SIZES = pytest.mark.parametrize("max_cache_len", [None, 700])


@SIZES
def test_branches_made_of_copied_layers_are_independent(max_cache_len):
    prefix = filled(*torch.randn(2, 1, 2, 310, 64), max_cache_len=max_cache_len)
    feed(prefix, *torch.randn(2, 1, 2, 1, 64))
    branches, news = [copy.copy(prefix) for _ in range(2)], torch.randn(2, 1, 2, 10, 64)
    for branch, new in zip(branches, news, strict=True):
        branch.layers = [copy.copy(layer) for layer in prefix.layers]
        feed(branch, new, new)
    for branch, new in zip(branches, news, strict=True):
        assert torch.equal(branch.layers[0].keys[:, :, 311:], new)
    assert prefix.get_seq_length() == 311


@SIZES
@pytest.mark.parametrize("inference", [False, True])
def test_writes_into_keys_and_values_take_effect(max_cache_len, inference):
    with torch.inference_mode(inference):
        cache, new = filled(*torch.randn(2, 1, 2, 300, 64), max_cache_len=max_cache_len), torch.randn(1, 2, 5, 64)
        layer, before = cache.layers[0], cache.layers[0].keys.clone()
        layer.keys[:, :, 290:295] = new
        part = layer.values[..., 290:295, :]  # still held at the next step
        part.copy_(2 * new)
        feed(cache, *torch.randn(2, 1, 2, 1, 64))
        part.zero_()  # by now a mere copy
        assert torch.equal(layer.keys[:, :, :300], torch.cat([before[:, :, :290], new, before[:, :, 295:]], 2))
        assert torch.equal(layer.values[:, :, 290:295], 2 * new)
        layer.keys[:, :, 50:55] = new  # among the packed tokens
        assert relative_error(layer.keys[:, :, 50:55], new) < 0.25
        assert cache.get_seq_length() == 301


def test_looking_at_a_cache_between_update_and_attention_changes_nothing():
    tokens, decoded = torch.randn(3, 1, 2, 300, 64) * torch.rand(3, 1, 1, 1, 64), []
    for looks in (False, True):
        cache = TurboQuantCache(llama_config())
        keys, values = cache.update(tokens[0], tokens[1], 0)
        if looks:
            assert cache.nbytes > tokens[:2].nbytes
            assert torch.equal(cache.layers[0].keys, tokens[0])
        sdpa(tokens[2], keys, values)
        decoded.append(cache.layers[0].keys)
    assert torch.equal(*decoded)


def test_earlier_stand_ins_keep_their_tokens():
    cache, query = filled(*torch.randn(2, 2, 2, 300, 64)), torch.randn(2, 2, 1, 64)
    feed(cache, *torch.randn(2, 2, 2, 1, 64))
    keys, values = cache.update(*torch.randn(2, 2, 2, 1, 64), 0)
    sdpa(query, keys, values)
    expected = sdpa(query, cache.layers[0].keys, cache.layers[0].values)
    feed(cache, *torch.randn(2, 2, 2, 1, 64))
    cache.reorder_cache(torch.tensor([1, 0]))
    cache.crop(-200)
    assert relative_error(sdpa(query, keys, values), expected) < 1e-5


def test_an_integer_mask_gets_sdpas_own_error():
    cache = filled(*torch.randn(2, 1, 2, 300, 64))
    with pytest.warns(UserWarning, match="decoding"), pytest.raises(RuntimeError, match="attn_mask dtype"):
        feed(cache, *torch.randn(2, 1, 2, 1, 64), mask=torch.ones(1, 1, 1, 301, dtype=torch.long))


@SIZES
def test_a_crop_to_the_start_forgets_the_fit(max_cache_len):
    same, text = torch.randn(3, 1, 2, 1, 64).expand(-1, -1, -1, 300, -1), torch.randn(3, 1, 2, 400, 64) * torch.rand(64)
    used, fresh = (TurboQuantCache(llama_config(), max_cache_len=max_cache_len) for _ in range(2))
    feed(used, *same)
    used.crop(-299)
    fresh.update(*same[:2, :, :, :1], 0)
    for cache in (used, fresh):
        feed(cache, *text)
    assert torch.equal(used.layers[0].keys, fresh.layers[0].keys)


def test_trainable_keys_in_the_cache_are_warned_of():
    cache, prefix = TurboQuantCache(llama_config()), torch.randn(1, 2, 20, 64, requires_grad=True)
    cache.update(prefix, prefix, 0)
    with pytest.warns(UserWarning, match="prefix tuning"):
        feed(cache, *torch.randn(2, 1, 2, 5, 64))


@SIZES
def test_to_moves_every_tensor(max_cache_len):
    from tq_hf.memory import tensors

    cache = TurboQuantCache(llama_config(layers=2), skip_layers=[1], backend="numba", max_cache_len=max_cache_len)
    for layer in (0, 1):
        feed(cache, *torch.randn(2, 1, 2, 300, 64), layer=layer)
    size = cache.nbytes
    assert cache.to("meta") is cache
    assert ({tensor.device.type for tensor in tensors(cache)}, cache.nbytes) == ({"meta"}, size)
