"""Each family against DynamicCache."""

import inspect

import pytest
import torch
import transformers
from transformers import AutoModelForImageTextToText, DynamicCache

import sweep
from families import BASE, FAMILIES, tiny_family
from helpers import packed_tokens, relative_error, tiny_model, using
from tq_hf import TurboQuantCache


def build(family):
    if family != "llava":
        return tiny_family(family), {}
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
    actual, expected = (run(model, one, tokens, 0, stops, **image) for one in (cache, reference))
    assert relative_error(actual[0], expected[0]) < 1e-4
    assert 1e-6 < relative_error(actual[1:], expected[1:]) < tolerance
    assert packed_tokens(cache) == 256
    paths = FAMILIES[family][2].split()
    assert [line.split()[1] for line in cache.describe().split("\n")[1 : 1 + len(paths)]] == paths

    cache.save(tmp_path / "cache")
    loaded = TurboQuantCache.load(tmp_path / "cache", model.config)
    assert torch.equal(*(run(model, one, tokens, 323, [324, 330]) for one in (loaded, cache)))

    cache.reset()
    assert torch.equal(run(model, cache, tokens, 0, stops, **image), actual)
    tokens = tokens[:, :300]
    options = {"attention_mask": (tokens > 0).long(), "max_new_tokens": 3, "num_beams": 2, "output_logits": True}
    actual, expected = (
        model.generate(tokens, **options, **image, **using(one), return_dict_in_generate=True).logits[1]
        for one in (TurboQuantCache(model.config, bits=8), DynamicCache(config=model.config))
    )
    assert relative_error(actual, expected) < tolerance


@pytest.mark.filterwarnings("ignore:TurboQuantCache is decoding")
@pytest.mark.parametrize("family", ["llama", "gemma4", "qwen3-next", "deepseek-v3", "gpt-oss"])
@pytest.mark.parametrize("max_cache_len", [None, 900])
def test_the_estimate_is_within_5_percent(family, max_cache_len):
    model, options = tiny_family(family), {"bits": 3.5, "max_cache_len": max_cache_len}
    cache = TurboQuantCache(model, **options)
    run(model, cache, torch.randint(1, 127, (2, 831)), 0, [830, 831])  # when the tail is longest
    assert cache.nbytes <= TurboQuantCache.estimate(model, 831, batch_size=2, **options) <= 1.05 * cache.nbytes


@pytest.mark.parametrize("options", [{}, {"max_cache_len": 200}, {"skip_layers": [0]}], ids=str)
def test_a_window_that_the_mask_does_not_enforce(options):
    """Moshi leaves its sliding window to the cache."""
    fields = BASE | {"sliding_window": 64, "max_position_embeddings": 256, "ffn_dim": 64}
    model, tokens = tiny_model(transformers.MoshiConfig(**fields)), torch.randint(1, 127, (1, 150))
    caches = TurboQuantCache(model.config, bits=8, recipe="paper", **options), DynamicCache(config=model.config)
    actual, expected = (run(model, cache, tokens, 0, [40, 140, 141, 145, 150]) for cache in caches)
    assert 0 < relative_error(actual, expected) < 0.03


@pytest.mark.filterwarnings("ignore:TurboQuantCache will compress nothing")
def test_a_saved_mamba_cache_gives_the_same_tokens(tmp_path):
    config = transformers.MambaConfig(hidden_size=32, num_hidden_layers=2, vocab_size=128, eos_token_id=None)
    model, cache, tokens = tiny_model(config), TurboQuantCache(config), torch.randint(1, 127, (1, 31))
    keyword = "cache_params" if "cache_params" in inspect.signature(model.forward).parameters else "cache"
    with torch.no_grad():
        model(tokens[:, :30], use_cache=True, **{keyword: cache})
        cache.save(tmp_path / "cache")
        loaded = TurboQuantCache.load(tmp_path / "cache", config)
        if hasattr(loaded.layers[0], "cumulative_length_linear"):
            assert loaded.get_seq_length() == 30
        assert torch.equal(*(model(tokens[:, 30:], use_cache=True, **{keyword: one}).logits for one in (loaded, cache)))


@pytest.mark.filterwarnings("ignore:TurboQuantCache will compress nothing")
@pytest.mark.parametrize(
    ("model_type", "expected"),
    [("mllama", "right, fused"), ("recurrent_gemma", "right, fused; saving is refused")],
)
def test_layers_of_unequal_length_are_saved_or_refused(model_type, expected, tmp_path):
    assert sweep.outcome(model_type, tmp_path / "cache") == (expected, "")
