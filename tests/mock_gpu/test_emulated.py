"""The PTX that the real launcher starts, executed on the CPU and compared with the torch back end."""

import dataclasses
import re

import pytest
import torch

import scenarios
from emulator.launches import Emulator
from emulator.memory import Fault
from helpers import exact_attention, llama_config, relative_error, tiny_model
from stores import add, held, make_store, ragged, uneven
from tq_kernels import operations
from tq_kernels.calls import Attention
from tq_kernels.format import KEYS, VALUES
from tq_kernels.selection import select_backend

pytestmark = pytest.mark.slow
CPU = torch.device("cpu")


@pytest.fixture
def emulator():
    with Emulator() as running:
        yield running


@pytest.fixture
def model():
    return tiny_model(llama_config(32, heads=1, group=4, max_position_embeddings=1024))


@pytest.fixture
def unchecked(monkeypatch):
    """The self-check is most of a small test's time."""
    monkeypatch.setattr("tq_kernels.self_check._failure", lambda *trial, job: None)


@pytest.mark.parametrize(("capability", "max_cache_len"), [(80, 900), (75, None)])
def test_the_readme_and_a_second_turn(mock_gpu, emulator, model, monkeypatch, capability, max_cache_len):
    monkeypatch.setattr("tq_kernels.self_check._require_faster", lambda *timed: None)
    gpu = mock_gpu(capability, multiprocessors=1, execute=emulator)
    sizes = {"prompt": 200, "turn": 512, "new_tokens": 2, "max_cache_len": max_cache_len}
    actual, cache = scenarios.two_turns(model, **sizes)
    assert cache.describe().rows[0][1:4] == ("fused", "triton", 640)
    assert "attend" in {launch.kernel.name for launch in gpu.launches}
    assert relative_error(actual, scenarios.two_turns(model, **sizes, backend="torch")[0]) < 2e-3


@pytest.mark.parametrize(("capability", "bits"), [(80, 4), (90, 4), (90, 2.5), (80, 3), (100, 4), (75, 4)])
def test_every_kernel_in_llamas_shapes(mock_gpu, emulator, unchecked, monkeypatch, capability, bits):
    mock_gpu(capability, multiprocessors=2, execute=emulator)  # two programs fit each side's basis at once
    backend, real = select_backend("triton", CPU), (torch.arange(330) >= 3)[None]
    keys, values, query = (uneven(1, heads, 330, 128).bfloat16() for heads in (1, 1, 4))
    tested, reference = (
        make_store("torch", tail=330, dim=128, head_bits=(bits,), dtype=torch.bfloat16) for _ in range(2)
    )
    add("triton", tested, keys, values, query[:, :, -8:], real)
    add("torch", reference, keys, values, query[:, :, -8:], real)
    assert torch.equal(tested.rows.counts, reference.rows.counts)
    for side in (KEYS, VALUES):
        if bits == 4:
            assert relative_error(held(tested)[side], held(reference)[side]) < 0.01
        else:  # one tie in a trellis changes a token's whole path, so the codes are compared by their error
            errors = [relative_error(held(store)[side], (keys, values)[side]) for store in (tested, reference)]
            assert errors[0] == pytest.approx(errors[1], rel=0.01)
        assert relative_error(operations.read(backend, tested, side, 2, 330), held(tested)[side][:, :, 2:]) < 3e-3

    draft = torch.ones(3, 330, dtype=torch.bool).tril(327) & real
    for count, mask, unshared_splits in [
        (1, None, 64),
        (1, real, 0),
        (3, draft, 64),
        (2, torch.rand(2, 330) > 0.3, 64),
    ]:
        monkeypatch.setattr("tq_kernels.triton_backend.steps._MOST_UNSHARED_SPLITS", unshared_splits)
        own_query, mask = 0.3 * query[:, :, :count], None if mask is None else mask[None, None]
        output = operations.attend(backend, tested, own_query, Attention(0.09, mask))
        assert relative_error(output, exact_attention(own_query, *held(tested), mask, 0.09)) < 4e-3


def test_the_tiers_of_a_ragged_batch_run_in_one_launch(mock_gpu, emulator, unchecked):
    gpu = mock_gpu(multiprocessors=1, execute=emulator)
    store = make_store("torch", rows=2, head_bits=(2.5, 5, 2.5))
    add("torch", store, *uneven(2, 1, 3, 530, 32), spans=ragged(store, {1: 330, 0: 200}))
    query, spans = torch.randn(1, 6, 2, 32), ragged(store, {1: 1, 0: 1})
    output = operations.attend(select_backend("triton", CPU), store, query, Attention(0.2), spans)
    assert [launch.kernel.name for launch in gpu.launches] == ["fold", "attend", "finish"]
    for place, row in enumerate(spans.rows):
        expected = exact_attention(query[:, :, place, None], *held(store, row), scale=0.2)
        assert relative_error(output[:, :, place, None], expected) < 1e-3


@pytest.mark.parametrize(
    ("damage", "fault"),
    [
        (lambda launch: _with_ptx(launch, re.sub(r"bar\.sync\s+0;", "", launch.kernel.ptx)), "two warps race"),
        (lambda launch: launch._replace(parameters=(2, *launch.parameters[1:])), "outside every tensor"),
    ],
    ids=["no barriers", "a wild pointer"],
)
def test_the_emulator_notices_a_broken_kernel(mock_gpu, emulator, damage, fault):
    gpu, store = mock_gpu(multiprocessors=1), make_store("torch")
    operations.append(select_backend("torch", CPU), store, *uneven(2, 1, 1, 200, 32))
    scratch = torch.empty(1 << 16)  # outlives the launch
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "new_empty", lambda *sizes: scratch)
        add("triton", store, *uneven(2, 1, 1, 1, 32))
    with pytest.raises(Fault, match=fault):
        emulator(damage(gpu.launches[-1]))


def _with_ptx(launch, ptx):
    return launch._replace(kernel=dataclasses.replace(launch.kernel, ptx=ptx))
