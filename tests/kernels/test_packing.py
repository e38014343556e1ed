"""`append` and `pack` in each back end: against the reference, and at the edges of a store."""

import pytest
import torch

from helpers import TRITON, exact_attention, relative_error
from stores import add, backend_named, held, make_store, ragged, uneven
from tq_hf.pages.rows import crop_rows
from tq_kernels import operations
from tq_kernels.calls import Attention, Spans
from tq_kernels.pool import Pool
from tq_kernels.store import Count, Store
from tq_kernels.torch_backend.scales import read_scales

KERNELS = ["numba", TRITON]
BACKENDS = ["torch", *KERNELS]


def assert_same_packing(store, reference, keys, start=0):
    for field in ("counts", "sink_positions", "order"):
        assert torch.equal(getattr(store.rows, field).cpu(), getattr(reference.rows, field))
    for field in ("stretch", "logit_variance"):
        assert torch.allclose(getattr(store.rows, field).cpu(), getattr(reference.rows, field), rtol=1e-3)
    # Rounding settles a few ties the other way, which is far less than the error of either.
    error = relative_error(held(reference)[0][:, :, start:], keys[:, :, start:])
    assert 0 < error < 0.5
    for actual, expected in zip(held(store), held(reference), strict=True):
        assert relative_error(actual, expected) < 0.1 * error


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("recipe", ["adaptive", "paper", "paper-prod"])
def test_padded_rows_packed_in_steps_equal_the_reference(backend, recipe):
    keys, values, query = uneven(2, 1, 340, 40), uneven(2, 1, 340, 24), uneven(2, 3, 340, 40)
    real = torch.arange(340) >= torch.tensor([[0], [131]])
    stores = {
        name: make_store(name, rows=2, tail=260, dim=40, value_dim=24, recipe=recipe) for name in (backend, "torch")
    }
    for name, store in stores.items():
        for part in (slice(0, 100), slice(100, 200), slice(200, 339), slice(339, 340)):
            add(name, store, keys[:, :, part], values[:, :, part], query[:, :, part], real[:, : part.stop])
    assert stores["torch"].count(Count.FITTED).all()
    assert_same_packing(stores[backend], stores["torch"], keys, start=131)  # padding need not decode to itself


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_a_long_prompt_is_shared_among_threads_or_programs(backend, dtype, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr(torch, "set_num_threads", lambda threads: None)
    if backend == "triton":
        monkeypatch.setattr("tq_kernels.triton_backend.steps._PACKERS_A_MULTIPROCESSOR", 6)
    keys, values, query = (uneven(1, 1, 600, 16).to(dtype) for _ in range(3))
    stores = {name: make_store(name, pages=4, tail=600, dim=16, sinks=6, dtype=dtype) for name in (backend, "torch")}
    for name, store in stores.items():
        add(name, store, keys, values, query)
    assert_same_packing(stores[backend], stores["torch"], keys)


@pytest.mark.parametrize("backend", BACKENDS)
def test_each_row_of_a_ragged_batch_is_packed_as_if_alone_and_each_head_by_its_codec(backend):
    lengths, store = {2: 200, 0: 30, 1: 330}, make_store(backend, rows=4, dim=16, head_bits=(2.5, 7))
    keys, values, query = (uneven(1, 2, 560, 16) for _ in range(3))
    spans = ragged(store, lengths)
    add(backend, store, keys, values, query, spans=spans)
    assert store.count(Count.PACKED).tolist() == [0, 256, 128, 0]
    for span in spans.spans:
        alone, places = make_store("torch", dim=16, head_bits=(2.5, 7)), slice(span.first, span.first + span.tokens)
        add("torch", alone, keys[:, :, places], values[:, :, places], query[:, :, places])
        assert relative_error(torch.stack(held(store, span.row)), torch.stack(held(alone))) < 0.01
    coarse, fine = (relative_error(held(store, 1)[0][:, head], keys[:, head, 230:]) for head in (0, 1))
    assert 0 < 8 * fine < coarse


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("lack", ["tail", "length", "table", "page"])
def test_a_row_without_room_writes_nothing_and_attends_as_nan(backend, lack):
    store = make_store(backend, rows=2, pages=1, tail=340 if lack == "tail" else 400, dim=16)
    if lack == "length":
        store = Store(store.pool, store.rows, store.policy._replace(max_length=340))
    if lack == "page":
        store.rows.page_table[0, 0] = len(store.pool.pages)
    tokens, pages = 200 if lack == "page" else 341, store.pool.pages.clone()
    add(backend, store, *torch.randn(2, 1, 1, tokens + 20, 16), spans=ragged(store, {0: tokens, 1: 20}))
    assert store.count(Count.OVERFLOWED).tolist() == [1, 0]
    assert torch.equal(store.pool.pages, pages)
    assert bool(store.rows.exact[0].any()) == (lack in ("table", "page"))
    output = operations.attend(backend_named(backend), store, torch.randn(2, 1, 1, 16).to(store.device), Attention(1.0))
    assert output[0].isnan().all()
    assert output[1].isfinite().all()


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_empty_row_attends_as_zeros(backend):
    store = make_store(backend, pages=0, dim=16)
    query = torch.randn(1, 1, 1, 16).to(store.device)
    assert not operations.attend(backend_named(backend), store, query, Attention(1.0)).any()


def test_what_a_kernel_could_not_read_is_refused():
    store, backend, query = make_store("numba"), backend_named("numba"), torch.randn(1, 2, 1, 32)
    wide = torch.zeros(4, 2 * store.plan.page_words, dtype=torch.int16)
    refusals = {
        "pages must be contiguous": lambda: Store(Pool(store.pool.codebook, wide[:, ::2]), store.rows, store.policy),
        "order must be torch.int16": lambda: Store(
            store.pool, store.rows._replace(order=store.rows.order.int()), store.policy
        ),
        r"query must be \[1, a multiple of 1, tokens, 32\]": lambda: operations.attend(
            backend, store, query[..., :16], Attention(1.0)
        ),
        "must be float32": lambda: operations.attend(backend, store, query.int(), Attention(1.0)),
        "A mask is boolean or additive": lambda: operations.attend(backend, store, query, Attention(1.0, query.long())),
        "the values": lambda: operations.append(backend, store, query[:, :1], query[:, :1, :, :8]),
        "name row 5": lambda: operations.append(backend, store, query[:, :1], query[:, :1], ragged(store, {5: 1})),
        "spans have 3 tokens": lambda: operations.attend(backend, store, query, Attention(1.0), ragged(store, {0: 3})),
        "distinct rows": lambda: Spans([1, 1], [2, 2], store.device),
    }
    for message, call in refusals.items():
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("backend", ["torch", "numba", TRITON])
def test_a_ring_keeps_its_newest_pages_and_never_codes_those_that_it_cannot_hold(backend):
    plain = make_store(backend, pages=2, tail=600, head_bits=(8,), window=8)
    store = Store(plain.pool, plain.rows, plain.policy._replace(is_ring=1))
    (keys, values), query = uneven(2, 1, 1, 660, 32), torch.randn(1, 2, 1, 32, device=store.device)
    for part in (slice(530), slice(530, None)):  # four pages are due at once, and then a fifth
        add(backend, store, keys[:, :, part], values[:, :, part])
    actual = [operations.read(backend_named(backend), store, side, 384, 660) for side in (0, 1)]
    assert 0 < relative_error(actual[0], keys[:, :, 384:]) < 0.03
    output = operations.attend(backend_named(backend), store, query, Attention(0.2, lookback=260, lengths=(660,)))
    assert relative_error(output, exact_attention(query, *(side[:, :, -260:] for side in actual), scale=0.2)) < 3e-3


@pytest.mark.parametrize("backend", ["torch", "numba", TRITON])
def test_scales_of_one_byte_keep_their_values_when_a_cropped_page_gets_larger_tokens(backend):
    store = make_store(backend, pages=1, dim=16, head_bits=(3.9,), window=0, sinks=1)
    keys, values = torch.randn(2, 1, 1, 128, 16) * torch.logspace(0, 0.5, 128)[:, None]
    add(backend, store, keys, values)
    assert store.pool.strip(0).scales.dtype == torch.uint8
    crop_rows(store, packed=128, kept=40)
    before = held(store)
    values[:, :, 90] = torch.nan
    add(backend, store, 9 * keys[:, :, 40:], 9 * values[:, :, 40:])
    after = [operations.read(backend_named(backend), store, side, 0, 128).cpu() for side in (0, 1)]
    for side in (0, 1):
        assert relative_error(after[side][:, :, :40], before[side]) < 1e-5
    assert relative_error(after[0][:, :, 40:], 9 * keys[:, :, 40:]) < 0.25
    assert after[1].isnan().any(3).flatten().nonzero().tolist() == [[90]]
    assert (read_scales(store.pool.strip(0))[store.rows.page_table[0, 0], 0] < 0).nonzero().tolist() == [
        [0]
    ]  # the sink
