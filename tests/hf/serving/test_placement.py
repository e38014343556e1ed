"""The device, dtype and attention that tq-serve chooses by itself."""

from types import SimpleNamespace

import psutil
import pytest
import torch
from transformers.cli.serving.model_manager import ModelLoader

from helpers import llama_config, tiny_model
from tq_eval.bench.shapes import llama_8b
from tq_hf.server import launch
from tq_hf.server.command import main
from tq_hf.server.worker.placement import place


def placed(dtype_of_weights=torch.bfloat16, **flags):
    """For a model of 8 billion weights."""
    config, loader = llama_8b(), ModelLoader(**flags)
    config.update({"dtype": dtype_of_weights, "architectures": ["LlamaForCausalLM"]})
    place(loader, config)
    return loader


@pytest.mark.parametrize(
    ("free_gigabytes", "flags", "device"),
    [
        ((80, 80), {}, 0),
        ((10, 40), {}, 1),
        ((16, 16), {}, "auto"),
        ((16, 16), {"quantization": "bnb-4bit"}, 0),
        ((24, 24), {"dtype": "float32"}, "auto"),
        ((80, 80), {"device": "cuda:1"}, "cuda:1"),
    ],
)
def test_a_model_that_fits_one_device_is_not_spread(monkeypatch, free_gigabytes, flags, device):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(free_gigabytes))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda gpu: (free_gigabytes[gpu] * 10**9, 80 * 10**9))
    current = []
    monkeypatch.setattr(torch.cuda, "set_device", current.append)
    loader = placed(**flags)
    assert current == ([] if device == "auto" else [int(str(device)[-1])])  # whose free memory sizes the pool
    assert (loader.device, loader.dtype) == (device, torch.float32 if "dtype" in flags else "auto")


@pytest.mark.parametrize(
    ("saved_dtype", "instructions", "gigabytes", "flags", "dtype"),
    [
        (torch.bfloat16, "avx2", 64, {}, torch.float32),
        (torch.bfloat16, "avx512_bf16", 64, {}, "auto"),
        (torch.float16, "avx512_bf16", 64, {}, torch.float32),
        (torch.bfloat16, "avx2", 24, {}, torch.bfloat16),
        (torch.bfloat16, "avx2", 64, {"dtype": "bfloat16"}, torch.bfloat16),
    ],
)
def test_a_cpu_does_not_emulate_the_default_dtype(monkeypatch, saved_dtype, instructions, gigabytes, flags, dtype):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {instructions: True})
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=gigabytes * 10**9))
    assert placed(saved_dtype, device="cpu", **flags).dtype == dtype


@pytest.mark.parametrize(("flags", "attention"), [([], None), (["--attn-implementation", "eager"], "eager")])
def test_a_mac_keeps_the_models_own_attention(monkeypatch, tmp_path, flags, attention):
    started = []
    monkeypatch.setattr("transformers.utils.import_utils.is_kernels_available", lambda: True)
    monkeypatch.setattr(launch._Server, "run", lambda server: (server._compress(), started.append(server)))
    tiny_model(llama_config()).save_pretrained(tmp_path)
    main([str(tmp_path), "--device", "mps", *flags])
    assert (started[0].loader.attn_implementation, started[0].loader.settings.batches) == (attention, True)
