"""Each back end against float64 attention over the decoded cache. Triton runs on a GPU, or else in its interpreter."""

from unittest import mock

import pytest
import torch

from attending import TOLERANCE, build, check, one_width
from helpers import TRITON, exact_attention, relative_error
from processors import without_bytes
from stores import add, backend_named, device_for, held, make_store, ragged, uneven
from tq_kernels import operations
from tq_kernels.calls import Attention
from tq_kernels.format import CURVES, TRELLIS_CURVES
from tq_kernels.numba_backend import backend as numba_backend

BACKENDS = ["torch", "numba", TRITON]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("recipe", "bits"), [("adaptive", 4), ("adaptive", 2.5), ("paper", 3.5), ("paper-prod", 3.5)], ids=str
)
@pytest.mark.parametrize(("dim", "length"), [(64, 333), (80, 257), (128, 321), (256, 193)])
def test_every_recipe_and_head_size(backend, recipe, bits, dim, length):
    check(backend, build(backend, dim, length, recipe=recipe, bits=bits), torch.randn(1, 3, 1, dim))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("width", "trellis"), [(width, False) for width in CURVES] + [(width, True) for width in TRELLIS_CURVES]
)
def test_every_width(backend, width, trellis):
    layer = build(backend, 16, 200, recipe=one_width(width, trellis=trellis))
    assert [codec.segments[0].width for codec in layer.store.plan.codecs] == [width]
    check(backend, layer, torch.randn(1, 1, 1, 16))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("length", [1, 127, 128, 129])
def test_partial_pages_without_a_tail(backend, length):
    check(backend, build(backend, 32, length, recipe="paper", bits=8), torch.randn(1, 2, 1, 32))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("additive", [False, True])
def test_padded_rows_verify_a_draft(backend, additive):
    length, draft = 330, 5
    real = torch.arange(length) >= torch.tensor([[0], [131]])
    layer = build(backend, 32, length, batch=2, heads=2, value_dim=48, real=real)
    assert layer.store.rows.sink_positions.tolist() == [[0, 1, 2, 3], [131, 132, 133, 134]]
    mask = real[:, None, None] & torch.ones(draft, length, dtype=torch.bool).tril(length - draft)
    if additive:
        mask = torch.randn(2, 4, draft, length).masked_fill(~mask, torch.finfo(torch.float32).min)
    check(backend, layer, torch.randn(2, draft, 4, 32).transpose(1, 2), mask)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_mask_can_hide_the_sinks_or_everything(backend):
    mask = torch.arange(200) >= torch.tensor([[2], [150], [200]])
    output = check(backend, build(backend, 32, 200), torch.randn(1, 1, 3, 32), mask)
    assert not output[0, 0, 2].any()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(backend, dtype):
    layer = build(backend, 64, 300, dtype=dtype)
    check(backend, layer, torch.randn(1, 4, 1, 64, dtype=dtype), tolerance=2 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("gain", [1e-20, 1e25])
def test_the_whole_range_of_bfloat16(backend, gain):
    check(backend, build(backend, 32, 300, gain=gain), torch.randn(1, 2, 1, 32) / gain)


@pytest.mark.parametrize("backend", BACKENDS)
def test_long_context_with_several_pages_a_split(backend, monkeypatch):
    without_bytes(monkeypatch)
    check(backend, build(backend, 16, 2500, window=0, sinks=40), 3 * torch.randn(1, 2, 1, 16))


@pytest.mark.parametrize(("length", "threads"), [(2500, 1), (8500, 5)])
def test_numba_splits_only_a_long_context_among_threads(length, threads, monkeypatch):
    without_bytes(monkeypatch)
    layer, run = build("numba", 64, length), mock.Mock(wraps=numba_backend.attend.run)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 5)
    monkeypatch.setattr(torch, "set_num_threads", lambda threads: None)
    monkeypatch.setattr(numba_backend.attend, "run", run)
    check("numba", layer, torch.randn(1, 4, 1, 64), torch.rand(1, length) > 0.3)
    run.assert_called_once_with(mock.ANY, threads)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("side", ["query", "key", "value"])
def test_a_nan_in_the_pages_or_the_query_reaches_the_output(backend, side):
    layer, query = build(backend, 32, 128, window=0, sinks=0), torch.randn(1, 2, 1, 32, device=device_for(backend))
    if side == "query":
        query[..., 5] = torch.nan
    else:
        layer.store.pool.strip(int(side == "value")).scales[0, :, 50] = torch.nan
    assert operations.attend(backend_named(backend), layer.store, query, Attention(0.2)).isnan().all()


@pytest.mark.parametrize("backend", BACKENDS)
def test_one_store_follows_every_change_from_step_to_step(backend):
    layer, query = build(backend, 32, 200), torch.randn(1, 4, 1, 64)
    check(backend, layer, query[..., :32])
    check(backend, layer, query[..., 32:])
    check(backend, layer, query[..., 32:], scale=0.3)
    check(backend, layer, query[..., 32:].contiguous(), scale=0.3)
    check(backend, layer, query[..., ::2], scale=0.3)
    for _ in range(2):
        check(backend, layer, query[..., :32], torch.rand(1, 200) > 0.5, scale=0.3)
    check(backend, layer, query[..., :32], scale=0.3)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("queries", [1, 2, 7])
def test_any_number_of_queries_a_head(backend, queries):
    check(backend, build(backend, 32, 330), torch.randn(1, queries, 1, 32))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_ragged_batch_whose_heads_have_different_codecs(backend):
    store = make_store(backend, rows=4, head_bits=(2.5, 5, 2.5), value_dim=16)
    before, new = {2: 330, 0: 40, 3: 200}, {3: 1, 2: 5, 1: 3, 0: 1}
    add("torch", store, uneven(1, 3, 570, 32), uneven(1, 3, 570, 16), spans=ragged(store, before))
    keys, values, query = (
        one.to(store.device) for one in (uneven(1, 3, 10, 32), uneven(1, 3, 10, 16), torch.randn(1, 6, 10, 32))
    )
    spans = ragged(store, new)
    operations.append(backend_named(backend), store, keys, values, spans)
    output = operations.attend(backend_named(backend), store, query, Attention(0.2, causal=True), spans)
    for span in spans.spans:
        places, length = slice(span.first, span.first + span.tokens), before.get(span.row, 0) + span.tokens
        assert torch.equal(held(store, span.row)[0][:, :, -span.tokens :], keys[:, :, places])
        causal = torch.ones(span.tokens, length, dtype=torch.bool, device=store.device).tril(length - span.tokens)
        expected = exact_attention(query[:, :, places], *held(store, span.row), causal, 0.2)
        assert relative_error(output[:, :, places], expected) < TOLERANCE[backend]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("lookback", [30, 150, 328])
def test_a_sliding_window_with_a_mask_of_its_size(backend, lookback):
    layer, query = build(backend, 32, 330), torch.randn(1, 2, 1, 32, device=device_for(backend))
    keys, values = layer.keys[:, :, -lookback:], layer.values[:, :, -lookback:]
    mask = torch.rand(1, 1, 1, lookback, device=query.device) > 0.3
    for attention in (Attention(0.2, lookback=lookback), Attention(0.2, mask, mask_start=330 - lookback)):
        output = operations.attend(backend_named(backend), layer.store, query, attention)
        assert relative_error(output, exact_attention(query, keys, values, attention.mask, 0.2)) < TOLERANCE[backend]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("softcap", "has_sinks"), [(2.0, False), (0.0, True), (2.0, True)])
def test_soft_capping_and_sink_logits(backend, softcap, has_sinks):
    layer, device = build(backend, 32, 330, heads=2), device_for(backend)
    query, mask = torch.randn(1, 4, 1, 32, device=device), torch.rand(1, 1, 1, 330, device=device) > 0.3
    sinks = torch.tensor([5.0, -3, 7, 0], device=device) if has_sinks else None
    keys, values = (side.double().repeat_interleave(2, 1) for side in (layer.keys, layer.values))
    logits = query.double() @ keys.mT * 0.3
    logits = (softcap * (logits / softcap).tanh() if softcap else logits).masked_fill(~mask, -torch.inf)
    if has_sinks:
        logits = torch.cat([logits, sinks.view(1, 4, 1, 1)], 3)
    attention = Attention(0.3, mask, softcap=softcap, sink_logits=sinks)
    output = operations.attend(backend_named(backend), layer.store, query, attention)
    assert relative_error(output, logits.softmax(3)[..., :330] @ values) < TOLERANCE[backend]


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_long_turn_is_decoded_in_chunks(backend):
    layer = build(backend, 32, 330, heads=2)
    tokens = 3 * backend_named(backend).most_fused_tokens() + 4
    query = torch.randn(1, 4, tokens, 32)
    assert operations.is_long(backend_named(backend), layer.store, query)
    check(backend, layer, query, torch.ones(tokens, 330, dtype=torch.bool).tril(230))
