"""One tiny random model a family. docs/compatibility.md states the paths that are asserted here."""

import pytest
import torch
import transformers
from transformers import AutoModelForImageTextToText, DynamicCache

from helpers import packed_tokens, relative_error, tiny_model, using
from tq_hf import TurboQuantCache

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


def build(family):
    model_type, fields, _ = FAMILIES[family]
    if family != "llava":
        return tiny_model(transformers.AutoConfig.for_model(model_type, **(BASE | fields))), {}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=vision | {"image_size": 16, "patch_size": 8}, text_config=dict(BASE), image_token_index=127
    )
    return AutoModelForImageTextToText.from_config(config).eval(), {"pixel_values": torch.randn(2, 3, 16, 16)}


def run(model, cache, tokens, start, stops, **first):
    logits = []
    with torch.no_grad():
        for stop in stops:
            mask = (tokens[:, :stop] > 0).long()
            logits.append(model(tokens[:, start:stop], attention_mask=mask, **first, **using(cache)).logits[:, -1])
            start, first = stop, {}
    return torch.stack(logits)


@pytest.mark.filterwarnings("ignore:TurboQuantCache is decoding")
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_paths_files_reset_and_beams(family, tmp_path):
    (model, image), tokens = build(family), torch.randint(1, 127, (2, 330))
    tokens[0, :20], tokens[:, 30:34] = 0, 127
    tolerance = 0.15 if family == "gemma4" else 0.03  # Gemma 4 does not scale its logits down by √dim
    cache, reference = TurboQuantCache(model.config, bits=8), DynamicCache(config=model.config)
    stops = [316, 317, 321, 322, 323]
    own, expected = (run(model, one, tokens, 0, stops, **image) for one in (cache, reference))
    assert relative_error(own[0], expected[0]) < 1e-4
    assert 1e-6 < relative_error(own[1:], expected[1:]) < tolerance
    assert packed_tokens(cache) == 256
    paths = FAMILIES[family][2].split()
    assert [line.split()[1] for line in cache.describe().split("\n")[1 : 1 + len(paths)]] == paths

    cache.save(tmp_path / "cache")
    loaded = TurboQuantCache.load(tmp_path / "cache", model.config)
    assert torch.equal(*(run(model, one, tokens, 323, [324, 330]) for one in (loaded, cache)))

    cache.reset()
    assert torch.equal(run(model, cache, tokens, 0, stops, **image), own)
    tokens = tokens[:, :300]
    options = {"attention_mask": (tokens > 0).long(), "max_new_tokens": 3, "num_beams": 2, "output_logits": True}
    own, expected = (
        model.generate(tokens, **options, **image, **using(one), return_dict_in_generate=True).logits[1]
        for one in (TurboQuantCache(model.config, bits=8), DynamicCache(config=model.config))
    )
    assert relative_error(own, expected) < tolerance
