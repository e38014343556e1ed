"""What a model's weights take, from its config alone."""

from typing import Any

import torch

from tq_hf.internals import meta_model

_SCALE_BITS = 0.5  # a weight, for a 16-bit scale and zero to each 64


def weight_bytes(config: Any, dtype: torch.dtype) -> int:
    """Quantization leaves the embeddings and the head as they are. A kind that names no width counts as none."""
    network, bits = meta_model(config), _quantized_bits(config)
    total = network.num_parameters() * dtype.itemsize
    if bits is None:
        return int(total)
    head = network.get_output_embeddings()
    linear = [module for module in network.modules() if isinstance(module, torch.nn.Linear) and module is not head]
    return int(total - sum(module.weight.numel() for module in linear) * (dtype.itemsize - (bits + _SCALE_BITS) / 8))


def _quantized_bits(config: Any) -> float | None:
    settings = getattr(config, "quantization_config", None) or {}
    settings = settings if isinstance(settings, dict) else settings.to_dict()
    if settings.get("load_in_4bit"):
        return 4
    if settings.get("load_in_8bit") or settings.get("quant_method") == "fp8":
        return 8
    return settings.get("bits")
