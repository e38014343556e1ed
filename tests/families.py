"""One tiny random model a family. docs/compatibility.md states the paths that are listed here."""

import transformers

from helpers import tiny_model

BASE = {
    **{"hidden_size": 64, "intermediate_size": 64, "vocab_size": 128, "num_hidden_layers": 2, "head_dim": 32},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 1024, "initializer_range": 0.1},
    **{"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None},
}
MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 16}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
LATENT = {"kv_lora_rank": 64, "q_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16}
SHARED = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "layer_types": MIXED["layer_types"] * 2}
PER_LAYER = {"vocab_size_per_layer_input": 128, "hidden_size_per_layer_input": 8}

# name -> model type, its own fields, and each cached layer's path
FAMILIES = {
    "llama": ("llama", {}, "fused fused"),
    "mistral": ("mistral", {"sliding_window": None}, "fused fused"),
    "ministral": ("ministral", {"sliding_window": 256}, "fused fused"),
    "ministral-2410": ("mistral", {"sliding_window": 256}, "fused fused"),
    "qwen2": ("qwen2", {}, "fused fused"),
    "qwen3": ("qwen3", {}, "fused fused"),
    "phi": ("phi", {}, "fused fused"),
    "phi3": ("phi3", {}, "fused fused"),
    "gpt2": ("gpt2", {}, "fused fused"),
    "gemma": ("gemma", {}, "fused fused"),
    "gemma2": ("gemma2", MIXED | {"attn_implementation": "eager"}, "uncompressed dense"),
    "gemma3": ("gemma3_text", MIXED, "uncompressed fused"),
    "gemma4": ("gemma4_text", MIXED | SHARED | PER_LAYER | {"global_head_dim": 64}, "uncompressed fused"),
    "gpt-oss": ("gpt_oss", MIXED | {"num_local_experts": 2, "num_experts_per_tok": 2}, "uncompressed dense"),
    "qwen3-next": (
        "qwen3_next",
        EXPERTS | LINEAR | {"layer_types": ["linear_attention", "full_attention"], "num_experts": 2},
        "uncompressed fused",
    ),
    "deepseek-v3": ("deepseek_v3", LATENT | {"num_key_value_heads": 4, "head_dim": 16}, "dense dense"),
    "llava": ("llava", {}, "fused fused"),
}


def tiny_family(family, **changes):
    model_type, fields, _ = FAMILIES[family]
    return tiny_model(transformers.AutoConfig.for_model(model_type, **(BASE | fields | changes)))
