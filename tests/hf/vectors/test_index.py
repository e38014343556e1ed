import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from helpers import FIXTURES, filled, relative_error, waves
from tq_hf import VectorIndex

VARIANTS = ["rescaled", "mse", "prod"]


def cosines(queries, vectors):
    return torch.nn.functional.normalize(queries, dim=1) @ torch.nn.functional.normalize(vectors, dim=1).T


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(("metric", "dim"), [("cosine", 64), ("ip", 77)])
@pytest.mark.parametrize("query_count", [3, 600])  # the fused kernel, and several decoded blocks
def test_search_finds_the_exact_neighbours(device, variant, metric, dim, query_count):
    vectors, queries = torch.randn(5000, dim) * (0.5 + torch.rand(5000, 1)), torch.randn(query_count, dim)
    index = VectorIndex(dim, 8, metric=metric, variant=variant, device=device)
    for part in vectors.split(1777):
        index.add(part)
    scores, ids = index.search(queries, 5)
    exact = cosines(queries, vectors) if metric == "cosine" else queries @ vectors.T
    assert 0 < relative_error(scores, exact.gather(1, ids)) < 0.02
    assert (ids == exact.argmax(1, keepdim=True)).any(1).all()
    assert (scores.diff() <= 0).all()


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("bits", [1, 2, 4])
def test_bytes_are_near_the_codes_and_vectors_find_themselves(variant, bits):
    vectors, index = np.random.default_rng(0).standard_normal((20000, 128)), VectorIndex(128, bits, variant=variant)
    index.add(vectors)
    assert index.nbytes < 20000 * (128 * bits / 8 + 12) * 1.01 + 2 * 128 * 128 * 4 + 4096
    scores, ids = index.search(vectors[:20], 1)
    assert (type(scores), scores.dtype, ids.dtype) == (np.ndarray, np.float32, np.int64)
    assert ids[:, 0].tolist() == list(range(20))


@pytest.mark.parametrize("variant", VARIANTS)
def test_removal_changes_no_other_score(variant, tmp_path):
    vectors, query, index = torch.randn(1000, 32), torch.randn(32), VectorIndex(32, 3, variant=variant)

    def scores_by_id(one):
        scores, ids = one.search(query, len(one))
        return dict(zip(ids[0].tolist(), scores[0].tolist(), strict=True))

    index.add(vectors, ids=range(0, 10000, 10))
    before, size, gone = scores_by_id(index), index.nbytes, {*range(0, 9000, 20), 9990}
    assert index.remove(gone | {5}) == len(gone)
    assert scores_by_id(index) == {key: score for key, score in before.items() if key not in gone}
    assert index.nbytes < size
    index.save(tmp_path / "index")
    loaded = VectorIndex.load(tmp_path / "index")
    assert scores_by_id(loaded) == scores_by_id(index)
    loaded.add(query)
    assert loaded.search(query, 1)[1].item() == 9991  # a removed id is not handed out again


def test_missing_results_are_marked_as_in_faiss():
    index = VectorIndex(8)
    assert index.search(np.ones(8), 2)[1].tolist() == [[-1, -1]]
    index.add(np.ones((1, 8)), [7])
    scores, ids = index.search(np.ones((1, 8)), 3)
    assert ids.tolist() == [[7, -1, -1]]
    assert np.isneginf(scores[0, 1:]).all()


@pytest.mark.parametrize(
    ("vectors", "ids", "message"),
    [
        (np.ones((2, 9)), None, r"takes \[n, 8\]"),
        (np.array([[1.0] * 8, [np.nan] * 8]), None, "Row 1 of vectors holds a NaN"),
        (np.ones((2, 8)), [5, 1], "Duplicate id 1"),
        (np.ones((2, 8)), [5, 5], "Duplicate id 5"),
        (np.ones((2, 8)), [5], "2 vectors but 1 ids"),
        (np.ones((2, 8)), [5, -1], "ids must be from 0"),
        (np.ones((2, 8)), [5.5, 6], "integers"),
    ],
)
def test_bad_input_leaves_the_index_unchanged(vectors, ids, message):
    index = VectorIndex(8)
    index.add(np.eye(8)[:3])
    with pytest.raises(ValueError, match=message):
        index.add(vectors, ids)
    assert index.search(np.array([3, 2, 1, 0, 0, 0, 0, 0]), 4)[1].tolist() == [[0, 1, 2, -1]]


@pytest.mark.parametrize(("version", "mean"), [(1, 0.0), (2, 1.0), (3, 1.0), (4, 1.0), (5, 1.0)])
def test_released_files_open(version, mean):
    index, vectors = VectorIndex.load(FIXTURES / f"index-v{version}.safetensors"), waves(150, 16) + mean
    scores, ids = index.search(vectors[:5], 150)
    assert 0 < relative_error(scores, cosines(vectors[:5], vectors).gather(1, ids - 1000)) < 0.05


def test_a_cache_file_is_not_an_index(tmp_path):
    filled(*torch.randn(2, 1, 1, 10, 64)).save(tmp_path / "cache")
    with pytest.raises(ValueError, match="not a tq-hf index file"):
        VectorIndex.load(tmp_path / "cache")


def test_threads_share_an_index():
    vectors, index = torch.randn(400, 32), VectorIndex(32, 8)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: index.add(vectors[number], [number]), range(400)))
    assert copy.deepcopy(index).search(vectors, 1)[1].flatten().tolist() == list(range(400))


def test_checking_new_ids_does_not_read_the_old_ones(monkeypatch):
    ids, index = torch.randperm(3000), VectorIndex(8)
    index.add(torch.randn(2000, 8), ids[:2000])
    index.add(torch.randn(8), ids[2000:2001])
    with monkeypatch.context() as patch:
        patch.setattr(torch, "isin", None)
        index._ids[:2001] = -7
        for part in ids[2001:].split(37):
            index.add(torch.randn(len(part), 8), part)
        for taken in ids[::499]:
            with pytest.raises(ValueError, match=f"Duplicate id {taken}"):
                index.add(torch.randn(8), taken)
    assert len(index._known_ids.runs) < 8
    assert index.remove(ids[-1:]) == 1
    index.add(torch.randn(8), ids[-1:])


@pytest.mark.parametrize("batch", [3000, 7])
@pytest.mark.parametrize("bits", [2, 4])
def test_a_large_shared_mean_costs_no_recall(bits, batch, tmp_path):
    plain, recalls = torch.randn(3000, 128), []
    for vectors in (plain, plain + 2 * torch.randn(128)):  # unrelated ones then have a cosine of 0.8
        index = VectorIndex(128, bits)
        for part in vectors.split(batch):
            index.add(part)
        index.remove(range(1000, 1500))
        index.save(tmp_path / "index")
        found = VectorIndex.load(tmp_path / "index").search(vectors[1000:1500], 10)[1]
        exact = cosines(vectors[1000:1500], vectors).index_fill(1, torch.arange(1000, 1500), -1).topk(10).indices
        recalls.append(float((found[:, :, None] == exact[:, None]).any(2).float().mean()))
    assert recalls[1] > recalls[0] - 0.03
