"""The CPU's kernel for many queries, against float64 attention over the decoded cache."""

from unittest import mock

import pytest
import torch

from attending import build, check, one_width
from helpers import exact_attention, relative_error
from processors import in_floats, use_only
from stores import add, backend_named, held, make_store, ragged, uneven
from tq_kernels import operations
from tq_kernels.calls import Attention
from tq_kernels.format import PAGE
from tq_kernels.numba_backend import backend as numba_backend
from tq_kernels.numba_backend.attend import LONG_PAGES
from tq_kernels.numba_backend.instruction_sets import BY_NAME
from tq_kernels.numba_backend.tiles import GROUP_PAGES

LONG = LONG_PAGES * PAGE + 70
# What rounding the coords, queries and weights may add, where values have no mean to hide it.
IN_BYTES, IN_WORDS = 0.025, 0.001


@pytest.fixture(autouse=True)
def _runs_the_kernel(monkeypatch):
    run = mock.Mock(wraps=numba_backend.attend_chunk.run)
    monkeypatch.setattr(numba_backend.attend_chunk, "run", run)
    yield
    assert run.called


def attend(layer, query, attention):
    return operations.attend(backend_named("numba"), layer.store, query, attention)


@pytest.mark.parametrize("name", [name for name in BY_NAME if name != "avx2_bytes"])
def test_each_instruction_set(monkeypatch, name):
    use_only(monkeypatch, BY_NAME[name])
    tolerance = IN_BYTES if BY_NAME[name].per_word == 2 else IN_WORDS
    check("numba", build("numba", 64, LONG, value_mean=0.0), torch.randn(1, 2, 45, 64), tolerance=tolerance)


@pytest.mark.parametrize(("length", "tolerance"), [(333, 0.0), (LONG, IN_BYTES)])
@pytest.mark.parametrize(
    ("dim", "options"),
    [
        (128, {"bits": 2.5}),
        (26, {"value_dim": 10}),
        (256, {"sinks": 140}),
        (32, {"recipe": "paper", "bits": 3.5}),
        (32, {"recipe": "paper-prod", "bits": 3.5}),
        (32, {"gain": 1e-20}),
        (32, {"gain": 1e25}),
    ],
    ids=str,
)
def test_every_kind_of_page(dim, options, length, tolerance):
    layer, query = build("numba", dim, length, value_mean=0.0, **options), torch.randn(1, 3, 37, dim)
    check("numba", layer, query / options.get("gain", 1), scale=0.05, tolerance=tolerance)


def test_wide_levels_are_not_rounded_to_bytes_and_any_processor_has_floats(monkeypatch):
    query = torch.randn(1, 1, 70, 64)
    check("numba", build("numba", 64, LONG, value_mean=0.0, bits=8), query, tolerance=IN_WORDS)
    in_floats(monkeypatch)
    check("numba", build("numba", 64, LONG, value_mean=0.0), query)


def test_each_pages_means_count_when_the_peak_keeps_rising():
    length = (2 * GROUP_PAGES + 3) * PAGE + 70
    layer = build("numba", 32, length, bits=8)
    keys, values = (layer.store.pool.strip(side).mean for side in (0, 1))
    keys.copy_(torch.linspace(0, 2, len(keys)).view(-1, *[1] * (keys.dim() - 1)))
    values.normal_()
    check("numba", layer, torch.randn(1, 2, 45, 32) + 0.5, tolerance=IN_WORDS)


@pytest.mark.parametrize("width", [5, 8])
def test_no_sum_overflows_when_every_term_is_at_its_largest(width):
    layer = build("numba", 256, LONG, recipe=one_width(width, window=0, sinks=0))
    store = layer.store
    for side in (0, 1):
        store.pool.strip(side).codes.fill_(-1)
        store.pool.strip(side).scales.fill_(1.0)
        store.pool.strip(side).mean.zero_()
    store.pool.strip(0).scales[1] = 0.5
    ranked = store.pool.codebook.tables(store.plan.codec(0)).rotation.sum(0) / store.rows.stretch[0, 0, :256]
    query = ranked[store.rows.order[0, 0, :256].argsort()].expand(1, 1, 64, 256)
    check("numba", layer, query, scale=0.01, tolerance=IN_WORDS)


@pytest.mark.parametrize("additive", [False, True])
@pytest.mark.parametrize("threads", [1, 5])
def test_padded_rows_in_16_bits(monkeypatch, additive, threads):
    real, tokens = torch.arange(LONG) >= torch.tensor([[0], [431], [LONG - 20]]), 50
    layer = build("numba", 32, LONG, batch=3, heads=2, real=real, dtype=torch.bfloat16)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    monkeypatch.setattr(torch, "set_num_threads", lambda threads: None)
    mask = real[:, None, None] & torch.ones(tokens, LONG, dtype=torch.bool).tril(LONG - tokens)
    if additive:
        mask = torch.randn(3, 8, tokens, LONG).masked_fill(~mask, -torch.inf)
    output = check("numba", layer, torch.randn(3, tokens, 8, 32).transpose(1, 2).bfloat16(), mask, tolerance=0.01)
    assert not output[2, :, :30].any()


@pytest.mark.parametrize(("softcap", "has_sinks", "lookback"), [(2.0, False, 330), (0.0, True, 330), (2.0, True, 150)])
def test_soft_capping_sink_logits_and_a_sliding_window(softcap, has_sinks, lookback):
    layer, query = build("numba", 32, 330), torch.randn(1, 2, 40, 32)
    sinks = torch.tensor([5.0, -3]) if has_sinks else None
    logits = query.double() @ layer.keys[:, :, -lookback:].double().mT * 0.3
    logits = softcap * (logits / softcap).tanh() if softcap else logits
    logits = logits.masked_fill(~torch.ones(40, lookback, dtype=torch.bool).tril(lookback - 40), -torch.inf)
    if has_sinks:
        logits = torch.cat([logits, sinks.view(1, 2, 1, 1).expand(-1, -1, 40, -1)], 3)
    output = attend(layer, query, Attention(0.3, causal=True, lookback=lookback, softcap=softcap, sink_logits=sinks))
    assert relative_error(output, logits.softmax(3)[..., :lookback] @ layer.values[:, :, -lookback:].double()) < 1e-4


def test_a_ragged_batch_whose_heads_have_different_codecs():
    store = make_store("numba", rows=3, tail=600, head_bits=(2.5, 5, 2.5), value_dim=16)
    before, new = {2: 330, 0: 40}, {2: 300, 1: 70, 0: 1}
    add("torch", store, uneven(1, 3, 370, 32), uneven(1, 3, 370, 16), spans=ragged(store, before))
    query, spans = torch.randn(1, 6, 371, 32), ragged(store, new)
    operations.append(backend_named("numba"), store, uneven(1, 3, 371, 32), uneven(1, 3, 371, 16), spans)
    output = operations.attend(backend_named("numba"), store, query, Attention(0.2, causal=True), spans)
    for span in spans.spans:
        places, past = slice(span.first, span.first + span.tokens), before.get(span.row, 0)
        causal = torch.ones(span.tokens, past + span.tokens, dtype=torch.bool).tril(past)
        expected = exact_attention(query[:, :, places], *held(store, span.row), causal, 0.2)
        assert relative_error(output[:, :, places], expected) < 1e-4


@pytest.mark.parametrize("length", [128, LONG])
@pytest.mark.parametrize("side", ["query", "key", "value"])
def test_a_nan_reaches_the_output(side, length):
    layer, query = build("numba", 32, length, window=0, sinks=0), torch.randn(1, 1, 64, 32)
    if side == "query":
        query[..., 5] = torch.nan
    else:
        layer.store.pool.strip(int(side == "value")).scales[0, :, 50] = torch.nan
    assert attend(layer, query, Attention(0.2)).isnan().all()
