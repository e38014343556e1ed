"""What a user removes is in no file, and does no harm afterwards."""

import errno
import os
import signal
from unittest import mock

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


@pytest.mark.parametrize("max_cache_len", [None, 1000])
@pytest.mark.parametrize("cropped", [10, 300])
def test_a_basis_that_has_seen_cropped_tokens_is_not_saved(tmp_path, cropped, max_cache_len):
    tokens, cache = torch.randn(1, 2, 700, 64), TurboQuantCache(llama_config(), max_cache_len=max_cache_len)
    tokens[:, :, -10:, 7] *= 100
    attend(cache, tokens)
    cache.crop(-cropped)
    assert cache.layers[0].store.rows.order[0, 0, 0] == 7
    first, second = (tensors_of(cache, tmp_path) for _ in range(2))
    assert {"layers.0.order", "layers.0.stretch"} <= set(differing(first, second))  # so no guess gives the same file
    assert float(first["layers.0.stretch"].max()) < 1.3
    loaded = TurboQuantCache.load(tmp_path / "file", llama_config())
    assert relative_error(loaded.layers[0].keys, cache.layers[0].keys) < 0.15
    assert differing(second, tensors_of(loaded, tmp_path)) == []


@pytest.mark.parametrize("shift", [0.0, 1.0])
def test_an_index_saves_no_mean_of_vectors_that_are_all_removed(tmp_path, shift):
    secret, index = torch.randn(64), VectorIndex(64, metric="ip")
    vectors, queries = torch.randn(1100, 64) + shift * torch.randn(64), torch.randn(9, 64)
    index.add(torch.randn(2000, 64) + secret)
    index.add(vectors)
    assert torch.cosine_similarity(tensors_of(index, tmp_path)["centres.centres"], secret[None]).max() > 0.9
    index.remove(range(2000))
    assert torch.cosine_similarity(tensors_of(index, tmp_path)["centres.centres"], secret[None]).max() < 0.4
    scores, ids = index.search(queries, 1100)
    assert relative_error(scores, (queries @ vectors.T).gather(1, ids - 2000)) < 0.25


def test_saving_codes_no_vector_again_while_its_mean_has_its_vectors(tmp_path):
    index, queries = VectorIndex(64, metric="ip"), torch.randn(9, 64)
    for count in (500, 100, 1000, 300):
        index.add(torch.randn(count, 64) + torch.randn(64))
    index.remove(range(0, 1900, 2))
    scores, _ = index.search(queries, 900)
    index.save(tmp_path / "file")
    assert torch.equal(index.search(queries, 900)[0], scores)


@pytest.mark.parametrize("call", ["os.chmod", "fcntl.flock"])
def test_a_share_needs_neither_modes_nor_locks(tmp_path, call):
    with mock.patch(call, side_effect=OSError(errno.ENOLCK, "not here")):
        VectorIndex(8).save(tmp_path / "index")
    assert ([path.name for path in tmp_path.iterdir()], VectorIndex.load(tmp_path / "index").dim) == (["index"], 8)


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
    cache.activate_past_recording()
    cache.crop(-2)
    keys = cache.layers[0].keys
    assert len(tensors_of(cache, tmp_path)["layers.0.pages"]) == 1
    assert torch.equal(cache.layers[0].keys, keys)
    assert torch.equal(TurboQuantCache.load(tmp_path / "file", llama_config()).layers[0].keys, keys)
