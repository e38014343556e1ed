"""The self-check, and what runs when a back end's kernels fail it. tests/mock_gpu has the GPU's own cases."""

import importlib.util
import subprocess

import pytest
import torch

from helpers import feed, filled, llama_config, relative_error
from tq_hf import TurboQuantCache, VectorIndex
from tq_kernels import selection, self_check
from tq_kernels.libraries import private_part
from tq_kernels.numba_backend.backend import NumbaBackend
from tq_kernels.once import Once, once
from tq_kernels.store import Count


@pytest.fixture(autouse=True)
def _nothing_checked_or_said(monkeypatch):
    warn_once = once(self_check.warn_once.__wrapped__)
    monkeypatch.setattr(self_check, "_failures", Once())
    monkeypatch.setattr(self_check, "warn_once", warn_once)
    monkeypatch.setattr(selection, "warn_once", warn_once)
    monkeypatch.setattr(selection.select_backend("numba", torch.device("cpu")), "unfused_plans", set())


def spoil(monkeypatch, name, change):
    method = getattr(NumbaBackend, name)
    monkeypatch.setattr(NumbaBackend, name, lambda *arguments: change(method(*arguments)))


def fail_with(error):
    def fail(result):
        raise error

    return fail


def used_twice(warning):
    """The layer of a cache that warned once, and still gave the right result."""
    prompt, new = torch.randn(2, 1, 2, 200, 32), torch.randn(3, 1, 2, 1, 32)
    with pytest.warns(UserWarning, match=f"{warning}.*several times as long") as said:
        cache, _ = filled(*prompt), filled(*prompt, bits=3)
    assert len(said) == 1
    assert relative_error(feed(cache, *new), feed(filled(*prompt, backend="torch"), *new)) < 1e-3
    return cache.describe().rows[0]


@pytest.mark.parametrize(
    ("operation", "change", "cause"),
    [
        ("packer", lambda run: lambda store, *rest: (run(store, *rest), store.pool.pages.zero_()), "packing is off"),
        ("decode", torch.zeros_like, "decoding is off by 1 "),
        ("appender", fail_with(RuntimeError("ptxas gave up")), r"RuntimeError: ptxas gave up\)"),
        ("appender", fail_with(subprocess.CalledProcessError(1, "gcc")), "gcc.*python3-dev"),
    ],
)
def test_kernels_that_cannot_store_give_way_to_torch_with_the_true_cause(monkeypatch, operation, change, cause):
    spoil(monkeypatch, operation, change)
    assert used_twice(cause).backend == "torch"
    with pytest.raises(RuntimeError, match=f"backend='numba' fails.*{cause}"):
        filled(*torch.randn(2, 1, 2, 200, 32), backend="numba")


def test_wrong_attention_gives_way_to_sdpa_and_the_other_kernels_stay(monkeypatch):
    spoil(monkeypatch, "attender", lambda run: lambda *arguments: 1.1 * run(*arguments))
    layer = used_twice("attention is off by 0.1 ")
    assert (layer.attention, layer.backend) == ("chunked", "numba")


def test_a_long_prompt_has_the_loops_for_a_long_history_checked(monkeypatch):
    def wrong_when_long(run):
        return lambda store, *rest: run(store, *rest) * (1.1 if store.count(Count.PACKED) >= 1024 else 1)

    spoil(monkeypatch, "attender", wrong_when_long)
    filled(*torch.randn(2, 1, 2, 200, 32))
    with pytest.warns(UserWarning, match="attention is off by 0.1 "):
        filled(*torch.randn(2, 1, 2, 1100, 32))


def test_a_cache_with_room_for_long_rows_has_the_loops_for_short_ones_checked_too(monkeypatch):
    def wrong_when_short(run):
        return lambda store, *rest: run(store, *rest) * (1.1 if store.count(Count.PACKED) < 1024 else 1)

    spoil(monkeypatch, "attender", wrong_when_short)
    with pytest.warns(UserWarning, match="attention is off by 0.1 "):
        filled(*torch.randn(2, 1, 2, 200, 32), max_cache_len=2000)


@pytest.mark.parametrize(
    ("kernels", "cause"), [({}, "no kernels for this kind of device"), ({"cpu": "numba"}, "numba package is not")]
)
def test_a_device_without_kernels_says_what_runs(monkeypatch, kernels, cause):
    monkeypatch.setattr(selection, "KERNELS_BY_DEVICE", kernels)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert used_twice(f"{cause}.*torch back end decodes").backend == "torch"


def test_running_out_of_memory_is_not_held_against_the_kernels(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        spoil(patch, "appender", fail_with(torch.OutOfMemoryError()))
        filled(*torch.randn(2, 1, 2, 200, 32))
    assert filled(*torch.randn(2, 1, 2, 200, 32)).describe().rows[0].backend == "numba"


def test_the_check_draws_none_of_the_users_random_numbers():
    tokens, state = torch.ones(3, 1, 2, 1, 32), torch.get_rng_state()
    feed(TurboQuantCache(llama_config(32)), *tokens)
    assert len(self_check._failures) == 2
    assert torch.equal(torch.get_rng_state(), state)


def test_an_index_steps_down_too(monkeypatch):
    spoil(monkeypatch, "score", torch.neg)
    index, vectors = VectorIndex(32), torch.randn(300, 32)
    with pytest.warns(UserWarning, match="VectorIndex uses plain torch.*scoring is off"):
        index.add(vectors)
    assert int(index.search(vectors[7], 1)[1]) == 7


def test_a_missing_private_part_names_the_librarys_version():
    with pytest.raises(ImportError, match=f"torch._C:gone, which torch {torch.__version__.partition('+')[0]}"):
        private_part("torch._C:gone")
