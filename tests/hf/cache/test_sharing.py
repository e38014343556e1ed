"""Rows of one cache that hold the same pages."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import FIXTURES, feed, filled, llama_config, relative_error, tiny_model, using, waves
from tq_hf import TurboQuantCache

SIZES = pytest.mark.parametrize("max_cache_len", [None, 16200], ids=["growing", "fixed"])


@pytest.mark.parametrize(("max_cache_len", "dtype"), [(None, torch.float32), (16200, torch.bfloat16)], ids=str)
def test_eight_forks_hold_little_more_than_one_and_give_it_back(max_cache_len, dtype, tmp_path):
    cache = filled(*torch.randn(2, 1, 2, 16000, 64, dtype=dtype), max_cache_len=max_cache_len)
    one = cache.nbytes
    cache.batch_repeat_interleave(8)
    assert cache.nbytes < 1.6 * one
    cache.save(tmp_path / "forks")
    loaded = TurboQuantCache.load(tmp_path / "forks", llama_config())
    assert max(loaded.nbytes, (tmp_path / "forks").stat().st_size) < 1.6 * one
    assert torch.equal(loaded.layers[0].keys, cache.layers[0].keys)
    cache.batch_select_indices([5])
    assert cache.nbytes < 1.05 * one


def test_four_beams_hold_little_more_than_one():
    model, tokens = tiny_model(llama_config(max_position_embeddings=8192)), torch.randint(1, 128, (1, 4000))
    one, beams = (TurboQuantCache(model.config) for _ in range(2))
    model.generate(tokens, max_new_tokens=3, **using(one))
    model.generate(tokens, max_new_tokens=3, num_beams=4, **using(beams))
    pages = [len(cache.layers[0].store.pool.pages) for cache in (one, beams)]
    assert pages == [30, 30]


@SIZES
def test_a_reorder_copies_no_page(max_cache_len):
    cache = filled(*torch.randn(2, 3, 1, 2000, 16), max_cache_len=max_cache_len)
    pages, before = cache.layers[0].store.pool.pages, cache.layers[0].keys
    contents = pages.clone()
    cache.reorder_cache(torch.tensor([2, 0, 1]))
    assert cache.layers[0].store.pool.pages is pages
    assert torch.equal(pages, contents)
    assert torch.equal(cache.layers[0].keys, before[[2, 0, 1]])


OPERATIONS = st.one_of(
    st.tuples(st.just("feed"), st.sampled_from([1, 7, 130, 260])),
    st.tuples(st.just("select"), st.lists(st.integers(0, 9), min_size=1, max_size=4)),
    st.tuples(st.just("crop"), st.sampled_from([1, 70, 150])),
    st.tuples(st.just("copy"), st.none()),
)


@pytest.mark.parametrize("options", [{}, {"recipe": "paper"}, {"max_cache_len": 3000}], ids=str)
@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.lists(OPERATIONS, min_size=4, max_size=10))
def test_each_row_holds_what_a_cache_of_its_own_would(options, operations):
    torch.manual_seed(0)
    prompt = torch.randn(3, 1, 1, 330, 16)
    shared = TurboQuantCache(llama_config(16, heads=1), **options)
    feed(shared, *prompt[:2], prompt[2, :, :, -1:])
    alone = [copy.deepcopy(shared)]
    for name, argument in [("select", [0, 0, 0]), *operations]:
        if name == "feed":
            keys, values, query = torch.randn(3, len(alone), 1, argument, 16)
            feed(shared, keys, values, query)
            for row, cache in enumerate(alone):
                feed(cache, keys[row, None], values[row, None], query[row, None])
        elif name == "select":
            rows = [row % len(alone) for row in argument]
            shared.batch_select_indices(rows)
            alone = [copy.deepcopy(alone[row]) for row in rows]
        elif name == "crop":
            for cache in (shared, *alone):
                cache.crop(-argument)
        else:
            shared = copy.deepcopy(shared)
        if shared.get_seq_length():
            for side in ("keys", "values"):
                expected = torch.cat([getattr(cache.layers[0], side) for cache in alone])
                assert relative_error(getattr(shared.layers[0], side), expected) < 1e-5
    shared.crop(-int(shared.get_seq_length()))
    held = shared.layers[0].ledger.holders()
    assert held.max(initial=0) == ("max_cache_len" in options)  # a fixed cache has reserved each row's own


def test_an_earlier_update_keeps_its_tokens_when_its_pages_are_let_go():
    cache, (keys, values) = filled(*torch.randn(2, 2, 1, 2000, 16)), torch.randn(2, 2, 1, 300, 16)
    feed(cache, keys, values)
    earlier, _ = cache.update(keys[:, :, :1], values[:, :, :1], 0)
    expected = copy.deepcopy(cache).layers[0].keys
    feed(cache, keys[:, :, :1], values[:, :, :1])
    cache.crop(-200)
    feed(cache, values, keys)
    assert torch.equal(earlier + 0, expected)


def test_a_version_4_file_with_shared_pages_opens():
    cache = TurboQuantCache.load(FIXTURES / "cache-v4-shared.safetensors", llama_config(16, heads=1))
    assert cache.layers[0].ledger.holders().tolist() == [2, 1, 1]
    expected = torch.cat([waves(1, 1, 200, 16).expand(2, -1, -1, -1), waves(2, 1, 130, 16)], 2)
    assert 0 < relative_error(cache.layers[0].keys[:, :, :200], expected[:, :, :200]) < 0.15
    assert torch.equal(cache.layers[0].keys[:, :, 256:], expected[:, :, 256:].half())
