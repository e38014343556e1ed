"""A layer whose keys are too large for its bits gets more by itself."""

import logging

import pytest
import torch
from transformers import DynamicCache

from engines import engine
from families import tiny_family
from helpers import FIXTURES, digit_tokenizer, llama_config, relative_error, tiny_model, using, waves
from tq_hf import Profile, TurboQuantCache, notices
from tq_hf.spec.widths import key_bits

TOKENS = torch.randint(1, 128, (1, 440), generator=torch.Generator().manual_seed(0))


def with_large_keys(model, scale=60):
    model.model.layers[0].self_attn.k_proj.weight.data *= scale
    return model


@torch.no_grad()
def last_logits(model, cache, prompt=400, forward=None):
    model(TOKENS[:, :prompt], **using(cache))
    steps = [(forward or model)(token, **using(cache)).logits for token in TOKENS[:, prompt:].split(1, 1)]
    return torch.cat(steps[-40:], 1)


def error(model, cache, **how):
    return relative_error(last_logits(model, cache, **how), last_logits(model, DynamicCache(config=model.config)))


def widths(cache):
    """Rounded down. At 4 bits, keys get a little more than values."""
    return [int(key_bits(layer.store.plan)) for layer in cache.layers]


@pytest.mark.parametrize("prompt", [400, 150])
@pytest.mark.parametrize("max_cache_len", [None, 500])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.filterwarnings("ignore:TurboQuantCache is decoding", "error:TurboQuantCache cannot hold")
def test_large_keys_cost_bits_and_not_accuracy(attention, max_cache_len, prompt):
    sound = tiny_model(attn_implementation=attention)
    large = with_large_keys(tiny_model(attn_implementation=attention))
    sound_cache, large_cache = (TurboQuantCache(sound.config, max_cache_len=max_cache_len) for _ in range(2))
    assert error(large, large_cache, prompt=prompt) < 2 * error(sound, sound_cache, prompt=prompt)
    assert widths(sound_cache) == [4, 4]
    assert widths(large_cache)[0] > 8
    assert widths(large_cache)[1] == 4


def test_a_compiled_step_is_widened_before_it_packs():
    model = with_large_keys(tiny_model())
    torch._dynamo.reset()
    forward = torch.compile(model.forward, backend="eager", fullgraph=True)
    cache = TurboQuantCache(model, max_cache_len=500)
    assert error(model, cache, prompt=180, forward=forward) < 0.15
    assert widths(cache)[0] > 8


def test_generate_widens_a_compiled_cache_that_knows_only_the_config():
    model = with_large_keys(tiny_model())
    torch._dynamo.reset()
    model.forward = torch.compile(model.forward, backend="eager")
    cache = TurboQuantCache(model.config, max_cache_len=500)
    model.generate(TOKENS[:, :190], max_new_tokens=5, **using(cache))
    assert widths(cache)[0] > 8


@pytest.mark.parametrize("sharing", [True, False])
def test_a_server_widens_before_its_first_request(sharing):
    pytest.importorskip("transformers", minversion="5.27")
    model = with_large_keys(tiny_model())
    with engine(model, allow_block_sharing=sharing) as served:
        assert [key_bits(layer.plan) > 8 for layer in served.cache.layout.layers] == [True, False]
        (answer,) = served.answer(TOKENS[0].tolist(), new_tokens=2)
    assert answer == model.generate(TOKENS, max_new_tokens=2)[0, -2:].tolist()


def test_a_sliding_layer_and_a_profiled_one_are_widened_too():
    sliding = with_large_keys(tiny_family("ministral", sliding_window=450, max_position_embeddings=4096))
    cache = TurboQuantCache(sliding.config)
    last_logits(sliding, cache)
    assert cache.layers[0].spec.history is not None
    assert widths(cache)[0] > 8
    model = with_large_keys(tiny_model())
    profile = Profile.measure(model, digit_tokenizer(), [" ".join(map(str, TOKENS[0].tolist() * 2))])
    assert error(model, TurboQuantCache(model.config, profile=profile)) < 0.2


def test_one_line_says_what_it_costs_and_the_model_gives_it_beforehand(caplog):
    notices._log_once.cache_clear()
    model = with_large_keys(tiny_model())
    with caplog.at_level(logging.WARNING, "tq_hf"):
        for _ in range(2):
            last_logits(model, cache := TurboQuantCache(model.config))
    assert [record.message.count("layers 0. A packed value costs") for record in caplog.records] == [1]
    assert "Extra bits" in cache.describe()
    assert "Extra bits" in TurboQuantCache(model).describe()
    assert TurboQuantCache.estimate(model.config, 4000) < 0.8 * TurboQuantCache.estimate(model, 4000)


def test_key_bits_mean_what_they_say_and_get_a_warning():
    model = with_large_keys(tiny_model())
    with pytest.warns(UserWarning, match="cannot hold layer 0 in these key_bits"):
        last_logits(model, cache := TurboQuantCache(model, key_bits=4))
    assert 3.8 < key_bits(cache.layers[0].store.plan) <= 4
    last_logits(model, cache := TurboQuantCache(model, recipe="paper"))
    assert 3.5 < key_bits(cache.layers[0].store.plan) <= 4


@pytest.mark.parametrize("max_cache_len", [None, 500])
def test_a_loaded_cache_keeps_its_widths(tmp_path, max_cache_len):
    model = with_large_keys(tiny_model())
    last_logits(model, cache := TurboQuantCache(model.config, max_cache_len=max_cache_len))
    cache.save(tmp_path / "cache")
    loaded = TurboQuantCache.load(tmp_path / "cache", model.config)
    assert widths(loaded) == widths(cache)
    with torch.no_grad():
        assert torch.equal(*(model(TOKENS[:, :1], **using(used)).logits for used in (cache, loaded)))


def test_a_released_file_with_extra_bits_and_mirrored_codes_opens():
    cache = TurboQuantCache.load(FIXTURES / "cache-v7-widened.safetensors", llama_config(64, heads=1))
    keys, values = waves(2, 1, 1, 140, 64)
    assert 0 < relative_error(cache.layers[0].keys, 1000 * keys) < 0.0025
    assert 0 < relative_error(cache.layers[0].values, values) < 0.25


@pytest.mark.filterwarnings("ignore:TurboQuantCache is decoding")
@pytest.mark.parametrize("max_cache_len", [None, 400])
@pytest.mark.parametrize(
    ("family", "attention"),
    [*((name, "eager") for name in ("gpt-oss", "gemma2", "llama", "gpt2")), ("deepseek-v3", "sdpa")],
)
def test_on_the_dense_path_padding_shapes_no_row(family, attention, max_cache_len):
    model = tiny_family(family, attn_implementation=attention)
    mask = (torch.arange(360) >= 100).long()[None]

    @torch.no_grad()
    def logits(filler):
        cache, tokens = TurboQuantCache(model.config, max_cache_len=max_cache_len), TOKENS[:, :360].clone()
        tokens[:, :100] = filler
        model(tokens[:, :340], attention_mask=mask[:, :340], **using(cache))
        return model(tokens[:, 340:], attention_mask=mask, **using(cache)).logits

    assert relative_error(logits(1), logits(2)) < 1e-4
