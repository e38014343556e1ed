"""The whole path on a real GPU. tests/mock_gpu/test_emulated.py runs the same without one."""

import pytest
import torch

import scenarios
from helpers import feed, filled, llama_config, relative_error, tiny_model
from tq_hf import TurboQuantCache
from tq_hf.compat import SUPPORTS_BATCHING

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("max_cache_len", [None, 5000])
def test_two_turns_agree_with_the_torch_back_end(max_cache_len):
    model = tiny_model(llama_config(layers=2, max_position_embeddings=8192)).cuda()
    model.generation_config.disable_compile = True
    sizes = {"prompt": 4096, "turn": 512, "new_tokens": 4, "max_cache_len": max_cache_len}
    own, cache = scenarios.two_turns(model, **sizes)
    assert [(row.backend, row.attention) for row in cache.describe().rows] == [("triton", "fused")] * 2
    assert relative_error(own, scenarios.two_turns(model, **sizes, backend="torch")[0]) < 0.02


@pytest.mark.skipif(not SUPPORTS_BATCHING, reason="this version does not batch")
def test_a_pool_that_sizes_itself_agrees_with_the_torch_back_end():
    model, sizes = tiny_model().cuda(), {"lengths": (700, 40, 300), "new_tokens": 4, "max_batch_tokens": 512}
    assert scenarios.served(model, **sizes) == scenarios.served(model, **sizes, backend="torch")


@pytest.mark.parametrize("max_cache_len", [None, 1000])
def test_no_step_waits_for_the_device(max_cache_len):
    prompt, new = torch.randn(2, 1, 2, 300, 64, device="cuda"), torch.randn(3, 1, 2, 1, 64, device="cuda")
    feed(filled(*prompt), *new)  # the self-check waits
    cache = TurboQuantCache(llama_config(), max_cache_len=max_cache_len)
    feed(cache, *prompt[:, :, :, :100])
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(300):
            feed(cache, *new)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert cache.describe().rows[0].packed == 256
