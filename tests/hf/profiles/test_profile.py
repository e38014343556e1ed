"""Bits by head, on a tiny model in which one head of each layer matters far more than the rest."""

from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from helpers import (
    FIXTURES,
    ask,
    digit_tokenizer,
    feed,
    llama_config,
    needs_triton,
    relative_error,
    tiny_model,
    using,
    waves,
)
from stores import device_for
from tq_hf import Profile, TurboQuantCache, enable
from tq_hf.host.versions import CACHE_KEYWORD
from tq_kernels.format import KEYS, Scaling


class Bytes:
    """As much of a tokenizer as a profile needs."""

    def __call__(self, text, **options):
        self.input_ids = [1 + byte % 127 for byte in text.encode()][:400]
        return self


def lopsided_model():
    model = tiny_model(llama_config(32, layers=2, heads=4, group=1))
    with torch.no_grad():
        for loud, layer in zip((1, 3), model.model.layers, strict=True):
            gains = torch.full((4, 32), 0.02).index_fill(0, torch.tensor(loud), 1.0)
            layer.self_attn.o_proj.weight *= gains.flatten()
    return model


@pytest.fixture(scope="module")
def model():
    return lopsided_model()


@pytest.fixture(scope="module")
def profile(model):
    return Profile.measure(model, Bytes())


def scored(model, cache):
    tokens = torch.randint(1, 128, (1, 1400), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        model(tokens[:, :1380], **using(cache))
        return model(tokens[:, 1380:], **using(cache)).logits


@pytest.mark.parametrize("max_cache_len", [None, 1400])
def test_the_heads_that_matter_get_the_bits_in_no_more_page_bytes(model, profile, max_cache_len):
    plain, profiled = (
        TurboQuantCache(model.config, bits=3, profile=one, max_cache_len=max_cache_len) for one in (None, profile)
    )
    exact = scored(model, TurboQuantCache(model.config, window=2000))
    assert 3 * relative_error(scored(model, profiled), exact) < relative_error(scored(model, plain), exact)
    first, second = profiled.describe().rows
    assert (first.tiers.index(max(first.tiers)), second.tiers.index(max(second.tiers))) == (1, 3)
    assert first.attention == "fused"
    assert f"tier {max(first.tiers)}: keys {first.key_codes[1]}" in profiled.describe()
    assert first.nbytes + second.nbytes <= sum(row.nbytes for row in plain.describe().rows)


@pytest.mark.parametrize(
    ("backend", "bits"),
    [
        ("torch", 3),
        pytest.param("triton", 4, marks=needs_triton),
        pytest.param("triton", 3, marks=[needs_triton, pytest.mark.slow]),
    ],
)
def test_every_back_end_runs_the_tiers(model, profile, backend, bits):
    tokens, outputs = torch.randn(3, 1, 4, 201, 32, device=device_for(backend)), []
    for name in (backend, "auto"):
        cache = TurboQuantCache(model.config, bits=bits, profile=profile, backend=name)
        feed(cache, *tokens[..., :200, :])
        outputs.append(feed(cache, *tokens[..., 200:, :]))
    assert len(cache.layers[0].store.plan.tiers) > 1
    assert relative_error(*outputs) < 0.02


def test_measuring_leaves_the_model_as_it_was(profile):
    model, state = lopsided_model().train(), torch.get_rng_state()
    model.lm_head.eval()
    with torch.inference_mode():
        assert Profile.measure(model, Bytes()) == profile
    assert (model.training, model.lm_head.training) == (True, False)
    assert all(weight.grad is None and weight.requires_grad for weight in model.parameters())
    assert torch.equal(torch.get_rng_state(), state)


def test_files_keep_the_profile(model, profile, tmp_path):
    profile.save(tmp_path / "profile")
    assert Profile.load(tmp_path / "profile") == profile
    assert sum(tensor.nbytes for tensor in load_file(tmp_path / "profile").values()) < 2000
    cache = TurboQuantCache(model.config, bits=3, profile=tmp_path / "profile")
    logits = scored(model, cache)
    cache.save(tmp_path / "cache")
    loaded = TurboQuantCache.load(tmp_path / "cache", model.config)
    assert torch.equal(loaded.layers[1].keys, cache.layers[1].keys)
    loaded.reset()
    assert torch.equal(scored(model, loaded), logits)


@pytest.mark.parametrize("version", [1, 2])
def test_released_profiles_open(model, version):
    cache = TurboQuantCache(model.config, bits=3, profile=FIXTURES / f"profile-v{version}.safetensors")
    assert [row.tiers.index(max(row.tiers)) for row in cache.describe().rows] == [1, 3]


@pytest.mark.parametrize(
    ("version", "key_error", "top_tier"), [(2, 0.651, "keys 32x5, values 32x6"), (3, 0.544, "keys 32x5, values 32x7")]
)
def test_a_saved_cache_keeps_the_tiers_that_it_was_written_with(version, key_error, top_tier):
    config, (keys, values) = llama_config(32, layers=2, heads=4, group=1), waves(2, 1, 4, 129, 32).half()
    cache = TurboQuantCache.load(FIXTURES / f"cache-v{version}-profiled.safetensors", config)
    assert f"tier 2: {top_tier}" in cache.describe()
    assert relative_error(cache.layers[0].keys, keys) == pytest.approx(key_error, abs=0.001)
    feed(cache, keys, values)
    assert relative_error(cache.layers[0].keys[:, :, 129:], keys) == pytest.approx(key_error, abs=0.02)


def test_only_the_top_tier_keeps_unbiased_keys(model, profile):
    cache = TurboQuantCache(model.config, bits=3, profile=profile)
    keys, values = torch.randn(2, 1, 4, 192, 32)
    feed(cache, keys, values)
    tiers, coded = torch.tensor(cache.describe().rows[0].tiers), slice(4, 128)
    kept = (cache.layers[0].keys * keys)[0, :, coded].sum((1, 2)) / keys[0, :, coded].square().sum((1, 2))
    assert kept[tiers == tiers.max()].min() > 0.99
    assert kept[tiers == 0].max() < 0.95
    fits = [codec.segments[0].scaling for codec in cache.layers[0].store.plan.head_codecs(KEYS)]
    assert [fit is Scaling.UNBIASED for fit in fits] == (tiers == tiers.max()).tolist()


def test_a_skipped_layers_bits_are_not_spent_elsewhere(model, profile):
    cache = TurboQuantCache(model.config, bits=3, profile=profile, skip_layers=[0])
    scored(model, cache)
    assert 8 * cache.layers[1].store.pool.pages[0].nbytes <= 3 * 128 * 4 * 64


def test_what_a_profile_cannot_serve_is_refused(model, profile):
    other = llama_config(32, layers=3, heads=4, group=1)
    other.name_or_path = "someone/bigger"
    with pytest.raises(ValueError, match="num_hidden_layers=2, but someone/bigger has 3"):
        TurboQuantCache(other, profile=profile)
    with pytest.raises(ValueError, match="takes no recipe, key_bits"):
        TurboQuantCache(model.config, profile=profile, key_bits=5)
    with pytest.raises(ValueError, match="cannot be used under tensor parallelism"):
        feed(TurboQuantCache(model.config, profile=profile), *torch.randn(2, 1, 2, 10, 32))
    with pytest.raises(ValueError, match="Text 1 gives this model 5 tokens"):
        Profile.measure(model, Bytes(), ["long " * 100, "short"])


def test_a_model_that_cannot_back_propagate_is_named():
    model = lopsided_model()
    model.model.norm.register_forward_hook(lambda module, inputs, output: output.detach())
    with pytest.raises(ValueError, match="cannot back-propagate"):
        Profile.measure(model, Bytes())


def test_an_automatic_profile_is_measured_once_wherever_the_model_is_at_hand(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", str(tmp_path / "assets"))
    tiny_model().save_pretrained(tmp_path / "model")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    with pytest.raises(ValueError, match="needs the model itself"):
        TurboQuantCache(model.config, profile="auto")
    with pytest.raises(ValueError, match="finds no tokenizer"):
        TurboQuantCache(model, profile="auto")
    digit_tokenizer().save_pretrained(tmp_path / "model")
    measure = mock.Mock(
        return_value=Profile.measure(model, digit_tokenizer(), [" ".join(map(str, range(128))) + " 1" * 600])
    )
    monkeypatch.setattr(Profile, "measure", measure)
    assert TurboQuantCache(model, profile="auto").describe().rows[0].tiers
    with enable(model, profile="auto", memory="1MB"):
        assert ask(model, torch.randint(128, (1, 2000)))[1][CACHE_KEYWORD].describe().rows[0].tiers
    assert measure.call_count == 1
