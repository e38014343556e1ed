"""Sliding layers that release the pages behind their window."""

import copy
import random

import pytest
import torch
import transformers
from transformers import DynamicCache

from families import BASE, tiny_family
from helpers import FIXTURES, counting_reads, digit_tokenizer, feed, relative_error, tiny_model, using, waves
from tq_hf import Profile, TurboQuantCache, enable

WINDOW = 700
MODES = pytest.mark.parametrize("max_cache_len", [None, 3200], ids=["growing", "fixed"])


def sliding(family="mistral", window=WINDOW, **changes):
    if family != "llama4":
        return tiny_family(family, sliding_window=window, max_position_embeddings=8192, **changes)
    fields = BASE | {"intermediate_size_mlp": 64, "num_local_experts": 2, "no_rope_layers": [1, 0]}
    return tiny_model(
        transformers.Llama4TextConfig(**fields | {"max_position_embeddings": 8192}, attention_chunk_size=window)
    )


@torch.no_grad()
def logits(model, cache, tokens, stop):
    start, mask = int(cache.get_seq_length()), (tokens[:, :stop] > 0).long()
    return model(tokens[:, start:stop], attention_mask=mask, **using(cache)).logits[:, -3:]


@MODES
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("mistral", {}),
        ("mistral", {"recipe": "paper"}),
        ("mistral", {"skip_layers": [1], "backend": "torch"}),
        ("gemma4", {}),
        ("llama4", {}),
    ],
    ids=str,
)
def test_logits_follow_through_tokens_turns_crops_forks_and_files(family, options, max_cache_len, tmp_path):
    model, tokens, rng = sliding(family), torch.randint(1, 127, (2, 3200)), random.Random(0)
    tokens[0, :150] = 0
    cache = TurboQuantCache(model.config, bits=8, max_cache_len=max_cache_len, **options)
    length = 0
    can_crop = not (options.get("skip_layers") and max_cache_len is None)  # transformers' own would refuse
    with torch.no_grad():
        for layer in model.model.layers if family == "gemma4" else ():  # it does not scale its logits down by √dim
            layer.self_attn.q_norm.weight /= 6
        expected = model(tokens, attention_mask=(tokens > 0).long()).logits
    for count in (958, 1, 1, 1, 900, 1, 40, 300, 1, 70, 800, 1):
        length += count
        actual = logits(model, cache, tokens, length)
        assert relative_error(actual, expected[:, length - actual.shape[1] : length]) < 0.04
        if count > 1 and can_crop:
            removed = rng.randrange(64)
            cache.crop(-removed)
            length -= removed
        if count == 900:
            cache.reorder_cache(torch.tensor([1, 1]))
            tokens, expected = tokens[[1, 1]], expected[[1, 1]]
        if count in (300, 800):
            cache.save(tmp_path / "cache")
            original, cache = cache, copy.deepcopy(TurboQuantCache.load(tmp_path / "cache", model.config))
            # The first crop took tokens that the basis had seen, so the first file has another.
            difference = relative_error(cache.layers[0].keys, original.layers[0].keys)
            assert 0 < difference < 0.02 if count == 300 and can_crop else difference == 0
    assert cache.layers[0].keys.shape[2] == WINDOW - 1
    assert WINDOW - 200 < cache.describe().rows[0].packed < WINDOW + 300


@MODES
def test_forks_that_go_their_own_ways_keep_their_own_rings(max_cache_len):
    config = sliding(num_hidden_layers=1).config
    cache, (keys, values) = TurboQuantCache(config, bits=8, max_cache_len=max_cache_len), torch.randn(2, 2, 2, 1400, 32)
    keys[1, :, :1000], values[1, :, :1000] = keys[0, :, :1000], values[0, :, :1000]
    feed(cache, keys[:1, :, :1000], values[:1, :, :1000])
    cache.batch_repeat_interleave(2)
    for start in range(1000, 1400, 10):
        feed(cache, keys[:, :, start : start + 10], values[:, :, start : start + 10])
    assert relative_error(cache.layers[0].keys, keys[:, :, 1 - WINDOW :]) < 0.02


@MODES
def test_the_bytes_stop_growing_and_are_estimated(max_cache_len):
    model, tokens, sizes = sliding(), torch.randint(1, 127, (1, 3007)), []
    cache = TurboQuantCache(model.config, max_cache_len=max_cache_len)
    for stop in (1471, 3007):  # with the longest tails
        logits(model, cache, tokens, stop)
        sizes.append(cache.nbytes)
        assert (
            cache.nbytes
            <= TurboQuantCache.estimate(model.config, stop, max_cache_len=max_cache_len)
            < 1.02 * cache.nbytes
        )
    assert sizes[0] == sizes[1]


def test_gemma_3_4b_saves_2_6_times_at_4000_tokens():
    sizes = {"hidden_size": 2560, "num_hidden_layers": 34, "num_attention_heads": 8, "num_key_value_heads": 4}
    config = transformers.Gemma3TextConfig(**sizes, sliding_window=1024, dtype=torch.bfloat16)
    cache, keys = TurboQuantCache(config), torch.randn(1, 4, 4096, 256, dtype=torch.bfloat16)
    said = cache.describe()

    def bytes_at(length):
        added = keys[:, :, cache.get_seq_length() : length]
        for layer in range(34):
            cache.update(added, added, layer)
        return cache.nbytes

    assert (29 * 1023 + 5 * 4000) * 2 * keys[:, :, :1].nbytes > 2.6 * bytes_at(4000)
    assert bytes_at(4031) <= TurboQuantCache.estimate(config, 4031) < 1.05 * cache.nbytes  # with the longest tail
    assert said.splitlines()[-3:] == cache.describe().splitlines()[-3:]
    cache.reset()
    assert f"4,096 tokens takes {bytes_at(4096) / 1e6:,.2f} MB" in said


def test_a_description_names_the_layers_that_hold_the_rest():
    said = TurboQuantCache(
        tiny_family("gemma3", num_hidden_layers=3, layer_types=["sliding_attention", *["full_attention"] * 2]).config,
        skip_layers=[2],
    ).describe()
    assert "short sliding window: layers 0." in said
    assert "skip_layers names them: layers 2." in said


@MODES
def test_a_crop_into_released_tokens_is_refused_and_changes_nothing(max_cache_len):
    model, tokens = sliding("gemma3"), torch.randint(1, 127, (1, 1500))
    cache = TurboQuantCache(model.config, max_cache_len=max_cache_len)
    logits(model, cache, tokens, 1500)
    with pytest.raises(RuntimeError, match="behind its sliding window"):
        cache.crop(-400)
    assert [int(layer.get_seq_length()) for layer in cache.layers] == [1500, 1500]


def test_while_the_past_is_recorded_only_a_crop_releases():
    model, tokens = sliding(), torch.randint(1, 127, (1, 2000))
    cache = TurboQuantCache(model.config, bits=8)
    cache.activate_past_recording()
    logits(model, cache, tokens, 2000)
    before, fresh = cache.nbytes, TurboQuantCache(model.config, bits=8)
    logits(model, fresh, tokens, 1400)
    cache.crop(-600)
    assert cache.nbytes == fresh.nbytes < before
    assert (
        relative_error(
            logits(model, cache, tokens, 1410), logits(model, DynamicCache(config=model.config), tokens, 1410)
        )
        < 0.04
    )


@MODES
@pytest.mark.parametrize("way", [{"prompt_lookup_num_tokens": 8}, {"num_beams": 2}], ids=["drafts", "beams"])
def test_generate_gives_the_uncompressed_tokens(way, max_cache_len):
    model, tokens = sliding(window=450), torch.randint(1, 127, (1, 41)).repeat(1, 20)
    expected = model.generate(tokens, max_new_tokens=20, **way)
    with enable(model, bits=8, max_cache_len=max_cache_len):
        assert torch.equal(model.generate(tokens, max_new_tokens=20, **way), expected)


def test_a_fixed_cache_stays_one_graph_across_the_rings_wrap():
    model, tokens, graphs = sliding(window=450, num_hidden_layers=1), torch.randint(1, 127, (1, 720)), []
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend=lambda graph, inputs: graphs.append(graph) or graph)
    fixed, growing = TurboQuantCache(model.config, max_cache_len=1000), TurboQuantCache(model.config)
    with torch.no_grad():
        for cache in (fixed, growing):
            model(tokens[:, :695], **using(cache))
        for token in tokens[:, 695:].split(1, 1):
            actual = compiled(token.clone(memory_format=torch.contiguous_format), **using(fixed)).logits
            assert relative_error(actual, model(token, **using(growing)).logits) < 1e-3
    assert (len(graphs), fixed.layers[0].oldest()) == (1, 128)


def test_as_in_a_static_cache_a_model_that_only_slides_goes_past_max_cache_len(tmp_path):
    model, tokens = sliding(), torch.randint(1, 127, (1, 1700))
    fixed, growing = TurboQuantCache(model.config, max_cache_len=WINDOW), TurboQuantCache(model.config)
    for stop in (600, 699, 700, 701, 1600):
        assert relative_error(logits(model, fixed, tokens, stop), logits(model, growing, tokens, stop)) < 1e-3
    fixed.save(tmp_path / "cache")
    loaded = TurboQuantCache.load(tmp_path / "cache", model.config)
    assert torch.equal(logits(model, loaded, tokens, 1601), logits(model, fixed, tokens, 1601))


def test_a_chat_continues_from_its_kept_ring():
    model, tokens = sliding("gemma3"), torch.randint(1, 127, (1, 1500))
    with enable(model, bits=8, prefix_cache=1 << 30), counting_reads(model) as read:
        model.generate(tokens[:, :1400], max_new_tokens=5)
        read.clear()
        answer = model.generate(tokens, max_new_tokens=5)
    assert read[0] < 300
    assert torch.equal(answer, model.generate(tokens, max_new_tokens=5))


def released_config():
    return sliding("gemma3", window=448, head_dim=16, num_key_value_heads=1).config


@pytest.mark.parametrize("name", ["v4-exact-window", "v4-exact-window-fixed"])
def test_a_released_file_keeps_its_exact_sliding_layer(name, tmp_path):
    cache = TurboQuantCache.load(FIXTURES / f"cache-{name}.safetensors", released_config())
    cache.save(tmp_path / "cache")
    keys, _ = waves(2, 1, 1, 500, 16).half()
    for one in (cache, TurboQuantCache.load(tmp_path / "cache", released_config())):
        assert torch.equal(one.layers[0].keys[:, :, -447:], keys[:, :, -447:])
        assert 0 < relative_error(one.layers[1].keys, keys) < 0.08


def test_a_new_profile_covers_sliding_layers_and_a_released_one_leaves_them_the_recipes_widths():
    model, text = tiny_model(released_config()), " ".join(map(str, range(1, 120))) + " "
    profiles = (
        Profile.measure(model, digit_tokenizer(), [text * 6]),
        Profile.load(FIXTURES / "profile-v2-gemma3.safetensors"),
    )
    for profile, tiers in zip(profiles, ([1, 1], [0, 1]), strict=True):
        cache = TurboQuantCache(model.config, profile=profile)
        logits(model, cache, torch.randint(1, 127, (1, 900)), 900)
        assert [len(row.tiers) for row in cache.describe().rows] == tiers
        assert all(row.packed for row in cache.describe().rows)


def test_a_released_ring_of_trellis_codes_opens_and_goes_on():
    cache = TurboQuantCache.load(FIXTURES / "cache-v5-ring.safetensors", released_config())
    keys, values = waves(2, 1, 1, 900, 16).half()
    assert cache.layers[0].oldest() == 256
    assert cache.describe().rows[0].key_codes[0].endswith("t")
    for _ in range(2):
        assert 0.05 < relative_error(cache.layers[0].keys, keys[:, :, -447:]) < 0.2
        assert 0.05 < relative_error(cache.layers[0].values, values[:, :, -447:]) < 0.3
        feed(cache, keys, values)
