"""The whole path on a real GPU, or on the mock driver at smaller sizes."""

import contextlib

import pytest
import torch

import scenarios
from helpers import feed, filled, llama_config, relative_error, tiny_model
from tq_hf import TurboQuantCache, enable
from tq_hf.host.versions import CACHE_KEYWORD, SUPPORTS_BATCHING

pytestmark = pytest.mark.gpu


def model_for(gpu):
    config = llama_config(layers=2, max_position_embeddings=8192) if gpu.is_real else llama_config(32, heads=1, group=4)
    model = tiny_model(config).to(gpu.device)
    model.generation_config.disable_compile = True
    return model


@pytest.mark.slow
@pytest.mark.parametrize("max_cache_len", [None, 5000])
def test_two_turns_agree_with_the_torch_back_end(gpu, max_cache_len):
    model = model_for(gpu)
    sizes = {"prompt": 4096 if gpu.is_real else 200, "turn": 512, "new_tokens": 2, "max_cache_len": max_cache_len}
    actual, cache = scenarios.two_turns(model, **sizes)
    assert {(row.backend, row.attention) for row in cache.describe().rows} == {("triton", "fused")}
    assert relative_error(actual, scenarios.two_turns(model, **sizes, backend="torch")[0]) < 0.02


@pytest.mark.slow
def test_a_prompt_in_chunks_agrees_with_the_torch_back_end(gpu):
    model, chunk, logits = model_for(gpu), 2048 if gpu.is_real else 200, []
    prompt = torch.randint(1, 128, (1, 2 * chunk + 50), device=gpu.device)
    for backend in ("triton", "torch"):
        with enable(model, backend=backend, prefill_chunk_size=chunk):
            output = model.generate(prompt, max_new_tokens=1, output_logits=True, return_dict_in_generate=True)
        assert {row.backend for row in output[CACHE_KEYWORD].describe().rows} == {backend}
        logits.append(output.logits[0])
    assert relative_error(*logits) < 0.02


@pytest.mark.slow
@pytest.mark.skipif(not SUPPORTS_BATCHING, reason="this version does not batch")
def test_a_pool_that_sizes_itself_agrees_with_the_torch_back_end(gpu, monkeypatch):
    model, sizes = model_for(gpu), {"lengths": (700, 40, 300), "new_tokens": 4, "max_batch_tokens": 512}
    if not gpu.is_real:
        sizes |= {"lengths": (330, 190), "max_batch_tokens": 256}
        runner = "transformers.generation.continuous_batching.model_runner.ModelRunner"
        monkeypatch.setattr(f"{runner}._probe_read_tokens", 1100)
    with contextlib.nullcontext() if gpu.is_real else scenarios.sizing_probe():
        actual = scenarios.served(model, **sizes)
    assert actual == scenarios.served(model, **sizes, backend="torch")


@pytest.mark.parametrize("max_cache_len", [None, 1000])
def test_no_step_waits_for_the_device(idle_gpu, max_cache_len):
    device = idle_gpu.device
    prompt, new = torch.randn(2, 1, 2, 300, 64, device=device), torch.randn(3, 1, 2, 1, 64, device=device)
    feed(filled(*prompt), *new)  # the self-check waits
    cache = TurboQuantCache(llama_config(), max_cache_len=max_cache_len)
    feed(cache, *prompt[:, :, :, :100])
    with idle_gpu.without_waits():
        for _ in range(300):
            feed(cache, *new)
    assert cache.describe().rows[0][2:4] == ("triton", 256)
