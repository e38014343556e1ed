"""`decode` in each back end, and attention through it and SDPA."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from helpers import TRITON, exact_attention, feed, filled, relative_error
from stores import add, backend_named, held, make_store, ragged, uneven
from tq_kernels import operations, sdpa
from tq_kernels.calls import Attention, Part
from tq_kernels.format import KEYS, VALUES


@pytest.mark.parametrize("backend", ["torch", "numba", TRITON])
@pytest.mark.parametrize("recipe", ["adaptive", "paper-prod"])
def test_any_part_of_a_store_decodes_to_its_tokens(backend, recipe):
    store = make_store(backend, rows=3, dim=40, value_dim=24, head_bits=(8, 7, 8), recipe=recipe, sinks=3)
    lengths, given = {0: 40, 1: 200, 2: 330}, (uneven(1, 3, 570, 40), uneven(1, 3, 570, 24))
    add("torch", store, *given, spans=ragged(store, lengths))
    for side, heads, positions in [(KEYS, range(3), range(340)), (VALUES, range(1, 3), range(2, 270))]:
        decoded = backend_named(backend).decode(store, Part(side, range(1, 3), heads, positions)).cpu()
        assert decoded.is_contiguous()
        for actual, row, first in zip(decoded, (1, 2), (40, 240), strict=True):
            count = min(lengths[row], positions.stop) - positions.start
            original = given[side][0, heads.start : heads.stop].narrow(1, first + positions.start, count)
            assert 0 < relative_error(actual[:, :count], original) < 0.05
            assert torch.equal(actual[:, 0], original[:, 0])  # a sink
            assert not actual[:, count:].any()
            reference = held(store, row)[side][0, heads.start : heads.stop].narrow(1, positions.start, count)
            assert relative_error(actual[:, :count], reference) < 1e-5


@pytest.mark.parametrize(("batch", "queries"), [(2, 1), (1, 5), (2, 5)])
@pytest.mark.parametrize("mask_heads", [None, 1, 6])
def test_the_gpus_forms_of_grouped_sdpa_equal_the_plain_one(monkeypatch, batch, queries, mask_heads):
    monkeypatch.setattr(sdpa, "takes_groups", lambda *tensors: False)
    query, keys, values = torch.randn(batch, 6, queries, 8), torch.randn(batch, 2, 9, 8), torch.randn(batch, 2, 9, 4)
    mask = None if mask_heads is None else torch.randn(batch, mask_heads, queries, 9)
    output = sdpa.grouped_sdpa(query, keys, values, mask, scale=0.3)
    assert relative_error(output, exact_attention(query, keys, values, mask, 0.3)) < 1e-6


@pytest.mark.parametrize("lengths", [(), (330,)], ids=["lengths on the device", "known"])
def test_a_causal_turn_in_several_calls_of_sdpa(lengths):
    store, query = make_store("torch", dim=16, head_bits=(4, 4, 4)), torch.randn(1, 6, 150, 16)
    add("torch", store, *uneven(2, 1, 3, 330, 16))
    attention = Attention(0.2, causal=True, lookback=300, lengths=lengths)
    mask = torch.ones(150, 330, dtype=torch.bool).tril(180) & (torch.arange(330) >= 30)
    output = operations.attend(backend_named("torch"), store, query, attention)
    assert relative_error(output, exact_attention(query, *held(store), mask, 0.2)) < 1e-5


class BytesWritten(TorchDispatchMode):
    """By all but SDPA itself."""

    total = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        if isinstance(result, torch.Tensor) and not function.is_view and "empty" not in str(function):
            self.total += result.nbytes
        return result


def test_a_long_turn_writes_under_four_bytes_a_score(monkeypatch):
    cache = filled(*torch.randn(2, 1, 8, 4096, 128, dtype=torch.bfloat16))
    monkeypatch.setattr(cache.layers[0].backend, "most_fused_tokens", lambda: 32)  # as on a GPU
    query, keys, values = (torch.randn(1, heads, 512, 128, dtype=torch.bfloat16) for heads in (32, 8, 8))
    mask = torch.ones(512, 4608, dtype=torch.bool).tril(4096)
    with BytesWritten() as written:
        feed(cache, keys, values, query, mask)
    assert cache.describe().rows[0].attention == "chunked"
    assert 0 < written.total < 4 * 32 * 512 * 4608
