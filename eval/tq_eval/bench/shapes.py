"""The shapes that are timed, and caches filled with random tokens in them."""

import importlib.util
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import Cache, LlamaConfig

from ..running.methods import FULL, make_cache

BITS = (4, 3.5, 2.5)
KV_HEADS = 8
DYNAMIC, CHUNKED, DENSE, STATIC = "DynamicCache", "DynamicCache in chunks", "best dense", "StaticCache"
STOCK, COLD = "stock engine", "cold"
BASELINES = DYNAMIC, CHUNKED, DENSE, STATIC, STOCK, COLD
Size = tuple[int, int]  # batch and tokens


def _llama(**sizes: Any) -> LlamaConfig:
    return LlamaConfig(max_position_embeddings=1 << 18, eos_token_id=None, pad_token_id=0, **sizes)


def llama_8b(layers: int = 32, kv_heads: int = KV_HEADS) -> LlamaConfig:
    return _llama(
        num_hidden_layers=layers,
        hidden_size=4096,
        intermediate_size=14336,
        num_attention_heads=32,
        num_key_value_heads=kv_heads,
        vocab_size=128256,
    )


def narrow_llama_8b(layers: int) -> LlamaConfig:
    """A narrow config with Llama-3.1-8B's heads, for where only the shapes of the heads matter."""
    config = llama_8b(layers)
    config.update({"hidden_size": 64, "intermediate_size": 64, "vocab_size": 64, "max_position_embeddings": 8192})
    return config


def untuned_layer() -> LlamaConfig:
    """A layer with a head size and a group for which no kernel was tuned."""
    return _llama(num_hidden_layers=1, hidden_size=21 * 96, num_attention_heads=21, num_key_value_heads=3)


def _smollm2() -> LlamaConfig:
    return _llama(
        num_hidden_layers=30,
        hidden_size=576,
        intermediate_size=1536,
        num_attention_heads=9,
        num_key_value_heads=3,
        vocab_size=49152,
        tie_word_embeddings=True,
    )


def _smollm3() -> LlamaConfig:
    return _llama(
        num_hidden_layers=36,
        hidden_size=2048,
        intermediate_size=11008,
        num_attention_heads=16,
        num_key_value_heads=4,
        vocab_size=128256,
        tie_word_embeddings=True,
    )


def _tiny() -> LlamaConfig:
    return _llama(
        num_hidden_layers=2,
        hidden_size=256,
        intermediate_size=256,
        num_attention_heads=4,
        num_key_value_heads=2,
        vocab_size=512,
    )


@dataclass(frozen=True)
class Workload:
    dtype: torch.dtype
    layer_sizes: tuple[Size, ...]  # the last has a tenth of the tokens of the one before it
    model_name: str
    model: LlamaConfig
    decode_sizes: tuple[Size, ...]
    prefill_tokens: int
    prompt_tokens: int  # of the prompt whose process is measured
    process_rounds: int = 3
    steps: int = 128  # so that every timing includes the packing of one page
    layer_rounds: int = 7
    model_rounds: int = 3
    vectors: int = 1_000_000
    serving_size: Size = (2, 4096)
    ungrouped_size: Size = (1, 4096)
    turn_size: tuple[int, int] = (8192, 256)  # tokens before a later turn, and in it
    chunk_size: tuple[int, int] = (16000, 512)
    # Tokens, channels and heads. The first two have DeepSeek-V3's latent, and the last MiniCPM3's.
    latent_sizes: tuple[tuple[int, int, int], ...] = ((6000, 512, 16), (32000, 512, 16), (6000, 256, 40))
    document_tokens: int = 4000
    kept_prefixes: int = 10_000
    later_turns: int = 12  # enough for their questions to start everywhere in a page
    rotated_bytes: int = 1 << 28  # twice the largest cache on a chip
    compiled_batches: tuple[int, ...] = ()  # the largest that fits is timed
    compiler: str = "inductor"


def workload(device: torch.device, quick: bool) -> Workload:
    dtype = torch.float32
    if device.type == "cuda":
        dtype = torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    if quick:
        return Workload(
            dtype,
            layer_sizes=((1, 2000), (1, 200)),
            model_name="a tiny model",
            model=_tiny(),
            decode_sizes=((2, 300),),
            prefill_tokens=300,
            prompt_tokens=4500,
            process_rounds=1,
            steps=4,
            layer_rounds=2,
            model_rounds=2,
            vectors=2000,
            serving_size=(2, 512),
            ungrouped_size=(1, 200),
            turn_size=(400, 64),
            chunk_size=(1200, 64),
            latent_sizes=((600, 64, 4),),
            document_tokens=300,
            kept_prefixes=20,
            later_turns=2,
            rotated_bytes=1 << 22,
            compiled_batches=(2,),
            compiler="inductor" if device.type == "cuda" else "eager",
        )
    if device.type == "cuda":
        return Workload(
            dtype,
            layer_sizes=((1, 32768), (16, 32768), (1, 131072), (1, 13107)),
            model_name="Llama-3.1-8B",
            model=llama_8b(),
            decode_sizes=((8, 32768), (1, 1024)),
            prefill_tokens=32768,
            prompt_tokens=100_000,
            process_rounds=1,
            serving_size=(32, 4096),
            compiled_batches=(128, 112, 96, 80, 64, 56, 48, 40, 32, 28, 24, 20, 16, 14, 12, 10, 8, 6, 4, 3, 2, 1),
        )
    # The 8B model would take 32 GB in float32, and many minutes a prefill.
    return Workload(
        dtype,
        layer_sizes=((1, 16384), (1, 1638)),
        model_name="SmolLM2-135M",
        model=_smollm2(),
        decode_sizes=((1, 4096), (1, 256)),
        prefill_tokens=2048,
        prompt_tokens=7600,
    )


def large_workload(work: Workload, quick: bool) -> Workload:
    """A model that is large for a CPU."""
    if quick:
        return work
    return replace(work, model_name="SmolLM3-3B", model=_smollm3(), decode_sizes=((1, 16000),), steps=8)


def granite_workload(work: Workload, quick: bool) -> Workload:
    """A prompt that is long for a CPU, in granite-4.0-350m's shapes."""
    sizes = {"num_hidden_layers": 28, "hidden_size": 1024, "intermediate_size": 2048, "vocab_size": 100352}
    model = _llama(**sizes, num_attention_heads=16, num_key_value_heads=4, tie_word_embeddings=True)
    if quick:
        return work
    return replace(work, model_name="granite-4.0-350m", model=model, prompt_tokens=30_000, process_rounds=1)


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
    return fill(make_cache(method, config), query, keys, values)


def fill(cache: Cache, query: Tensor, keys: Tensor, values: Tensor) -> Cache:
    for layer in range(len(cache.layers)):
        step(cache, query, keys, values, layer)
    return cache
