"""The shapes that are timed, and caches filled with random tokens in them."""

import importlib.util
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import Cache, LlamaConfig

from ..methods import FULL, make_cache

BITS = (4, 3.5, 2.5)
DYNAMIC, DENSE = "DynamicCache", "best dense"
Size = tuple[int, int]  # batch and tokens


def _llama(layers: int, hidden: int, inner: int, heads: int, kv_heads: int, vocabulary: int, tied: bool) -> LlamaConfig:
    return LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=hidden,
        intermediate_size=inner,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        vocab_size=vocabulary,
        tie_word_embeddings=tied,
        max_position_embeddings=1 << 18,
        eos_token_id=None,
        pad_token_id=0,
    )


def llama_8b(layers: int = 32) -> LlamaConfig:
    return _llama(layers, 4096, 14336, 32, 8, 128256, tied=False)


@dataclass(frozen=True)
class Workload:
    dtype: torch.dtype
    layer_sizes: tuple[Size, ...]  # the last has a tenth of the tokens of the one before it
    model_name: str
    model: LlamaConfig
    decode_sizes: tuple[Size, ...]
    prefill_tokens: int
    steps: int = 128  # so that every timing includes the packing of one page
    layer_rounds: int = 7
    model_rounds: int = 3
    vectors: int = 1_000_000
    serving_size: Size = (2, 4096)


def workload(device: torch.device, quick: bool) -> Workload:
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    if quick:
        tiny = _llama(2, 256, 256, 4, 2, 512, tied=True)
        return Workload(dtype, ((1, 2000), (1, 200)), "a tiny model", tiny, ((2, 300),), 300, 4, 2, 2, 2000)
    if device.type == "cuda":
        sizes = ((8, 32768), (1, 131072), (1, 13107))
        return Workload(dtype, sizes, "Llama-3.1-8B", llama_8b(), ((8, 32768), (1, 1024)), 32768)
    # The 8B model would take 32 GB in float32, and many minutes a prefill.
    smol = _llama(30, 576, 1536, 9, 3, 49152, tied=True)
    return Workload(dtype, ((1, 16384), (1, 1638)), "SmolLM2-135M", smol, ((1, 4096), (1, 256)), 2048)


def ours(bits: float) -> str:
    return f"ours, {bits:g} bits"


def contenders() -> dict[str, str]:
    """Label -> method."""
    methods = {DYNAMIC: FULL} | {ours(bits): f"turboquant:{bits}" for bits in BITS}
    if importlib.util.find_spec("optimum") and importlib.util.find_spec("optimum.quanto"):
        methods["QuantizedCache, 4 bits"] = "quanto:4"
    return methods


def label(size: Size) -> str:
    return f"{size[0]} × {size[1]:,}"


def random_tokens(config: LlamaConfig, size: Size, **like: Any) -> tuple[Tensor, Tensor, Tensor]:
    """One query, and keys and values."""
    keys, values = (torch.randn(size[0], config.num_key_value_heads, size[1], config.head_dim, **like) for _ in "kv")
    return torch.randn(size[0], config.num_attention_heads, 1, config.head_dim, **like), keys, values


def step(cache: Cache, query: Tensor, keys: Tensor, values: Tensor, layer: int = 0) -> Tensor:
    """Append and attend, as transformers does without a mask."""
    keys, values = cache.update(keys, values, layer)
    return scaled_dot_product_attention(query, keys, values, enable_gqa=True)


def filled(method: str, config: LlamaConfig, query: Tensor, keys: Tensor, values: Tensor) -> Cache:
    """Speed does not depend on the contents, so no prefill is needed."""
    cache = make_cache(method, config)
    for layer in range(config.num_hidden_layers):
        step(cache, query, keys, values, layer)
    return cache
