"""A refused call leaves every layer as it was, and every operation reaches every kind of layer."""

import pytest
import torch

from families import tiny_family
from helpers import feed, llama_config, relative_error, using
from tq_hf import TurboQuantCache

KINDS = {"gemma3": {}, "qwen3-next": {}, "llama": {"skip_layers": [0]}}


@pytest.fixture(params=KINDS)
def family(request):
    with torch.no_grad():
        yield request.param


def tokens(count, rows=1):
    return torch.randint(1, 128, (rows, count), generator=torch.Generator().manual_seed(count))


def started(model, family, count, rows=1, **options):
    cache = TurboQuantCache(model.config, **KINDS[family], **options)
    if count:
        model(tokens(count, rows), **using(cache))
    return cache


def assert_alike(model, cache, other, rows=1):
    assert relative_error(*(model(tokens(1, rows), **using(used)).logits for used in (cache, other))) < 1e-5


@pytest.mark.parametrize("held", [0, 50])
def test_a_prompt_that_does_not_fit(family, held):
    model = tiny_family(family)
    refused, clean = (started(model, family, held, max_cache_len=300) for _ in range(2))
    with pytest.raises(ValueError, match=f"max_cache_len=300 and holds {held} tokens"):
        model(tokens(301), **using(refused))
    assert_alike(model, refused, clean)


@pytest.mark.parametrize("max_cache_len", [None, 300])
@pytest.mark.parametrize("kind", ["gemma3", "llama"])
def test_another_batch_size_or_a_bad_index(kind, max_cache_len):
    model = tiny_family(kind)
    with torch.no_grad():
        refused, clean = (started(model, kind, 50, max_cache_len=max_cache_len) for _ in range(2))
        with pytest.raises(ValueError, match="holds batch size 1, but was given batch size 2"):
            model(tokens(3, rows=2), **using(refused))
        with pytest.raises(IndexError):
            refused.reorder_cache(torch.tensor([0, 1]))
        assert_alike(model, refused, clean)


@pytest.mark.parametrize("max_cache_len", [None, 300])
def test_a_crop_behind_a_sliding_window(max_cache_len):
    model = tiny_family("gemma3", layer_types=["full_attention", "sliding_attention"])
    with torch.no_grad():
        refused, clean = (started(model, "gemma3", 50, max_cache_len=max_cache_len) for _ in range(2))
        with pytest.raises((RuntimeError, ValueError), match="window"):
            refused.crop(-5)
        assert_alike(model, refused, clean)


def test_a_fixed_cache_crops_its_skipped_layers():
    model = tiny_family("llama")
    with torch.no_grad():
        cropped, short = (started(model, "llama", 50, max_cache_len=300) for _ in range(2))
        model(tokens(9), **using(cropped))
        cropped.crop(-9)
        assert_alike(model, cropped, short)


@pytest.mark.parametrize("max_cache_len", [None, 300])
def test_forks_and_a_reset_for_another_batch_size(family, max_cache_len):
    model = tiny_family(family)
    cache, single = (started(model, family, 200, max_cache_len=max_cache_len) for _ in range(2))
    cache.batch_repeat_interleave(3)
    model(tokens(1).expand(3, 1), **using(cache))
    model(tokens(1), **using(single))
    cache.batch_select_indices([2])
    assert_alike(model, cache, single)
    cache.reset()
    model(tokens(50, rows=2), **using(cache))
    assert_alike(model, cache, started(model, family, 50, rows=2, max_cache_len=max_cache_len), rows=2)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_fixed_cache_warns_of_noise_when_it_first_packs_while_decoding(is_compiled):
    cache, new = TurboQuantCache(llama_config(), key_bits=2, max_cache_len=300), 9 * torch.randn(3, 1, 2, 1, 64)
    feed(cache, *9 * torch.randn(3, 1, 2, 190, 64))
    step = torch.compile(lambda: feed(cache, *new), backend="eager") if is_compiled else lambda: feed(cache, *new)
    with pytest.warns(UserWarning, match="cannot hold layer 0"):
        for _ in range(4):
            cache.get_mask_sizes(1, 0)  # as a model does
            step()
