"""Cache operations, and the inputs that have broken other compressed caches."""

import copy
import itertools
import pickle
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import DynamicCache

from helpers import exact_attention, feed, filled, llama_config, packed_tokens, relative_error
from tq_hf import TurboQuantCache
from tq_kernels import operations as kernels
from tq_kernels.calls import Attention

USUAL = 0.25  # the relative error of Gaussian tokens at bits=4 is about 0.18
RECIPES = ["adaptive", "paper", "paper-prod"]

OPERATIONS = st.one_of(
    st.tuples(st.just("append"), st.sampled_from([1, 2, 63, 127, 128, 200])),
    st.tuples(st.just("crop"), st.sampled_from([0, 1, 5, 70, 128, 190])),
    st.tuples(st.sampled_from(["reorder", "select"]), st.lists(st.integers(0, 11), min_size=1, max_size=3)),
    st.tuples(st.sampled_from(["repeat", "reset", "deepcopy", "pickle", "append unseen"]), st.none()),
)


def apply(operation, argument, cache, batch, tokens):
    if operation.startswith("append"):
        for layer in (0, 1):
            if operation == "append":
                feed(cache, *tokens[layer], layer=layer)
            else:
                cache.update(*tokens[layer], layer)
    elif operation == "crop" and cache.get_seq_length() > argument > 0:
        cache.crop(-argument)
    elif operation == "reorder":
        cache.reorder_cache(torch.tensor([argument[row % len(argument)] % batch for row in range(batch)]))
    elif operation == "select":
        cache.batch_select_indices(torch.tensor(argument) % batch)
    elif operation == "repeat" and batch < 3:
        cache.batch_repeat_interleave(2)
    elif operation == "reset" and type(cache) is DynamicCache:
        return DynamicCache(config=llama_config(layers=2))  # on transformers 5.17, its own reset keeps the length
    elif operation == "reset":
        cache.reset()
    elif operation in ("deepcopy", "pickle"):
        return copy.deepcopy(cache) if operation == "deepcopy" else pickle.loads(pickle.dumps(cache))
    return cache


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(RECIPES), st.sampled_from([None, 3000]), st.lists(OPERATIONS, min_size=4, max_size=12))
def test_any_sequence_of_operations_tracks_a_dynamic_cache(recipe, max_cache_len, operations):
    torch.manual_seed(0)
    config, batch = llama_config(32, layers=2), 2
    ours = TurboQuantCache(config, bits=8, recipe=recipe, max_cache_len=max_cache_len)
    reference = DynamicCache(config=config)
    for operation, argument in [("append", 260), *operations]:
        tokens = torch.randn(2, 2, batch, 2, argument if operation == "append" else 70, 32)
        ours, reference = (apply(operation, argument, cache, batch, tokens) for cache in (ours, reference))
        assert ours.get_seq_length() == reference.get_seq_length()
        assert ours.get_mask_sizes(3, 1) == ((max_cache_len, 0) if max_cache_len else reference.get_mask_sizes(3, 1))
        if reference.get_seq_length():
            batch = len(reference.layers[0].keys)
            for (keys, values, _), (exact_keys, exact_values, _) in zip(ours, reference, strict=True):
                assert type(keys) is torch.Tensor
                errors = torch.stack([keys - exact_keys, values - exact_values]).norm(dim=4)
                assert errors.max() < 0.2 * 32**0.5  # every single token is its own: another is 1.4 √32 away
            query, layer = torch.randn(batch, 4, 1, 32), ours.layers[1]
            fused = kernels.attend(layer.backend, layer.store, query, Attention(32**-0.5))
            assert relative_error(fused, exact_attention(query, keys, values)) < 1e-4


@pytest.mark.parametrize("recipe", RECIPES)
def test_swapped_rows_cropped_into_a_page_read_back_their_own_tokens(recipe):
    keys, values = torch.randn(2, 2, 2, 400, 64) * torch.rand(2, 1, 1, 64)
    cache = filled(keys, values, recipe=recipe)
    before = cache.layers[0].keys
    cache.reorder_cache(torch.tensor([1, 0]))
    cache.crop(-250)
    assert torch.allclose(cache.layers[0].keys, before.flip(0)[:, :, :150], atol=1e-5)
    assert 0 < relative_error(cache.layers[0].values, values.flip(0)[:, :, :150]) < USUAL


@pytest.mark.parametrize("length", [63, 64, 65, 127, 128, 129, 191, 192, 193, 319, 320, 321])
@pytest.mark.parametrize("prefill", [1, None])
def test_the_window_and_the_sinks_are_bit_identical(length, prefill):
    keys, values = torch.randn(2, 1, 2, length, 64, dtype=torch.bfloat16)
    cache = filled(keys[:, :, :prefill], values[:, :, :prefill])
    for at in range(prefill or length, length):
        feed(cache, keys[:, :, at : at + 1], values[:, :, at : at + 1])
    assert packed_tokens(cache) == max(0, length - 64) // 128 * 128
    for held, exact in ((cache.layers[0].keys, keys), (cache.layers[0].values, values)):
        assert torch.equal(held[:, :, -64:], exact[:, :, -64:])
        assert torch.equal(held[:, :, :4], exact[:, :, :4])


@pytest.mark.parametrize(("recipe", "window"), [("adaptive", 64), ("adaptive", 0), ("paper", 0)])
def test_rejected_drafts_leave_kept_tokens_as_they_were(recipe, window):
    length = 254 + window
    cache, kept, sizes = filled(*torch.randn(2, 1, 2, length, 64), recipe=recipe, window=window), [], set()
    for _ in range(100):
        feed(cache, *torch.randn(2, 1, 2, 6, 64))
        cache.crop(-6)
        assert cache.get_seq_length() == length
        kept.append(cache.layers[0].keys)
        sizes.add(cache.nbytes)
    assert packed_tokens(cache) >= 254
    assert torch.equal(kept[0], kept[-1])
    assert len(sizes) == 1


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("count", [0, 50, 500, -500, torch.tensor(-3)], ids=str)
def test_crop_takes_what_this_versions_dynamic_cache_takes(count):
    outcomes = []
    for cache in (TurboQuantCache(llama_config()), DynamicCache(config=llama_config())):
        feed(cache, *torch.randn(2, 1, 2, 300, 64))
        try:
            cache.crop(count)
            outcomes.append(cache.get_seq_length())
        except ValueError as error:
            outcomes.append(str(error))
    assert outcomes[0] == outcomes[1]


def attention_error(keys, values, query=None, **options):
    """Of the last token's step, beside the relative errors of the stored keys and values."""
    query = torch.randn_like(keys[:, :, -1:]) if query is None else query
    cache = TurboQuantCache(llama_config(keys.shape[3]), **options)
    feed(cache, keys[:, :, :-1], values[:, :, :-1], query)
    output = feed(cache, keys[:, :, -1:], values[:, :, -1:], query)
    assert packed_tokens(cache) > 0
    assert cache.layers[0].path == "fused"
    stored = relative_error(cache.layers[0].keys, keys), relative_error(cache.layers[0].values, values)
    return relative_error(output, exact_attention(query, keys, values)), *stored


@pytest.mark.parametrize("recipe", RECIPES)
def test_fp16_norms_past_its_range_and_zero_vectors(recipe):
    keys, values = (torch.randn(2, 1, 2, 450, 64) * 20000).clamp(-65000, 65000).half()
    keys[:, :, 100:110] = values[:, :, 105:115] = 0
    assert keys.float().norm(dim=3).median() > 65504
    query = (torch.randn(1, 2, 1, 64) / 20000).half()
    assert max(attention_error(keys, values, query, recipe=recipe)) < (0.5 if recipe == "paper-prod" else USUAL)
    zeros = torch.zeros(1, 2, 300, 64)
    assert not feed(filled(zeros, zeros, recipe=recipe), zeros[:, :, :1], zeros[:, :, :1]).any()


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("factor", [100, torch.nan, torch.inf])
@pytest.mark.filterwarnings("ignore:TurboQuantCache cannot hold")
def test_a_row_cannot_affect_its_neighbour(recipe, factor):
    keys, values, query = torch.randn(3, 2, 2, 400, 64)
    outputs = []
    for own_factor in (1, factor):
        scaled = torch.tensor([1, own_factor])[:, None, None, None]
        # Unless its widths are known, a row with large keys gets the whole batch more bits.
        cache = TurboQuantCache(llama_config(), recipe=recipe, key_bits=4 if factor == 100 else None)
        for part in (slice(0, 399), slice(399, 400)):
            output = feed(cache, *((tensor * scaled)[:, :, part] for tensor in (keys, values, query)))
        outputs.append(torch.cat([output[0], cache.layers[0].keys[0], cache.layers[0].values[0]], 1))
    assert torch.equal(*outputs)


def test_keys_that_grow_tenfold_after_the_basis_is_fitted():
    keys, values = torch.randn(2, 1, 2, 1000, 64)
    keys[:, :, 512:] *= 10
    cache = filled(keys[:, :, :300], values[:, :, :300])
    feed(cache, keys[:, :, 300:], values[:, :, 300:])
    for part in (slice(4, 512), slice(512, 896)):
        assert 0 < relative_error(cache.layers[0].keys[:, :, part], keys[:, :, part]) < USUAL


@pytest.mark.parametrize(("key_dim", "value_dim"), [(80, 80), (96, 96), (192, 128), (64, 32)])
def test_unusual_head_sizes(key_dim, value_dim):
    keys, values, query = (
        torch.randn(1, 2, 450, key_dim),
        torch.randn(1, 2, 450, value_dim),
        torch.randn(1, 16, 1, key_dim),
    )
    assert max(attention_error(keys, values, query)) < USUAL


def test_no_window_is_smaller_and_inexact():
    keys, values = torch.randn(2, 1, 2, 256, 64)
    cache = filled(keys, values, window=0)
    assert cache.nbytes < filled(keys, values).nbytes
    assert 0 < relative_error(cache.layers[0].keys[:, :, -1], keys[:, :, -1]) < 2 * USUAL


@pytest.mark.parametrize(("length", "most_resizes"), [(1088, 9), (17472, 0)])
def test_the_tail_is_resized_seldom_and_its_spare_room_is_small(length, most_resizes):
    keys, values = torch.randn(2, 1, 1, length, 64).bfloat16()
    cache, sizes = filled(keys, values, bits=8), []
    layer = cache.layers[0]
    for _ in range(256):
        sizes.append(layer.store.tail_slots)
        feed(cache, keys[:, :, :1], values[:, :, :1])
        spare = layer.store.rows.exact[:, : layer.store.tail_slots - (layer.length - layer.packed)]
        assert spare.shape[1] <= 16 or spare.nbytes <= layer.store.pool.pages.nbytes / 64
    second_page = sizes[128:]
    assert sum(before != after for before, after in itertools.pairwise(second_page)) <= most_resizes


def test_another_batch_size_or_model_is_named():
    cache = filled(*torch.randn(2, 2, 2, 200, 64))
    for shape, layer, message in [
        ((3, 2, 1, 64), 0, "holds batch size 2, but was given batch size 3"),
        ((2, 4, 1, 64), 0, "KV head count 2, but was given KV head count 4"),
        ((2, 2, 1, 32), 0, "key size 64, but was given key size 32"),
        ((2, 2, 1, 64), 1, "model of 1 layers"),
    ]:
        with pytest.raises(ValueError, match=message):
            cache.update(torch.randn(shape), torch.randn(shape), layer)
    assert cache.get_seq_length() == 200


def rotated(tokens, base=1e6):
    half = tokens.shape[3] // 2
    angles = torch.arange(tokens.shape[2])[:, None] * base ** (-torch.arange(half) / half)
    turned = torch.complex(tokens[..., :half], tokens[..., half:]) * torch.polar(torch.ones(()), angles)
    return torch.cat([turned.real, turned.imag], 3)


def biased_error(pairs, heeded=1.0, **options):
    """Attention error with keys of norm 20 plus, in these rotary pairs, a constant of norm 600. Values add little."""
    torch.manual_seed(0)
    keys, values, queries = torch.randn(3, 1, 2, 1024, 128)
    bias = torch.zeros(128)
    bias[pairs] = 600 / max(1, len(pairs)) ** 0.5
    queries[..., [*pairs, *(pair + 64 for pair in pairs)]] *= heeded
    keys, queries = rotated(keys * 20 / 128**0.5 + bias), rotated(queries)
    cache = TurboQuantCache(llama_config(128), value_bits=8, **options)
    with warnings.catch_warnings(record=True, action="always") as caught:
        feed(cache, keys[:, :, :-64], values[:, :, :-64], queries[:, :, :-64])
    output = feed(cache, keys[:, :, -64:], values[:, :, -64:], queries[:, :, -64:])
    return relative_error(output, exact_attention(queries[:, :, -64:], keys, values)), [
        str(one.message) for one in caught
    ]


def test_a_huge_key_bias_is_harmless_or_gets_more_bits_or_is_reported(monkeypatch):
    monkeypatch.setattr("tq_hf.layers.reviewing.is_even", lambda share: False)  # so that all have the same split
    (plain, quiet), (slow, still_quiet) = biased_error([]), biased_error([60, 61, 62, 63])
    fast, told = biased_error([0, 1, 2, 3], key_bits=4)
    widened, nothing = biased_error([0, 1, 2, 3])
    ignored, _ = biased_error([0, 1, 2, 3], heeded=0.01)
    assert max(slow, ignored) < 1.2 * plain
    assert quiet == still_quiet == nothing == []
    assert "cannot hold layer 0" in told[0]
    assert widened < fast / 2


def test_a_row_with_large_keys_costs_its_neighbour_no_accuracy():
    (keys, values, queries), errors = torch.randn(3, 2, 2, 400, 64), []
    for factor in (1, 100):
        cache = TurboQuantCache(llama_config())
        feed(cache, keys * torch.tensor([1, factor])[:, None, None, None], values, queries)
        errors.append(relative_error(cache.layers[0].keys[0], keys[0]))
    assert errors[1] < errors[0]
