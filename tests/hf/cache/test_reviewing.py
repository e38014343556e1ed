"""A layer looks again: its error does not depend much on what came first, or on how its tokens were cut."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AttentionInterface, DynamicCache

from families import tiny_family
from helpers import ask, exact_attention, feed, llama_config, relative_error, tiny_model, using
from tq_hf import TurboQuantCache, enable
from tq_hf.host.versions import CACHE_KEYWORD
from tq_hf.spec.widths import key_bits

LENGTH = 900


def text(count, generator, rows=1):
    """Keys, values and queries, whose channels differ in size as a model's do."""
    sizes = torch.randn(3, 1, 2, 1, 64, generator=torch.Generator().manual_seed(0)).mul(0.5).exp()
    return torch.randn(3, rows, 2, count, 64, generator=generator) * sizes * 0.6


def opened(tokens, opening, count):
    """With its first tokens made odd."""
    tokens = tokens.clone()
    if opening == "repetitive":  # only a few rotary channels vary
        tokens[..., :count, 8:] = tokens[..., :1, 8:] + 1e-3 * tokens[..., :count, 8:]
    elif opening == "faint":
        tokens[..., :count, :] *= 0.02
    elif opening == "lopsided":
        tokens[..., :count, 32:] *= 0.01
    return tokens


def read(tokens, cuts, **options):
    cache = TurboQuantCache(options.pop("config", llama_config()), **options)
    for start, stop in itertools.pairwise([0, *cuts, tokens.shape[3]]):
        if stop > start:
            feed(cache, *tokens[:, :, :, start:stop])
    return cache


def error(cache, tokens):
    """Of attention to what the cache holds, for queries like the last ones."""
    keys, values, queries = tokens[0], tokens[1], tokens[2, :, :, -200:]
    held = exact_attention(queries, cache.layers[0].keys, cache.layers[0].values)
    return relative_error(held, exact_attention(queries, keys, values))


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    opening=st.sampled_from(["ordinary", "repetitive", "faint", "lopsided"]),
    count=st.integers(130, 500),
    cuts=st.lists(st.integers(1, LENGTH), max_size=5),
    steps=st.sampled_from([0, 1, 9]),
    max_cache_len=st.sampled_from([None, LENGTH]),
)
def test_tokens_in_any_parts_are_held_about_as_well_as_in_one(opening, count, cuts, steps, max_cache_len):
    tokens = opened(text(LENGTH, torch.Generator().manual_seed(count)), opening, count)
    cuts = sorted({count, *cuts, *(range(count, count + 280, steps) if steps else ())})
    cache = read(tokens, cuts, max_cache_len=max_cache_len)
    assert error(cache, tokens) < 3 * error(read(tokens, []), tokens)
    assert opening != "ordinary" or cache.layers[0].times_recoded == 0


@pytest.mark.parametrize(("count", "shrinking", "times"), [(512, 0.03, 1), (2560, 0.03, 0), (2560, 0.001, 1)])
def test_a_long_history_bears_a_drift_but_not_a_change(count, shrinking, times):
    tokens = text(count + 512, torch.Generator().manual_seed(0))
    tokens[..., :count, 8:] *= shrinking  # by 0.03, it gives a misfit of about 4
    assert read(tokens, [count]).layers[0].times_recoded == times


@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_only_the_row_that_needs_it_is_coded_again(backend):
    tokens = text(LENGTH, torch.Generator().manual_seed(0), rows=2)
    tokens[:, 1:] = opened(tokens[:, 1:], "repetitive", 400)
    both, alone = read(tokens, [400], backend=backend), read(tokens[:, :1], [400], backend=backend)
    assert (both.layers[0].times_recoded, alone.layers[0].times_recoded) == (1, 0)
    assert torch.equal(both.layers[0].keys[:1], alone.layers[0].keys)
    assert torch.equal(both.layers[0].keys[1, :, :4], tokens[0, 1, :, :4])  # its sinks are still exact
    assert error(both, tokens) < 1.5 * error(read(tokens, [], backend=backend), tokens)


@pytest.mark.parametrize("max_cache_len", [None, 2000])
@pytest.mark.parametrize("options", [{}, {"bits": 2.5}], ids=str)
def test_a_ring_and_a_cropped_page_are_coded_again_in_place(options, max_cache_len):
    config = tiny_family("ministral", sliding_window=450, max_position_embeddings=4096, head_dim=64).config
    tokens = opened(text(1500, torch.Generator().manual_seed(0)), "repetitive", 1100)
    cache = read(tokens[:, :, :, :1090], [], config=config, max_cache_len=max_cache_len, window=16, **options)
    cache.layers[0].crop(-60)
    feed(cache, *tokens[:, :, :, 1030:1300])
    whole = read(tokens[:, :, :, :1300], [], config=config, window=16, **options)
    assert (cache.layers[0].times_recoded, cache.layers[0].oldest() > 0) == (1, True)
    errors = [relative_error(one.layers[0].values, tokens[1, :, :, 851:1300]) for one in (cache, whole)]
    assert errors[0] < 1.5 * errors[1]


TOKENS = torch.randint(1, 128, (1, 640), generator=torch.Generator().manual_seed(0))


def with_large_keys(model, name="k_proj"):
    getattr(model.model.layers[0].self_attn, name).weight.data *= 60
    return model


@torch.no_grad()
def divergence(model, fill):
    def predictions(cache):
        def read_part(start, stop, mask=None):
            return model(TOKENS[:, start:stop], attention_mask=None if mask is None else mask[:, :stop], **using(cache))

        return read_part(600, 640, fill(cache, read_part)).logits.log_softmax(2)

    expected, actual = predictions(DynamicCache(config=model.config)), predictions(TurboQuantCache(model.config))
    return float((expected.exp() * (expected - actual)).sum(2).mean())


def at_once(cache, read_part):
    read_part(0, 600)


def after_padding(cache, read_part):
    mask = (torch.arange(640) >= 250).long()[None]
    for start in (0, 200, 400):
        read_part(start, start + 200, mask)
    return mask


def cropped_and_refilled(cache, read_part):
    read_part(0, 600)
    cache.crop(-550)
    read_part(50, 600)


def written_into(cache, read_part):
    read_part(0, 600)
    cache.layers[0].values[:, :, 3] = 0


@pytest.mark.parametrize("fill", [after_padding, cropped_and_refilled, written_into])
def test_large_keys_have_their_bits_however_they_came(fill):
    model = with_large_keys(tiny_model())
    assert divergence(model, fill) < 4 * divergence(model, at_once) < 0.01


@pytest.mark.parametrize("max_cache_len", [None, LENGTH])
@pytest.mark.parametrize("step", [1, 300])
def test_keys_that_grow_later_get_bits_before_they_are_packed(step, max_cache_len):
    tokens = text(LENGTH, torch.Generator().manual_seed(0))
    tokens[0, :, :, 384:] *= 30
    cache = read(tokens, range(384, LENGTH, step), max_cache_len=max_cache_len)
    assert key_bits(cache.layers[0].store.plan) > 7
    assert relative_error(cache.layers[0].keys, tokens[0]) < 0.02


@pytest.mark.parametrize("options", [{}, {"memory": 900_000}], ids=str)
def test_weights_that_are_loaded_after_enable_get_their_bits(options):
    model = tiny_model()
    with enable(model, **options):
        ask(model, TOKENS)
        cache = ask(with_large_keys(model), TOKENS)[1][CACHE_KEYWORD]
    assert key_bits(cache.layers[0].store.plan) > key_bits(cache.layers[1].store.plan) + 3


@torch.no_grad()
def test_a_first_page_of_one_token_is_packed_with_the_models_widths():
    model = with_large_keys(tiny_model())
    model.model.embed_tokens.weight[5] = 0  # its keys show nothing
    cache = TurboQuantCache(model.config)
    model(torch.full((1, 256), 5), **using(cache))
    assert key_bits(cache.layers[0].store.plan) > key_bits(cache.layers[1].store.plan) + 3


def hidden_attention(module, query, keys, values, mask, scaling, **options):
    """As flash attention is, it is opaque to the cache."""
    causal = torch.ones(query.shape[2], keys.shape[2], dtype=torch.bool).tril(keys.shape[2] - query.shape[2])
    return exact_attention(query, keys.clone(), values.clone(), causal, scaling).float().transpose(1, 2), None


@pytest.mark.filterwarnings("ignore:TurboQuantCache is decoding")
def test_layers_that_never_see_a_query_get_the_models_widths(monkeypatch):
    monkeypatch.setitem(AttentionInterface._global_mapping, "hidden", hidden_attention)
    hidden, plain = (with_large_keys(tiny_model(attn_implementation=name)) for name in ("hidden", "sdpa"))
    assert divergence(hidden, at_once) < 4 * divergence(plain, at_once)
    latent = with_large_keys(tiny_family("deepseek-v3"), "kv_a_proj_with_mqa")
    assert divergence(latent, at_once) < 4 * divergence(tiny_family("deepseek-v3"), at_once)


def test_a_prefix_that_was_coded_again_is_not_mixed_with_its_earlier_pages():
    model, opening = tiny_model(), torch.ones((1, 400), dtype=torch.long)
    prompts = [opening, torch.cat([opening, TOKENS], 1), torch.cat([opening, TOKENS[:, :500], TOKENS[:, :40]], 1)]
    with enable(model, bits=8, prefix_cache="100MB") as handle:
        outputs = [ask(model, prompt)[1] for prompt in prompts]
    assert outputs[1][CACHE_KEYWORD].layers[0].times_recoded == 1
    assert handle.stats.reused_tokens > 400 + 700
    assert relative_error(outputs[2].logits[0], ask(model, prompts[2])[1].logits[0]) < 0.03


@pytest.mark.parametrize(("spread", "segments"), [(0.1, [(32, 5), (96, 4)]), (1.0, [(64, 5), (64, 3)])])
def test_keys_take_the_split_that_suits_them(spread, segments):
    tokens = torch.randn(3, 1, 2, 400, 128) * (spread * torch.randn(128)).exp() * 0.1
    for max_cache_len in (None, 400):
        plan = read(tokens, [], config=llama_config(128), max_cache_len=max_cache_len).layers[0].store.plan
        assert [(segment.channels, segment.width) for segment in plan.codec(0).segments] == segments
        assert 16 * plan.page_words <= 4 * 128 * 2 * 2 * 128
