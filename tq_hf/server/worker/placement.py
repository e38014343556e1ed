"""Where the served model goes, and in which dtype, when the user leaves that to the server."""

import logging
from typing import Any

import psutil
import torch
from transformers import PreTrainedConfig

from ...spec.shapes import meta_model

_ROOM = 1.25  # a device must have so many times the weights' bytes, for activations and a pool
_QUANTIZED_BYTES = {"bnb-4bit": 0.6, "bnb-8bit": 1.1}  # a weight, with its scales and the unquantized embeddings
# A processor with none of these emulates the dtype, and prefills several times more slowly than in float32.
_NATIVE_INSTRUCTIONS = {
    torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"),
    torch.float16: ("avx512_fp16", "amx_fp16", "fp16_arith"),
}


def place(loader: Any, config: PreTrainedConfig) -> None:
    """Settle the `device` and `dtype` of transformers' loader, where they are "auto"."""
    own_dtype = loader.dtype if isinstance(loader.dtype, torch.dtype) else config.dtype or torch.float32
    if loader.device == "auto" and torch.cuda.device_count() > 1:
        weight_bytes = meta_model(config).num_parameters() * _QUANTIZED_BYTES.get(
            loader.quantization, own_dtype.itemsize
        )
        loader.device = _one_gpu_or_all(weight_bytes)
    if (gpu := _gpu_index(loader.device)) is not None:
        torch.cuda.set_device(gpu)  # transformers sizes the pool from this thread's current GPU
    is_on_cpu = loader.device == "cpu" or (loader.device == "auto" and not torch.accelerator.is_available())
    is_quantized = loader.quantization is not None or getattr(config, "quantization_config", None) is not None
    if loader.dtype == "auto" and is_on_cpu and not is_quantized and _is_emulated(own_dtype):
        loader.dtype = _float32_if_it_fits(config, own_dtype)


def _one_gpu_or_all(weight_bytes: float) -> int | str:
    """A model that is spread over devices cannot be batched."""
    free_bytes = [torch.cuda.mem_get_info(gpu)[0] for gpu in range(torch.cuda.device_count())]
    return free_bytes.index(max(free_bytes)) if max(free_bytes) >= _ROOM * weight_bytes else "auto"


def _gpu_index(device: int | str) -> int | None:
    number = str(device).removeprefix("cuda:")
    return int(number) if number.isdigit() else None


def _is_emulated(dtype: torch.dtype) -> bool:
    capabilities = torch.cpu.get_capabilities()
    return dtype in _NATIVE_INSTRUCTIONS and not any(map(capabilities.get, _NATIVE_INSTRUCTIONS[dtype]))


def _float32_if_it_fits(config: PreTrainedConfig, own_dtype: torch.dtype) -> torch.dtype:
    log, lack = logging.getLogger("tq_hf"), f"tq-hf: this processor has no instructions for {own_dtype}"
    if psutil.virtual_memory().available < _ROOM * meta_model(config).num_parameters() * torch.float32.itemsize:
        log.warning(f"{lack}, and float32 would not fit in memory. Prompts will be read slowly.")
        return own_dtype
    log.info(f"{lack}, so the model is loaded in float32. --dtype chooses another.")
    return torch.float32
