"""What a user removes is in no file, and does no harm afterwards."""

import os
import signal

import pytest
import torch
from safetensors.torch import load_file

from helpers import feed, llama_config, relative_error
from tq_hf import TurboQuantCache, VectorIndex
from tq_hf.files.replacing import replacing


def tensors_of(saveable, folder):
    saveable.save(folder / "file")
    return {name: tensor.clone() for name, tensor in load_file(folder / "file").items()}


def differing(first, second):
    return [name for name in first if not torch.equal(first[name], second[name])]


def attend(cache, tokens):
    keys, values = cache.update(tokens, tokens.flip(3), 0)
    torch.nn.functional.scaled_dot_product_attention(tokens, keys, values)


@pytest.mark.parametrize("max_cache_len", [None, 1000])
@pytest.mark.parametrize("recipe", ["adaptive", "paper", "paper-prod"])
@pytest.mark.parametrize(("shared", "secret"), [(20, 9), (2, 9), (260, 30), (256, 300)])
def test_a_file_does_not_depend_on_what_was_cropped(tmp_path, shared, secret, recipe, max_cache_len):
    document, files = torch.randn(2, 2, shared, 64), []
    for _ in range(2):
        cache = TurboQuantCache(llama_config(), recipe=recipe, max_cache_len=max_cache_len)
        attend(cache, document)
        attend(cache, torch.randn(2, 2, secret, 64))
        cache.crop(-secret)
        files.append(tensors_of(cache, tmp_path))
    assert differing(*files) == []


@pytest.mark.parametrize("max_cache_len", [None, 1000])
def test_a_crop_into_a_page_keeps_neither_its_codes_nor_its_mean(tmp_path, max_cache_len):
    keys, later = torch.randn(1, 2, 300, 64), torch.randn(1, 2, 300, 64)
    cache = TurboQuantCache(llama_config(), bits=8, max_cache_len=max_cache_len)
    for tokens in (keys, torch.randn(1, 2, 200, 64) + 20):
        feed(cache, tokens, tokens)
    cache.crop(-200)
    assert len(tensors_of(cache, tmp_path)["layers.0.pages"]) == 2
    feed(cache, later, later)
    assert relative_error(cache.layers[0].keys[:, :, 300:600], later) < 0.02


@pytest.mark.parametrize("recipe", ["adaptive", "paper"])
def test_a_fixed_cache_saves_nothing_from_before_a_reset(tmp_path, recipe):
    document, files = torch.randn(1, 2, 30, 64), []
    for _ in range(2):
        cache = TurboQuantCache(llama_config(), recipe=recipe, max_cache_len=1000)
        attend(cache, torch.randn(1, 2, 500, 64))
        cache.reset()
        attend(cache, document)
        files.append(tensors_of(cache, tmp_path))
    assert differing(*files) == []


@pytest.mark.parametrize("variant", ["rescaled", "mse", "prod"])
@pytest.mark.parametrize(("kept", "removed"), [(1, 1), (100, 3), (100, 500), (0, 200)])
def test_an_index_file_does_not_depend_on_what_was_removed(tmp_path, variant, kept, removed):
    vectors, files = torch.randn(kept, 32) + 1, []
    for _ in range(2):
        index = VectorIndex(32, variant=variant)
        index.add(vectors)
        index.add(torch.randn(removed, 32) + 3 * torch.randn(32))
        assert index.remove(range(kept, kept + removed)) == removed
        files.append(tensors_of(index, tmp_path))
    assert differing(*files) == []


def test_a_mean_does_not_give_away_one_of_its_vectors(tmp_path):
    vectors, index = torch.randn(64, 512) + 1, VectorIndex(512, metric="ip")
    index.add(vectors)
    index.remove([0])
    guess = 64 * tensors_of(index, tmp_path)["centres.centres"][1] - vectors[1:].sum(0)
    assert torch.cosine_similarity(guess - 1, vectors[0] - 1, 0) < 0.25


@pytest.mark.parametrize(("count", "is_together"), [(1, True), (1, False), (3000, False)])
def test_removed_outliers_do_no_harm(count, is_together):
    vectors, queries, outliers = torch.randn(400, 64) + 2, torch.randn(20, 64), torch.randn(count, 64) + 1e5
    errors = []
    for has_outliers in (False, True):
        index = VectorIndex(64, metric="ip")
        first = [vectors[:200], outliers] if has_outliers else [vectors[:200]]
        for part in [torch.cat(first)] if is_together else first:
            index.add(part)
        index.remove(range(200, 200 + count))
        index.add(vectors[200:], ids=range(200, 400))
        scores, ids = index.search(queries, 400)
        errors.append(relative_error(scores, (queries @ vectors.T).gather(1, ids)))
    assert errors[1] < 1.1 * errors[0]


def test_the_next_save_removes_what_a_killed_one_left_and_spares_a_live_one(tmp_path):
    def write_and_die():
        with replacing(tmp_path / "killed") as partial:
            partial.write_text("private")
            os.kill(os.getpid(), signal.SIGKILL)

    (tmp_path / ".tq-notes").mkdir()
    with replacing(tmp_path / "live") as partial:
        partial.write_text("whole")
        if not (child := os.fork()):
            write_and_die()
        assert os.WIFSIGNALED(os.waitpid(child, 0)[1])
        assert len(list(tmp_path.glob("*/partial"))) == 2
        VectorIndex(8).save(tmp_path / "index")
    assert sorted(path.name for path in tmp_path.rglob("*")) == [".tq-notes", "index", "live"]
    assert (tmp_path / "live").read_text() == "whole"


@pytest.mark.parametrize("max_cache_len", [None, 1000])
def test_a_file_has_no_mean_of_a_rejected_draft_and_saving_changes_nothing(tmp_path, max_cache_len):
    cache = TurboQuantCache(llama_config(), window=0, max_cache_len=max_cache_len)
    feed(cache, *torch.randn(2, 1, 2, 256, 64))
    cache.crop(-2)
    keys = cache.layers[0].keys
    assert len(tensors_of(cache, tmp_path)["layers.0.pages"]) == 1
    assert torch.equal(cache.layers[0].keys, keys)
    assert torch.equal(TurboQuantCache.load(tmp_path / "file", llama_config()).layers[0].keys, keys)
