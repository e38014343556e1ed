"""The CPU's attention loops for every instruction set. Those that this CPU lacks are emulated."""

import itertools

import pytest
import torch
from transformers import MistralConfig

from attending import build, check, one_width
from helpers import exact_attention, feed, relative_error
from processors import NATIVE, assembly, in_floats, use_only, without_bytes
from stores import add, backend_named, held, make_store, ragged
from tq_hf import TurboQuantCache, VectorIndex
from tq_hf.spec.tables import curved_segment
from tq_kernels import operations
from tq_kernels.calls import Attention
from tq_kernels.format import CURVES, PAGE, TRELLIS_CURVES
from tq_kernels.numba_backend import integer_loops, products
from tq_kernels.numba_backend.attend import LONG_PAGES
from tq_kernels.numba_backend.instruction_sets import AVX2_BYTES, AVX512_BYTES, BY_NAME

LONG = LONG_PAGES * PAGE
# Queries, levels and weights are each rounded in steps of a few hundredths of their usual size. Where values have no
# mean, that moves an output by about 1.5%. Quantizing the cache to 4 bits has already moved it by 20%.
BYTE_TOLERANCE = 0.025
WIDTHS = [(width, False) for width in CURVES if width <= 6] + [(width, True) for width in TRELLIS_CURVES]
needs_bytes = pytest.mark.skipif(not NATIVE or NATIVE[0].per_word == 1, reason="this CPU does not multiply in bytes")


@pytest.fixture(params=BY_NAME)
def tolerance(request, monkeypatch):
    use_only(monkeypatch, BY_NAME[request.param])
    return BYTE_TOLERANCE if BY_NAME[request.param].per_word == 2 else 0.0


def centred(dim, length=LONG + 70, **options):
    """A mean in the values, being added exactly, would hide the loops' errors."""
    return build("numba", dim, length, value_mean=0.0, **options)


def attended(layer, query, **options):
    return operations.attend(backend_named("numba"), layer.store, query, Attention(0.11, **options))


@pytest.mark.parametrize(("bits", "queries"), [(2.5, 1), (4, 4)])
def test_each_instruction_set(tolerance, bits, queries):
    check("numba", centred(128, bits=bits), torch.randn(1, queries, 1, 128), scale=0.05, tolerance=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize(("width", "trellis"), WIDTHS)
def test_each_instruction_set_at_every_width(tolerance, width, trellis):
    layer, queries = centred(32, recipe=one_width(width, trellis=trellis)), 2 + width % 2
    check("numba", layer, torch.randn(1, queries, 1, 32), tolerance=tolerance)


@needs_bytes
@pytest.mark.parametrize(("width", "trellis"), WIDTHS)
def test_a_long_history_at_every_width(width, trellis):
    layer, mask = centred(32, recipe=one_width(width, trellis=trellis)), torch.rand(1, LONG + 70) > 0.3
    check("numba", layer, torch.randn(1, 1, 1, 32), mask, tolerance=BYTE_TOLERANCE)


@pytest.mark.parametrize(
    ("name", "family", "cpu", "product"),
    [
        ("avx512_bytes", "x86_64", "icelake-server", "vpdpbusd"),
        ("avx512_vnni", "x86_64", "cascadelake", "vpdpwssds"),
        ("avx512", "x86_64", "skylake-avx512", "vpmaddwd"),
        ("avx2_bytes", "x86_64", "haswell", "vpmaddubsw"),
        ("avx2", "x86_64", "haswell", "vpmaddwd"),
        ("neon", "aarch64", "neoverse-n1", "smlal"),
    ],
)
def test_the_loops_compile_for_an_early_processor_that_gets_them(name, family, cpu, product):
    for loop in (integer_loops.add_scores, integer_loops.add_weighted):
        variant = products.variant_of(loop, curved_segment(32, 3, trellis=True), 1, name)
        assert product in assembly(variant, triple=f"{family}-linux-gnu", cpu=cpu)


@pytest.mark.parametrize(("bits", "size"), [(2, 1e-20), (4, 1e20)])
@pytest.mark.usefixtures("tolerance")
def test_an_index_scores_a_query_alone_as_it_does_in_a_batch(bits, size):
    index, queries = VectorIndex(96, bits, metric="ip"), size * torch.randn(8, 96)
    index.add(torch.randn(300, 96))
    alone, in_a_batch = index.search(queries[0], 300)[0][0], index.search(queries, 300)[0][0]
    assert relative_error(alone / size, in_a_batch / size) < 1e-4


def test_a_cpu_with_no_known_instruction_set_attends_in_floats(monkeypatch):
    in_floats(monkeypatch)
    layer, query = build("numba", 64, 333), torch.randn(1, 3, 1, 64)
    assert relative_error(attended(layer, query), exact_attention(query, layer.keys, layer.values, scale=0.11)) < 2e-6


@pytest.mark.parametrize(("bits", "queries"), [(2.5, 1), (4, 4)])
def test_avx2_and_avx512_round_to_the_same_bytes(bits, queries):
    query, outputs = torch.randn(1, queries, 1, 128), []
    for instructions in (AVX2_BYTES, AVX512_BYTES):
        with pytest.MonkeyPatch.context() as monkeypatch:
            use_only(monkeypatch, instructions)
            torch.manual_seed(1)
            outputs.append(attended(centred(128, bits=bits), query))
    assert relative_error(*outputs) < 1e-5


@needs_bytes
@pytest.mark.parametrize("room", [None, 4000], ids=["growing", "fixed"])
@pytest.mark.parametrize(
    ("length", "lookback", "in_bytes"), [(LONG - 1, 9999, False), (LONG, LONG - PAGE, False), (LONG, 9999, True)]
)
def test_bytes_begin_at_so_many_visible_pages_whatever_the_room(monkeypatch, room, length, lookback, in_bytes):
    def output():
        torch.manual_seed(1)
        layer = centred(128, length, window=0, max_cache_len=room)
        return attended(layer, torch.randn(1, 4, 1, 128), lookback=lookback)

    usual = output()
    without_bytes(monkeypatch)
    assert torch.equal(usual, output()) != in_bytes


@needs_bytes
@pytest.mark.parametrize("room", [None, 4000], ids=["growing", "fixed"])
def test_bytes_follow_a_ring_as_it_wraps(monkeypatch, room):
    sizes = {"head_dim": 128, "num_attention_heads": 4, "num_key_value_heads": 1, "num_hidden_layers": 1}
    config, (keys, values) = MistralConfig(**sizes, sliding_window=1300), torch.randn(2, 1, 1, 3100, 128)
    query = torch.randn(1, 4, 1, 128)

    def outputs():
        cache = TurboQuantCache(config, max_cache_len=room)
        for start, stop in itertools.pairwise([0, 1500, 2000, 2300, 3100]):
            feed(cache, keys[:, :, start:stop], values[:, :, start:stop], query)
            layer = cache.layers[0]
            assert layer.store.table_width * PAGE < 1500
            output = attended(layer, query, lookback=1299)
            yield output, exact_attention(query, layer.keys, layer.values, scale=0.11)

    in_bytes = list(outputs())
    without_bytes(monkeypatch)
    for (output, expected), (in_words, _) in zip(in_bytes, outputs(), strict=True):
        assert relative_error(in_words, expected) < 1e-4 < relative_error(output, expected) < BYTE_TOLERANCE


def test_long_padded_rows_verify_a_draft_in_several_splits(monkeypatch):
    length, draft = 2400, 3
    real = torch.arange(length) >= torch.tensor([[0], [700], [2100]])
    layer = centred(128, length, batch=3, real=real)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 5)
    monkeypatch.setattr(torch, "set_num_threads", lambda threads: None)
    mask = real[:, None, None] & torch.ones(draft, length, dtype=torch.bool).tril(length - draft)
    check("numba", layer, torch.randn(3, 4, draft, 128), mask, scale=0.05, tolerance=BYTE_TOLERANCE)


def test_a_short_request_beside_a_long_one_keeps_its_precision():
    store, lengths = make_store("numba", rows=2, pages=10, tail=1400, dim=128), {1: 1300, 0: 330}
    add("numba", store, *torch.randn(2, 1, 1, 1630, 128), spans=ragged(store, lengths))
    query, spans = torch.randn(1, 4, 2, 128), ragged(store, {0: 1, 1: 1})
    output = operations.attend(backend_named("numba"), store, query, Attention(0.05), spans)
    for row, tolerance in enumerate((1e-4, BYTE_TOLERANCE)):
        expected = exact_attention(query[:, :, row : row + 1], *held(store, row), scale=0.05)
        assert relative_error(output[:, :, row : row + 1], expected) < tolerance


def query_of_equal_coords(store):
    dim = store.key_dim
    ranked = store.pool.codebook.tables(store.plan.codec(0)).rotation.sum(0) / store.rows.stretch[0, 0, :dim]
    return ranked[store.rows.order[0, 0, :dim].argsort()].view(1, 1, 1, dim)


@pytest.mark.parametrize("width", [3, 5, 6])
def test_integer_sums_do_not_overflow_when_every_term_is_at_its_largest(tolerance, width):
    layer = build("numba", 256, LONG, recipe=one_width(width, window=0, sinks=0))
    store = layer.store
    for side in (0, 1):
        store.pool.strip(side).codes.fill_(-1)  # the top level everywhere
        store.pool.strip(side).scales.fill_(1.0)
        store.pool.strip(side).mean.zero_()
    store.pool.strip(0).codes[:, ::16] = 0  # but for some keys, so that the scores differ
    store.pool.strip(1).scales[:, :, ::16] = 0.5
    check("numba", layer, query_of_equal_coords(store), scale=0.01, tolerance=tolerance)


def test_scores_do_not_saturate_when_neighbouring_terms_are_at_their_largest(tolerance):
    layer = centred(256, LONG, recipe=one_width(3, window=0, sinks=0))
    keys = layer.store.pool.strip(0)
    keys.codes.fill_(-1)
    keys.scales.uniform_(0, 1)  # so that the weights depend on the size of the sums
    check("numba", layer, query_of_equal_coords(layer.store), scale=0.01, tolerance=tolerance)


@needs_bytes
@pytest.mark.parametrize("side", ["query", "key", "value"])
def test_a_nan_reaches_the_output_through_bytes(side):
    layer, query = centred(128, LONG, window=0, sinks=0), torch.randn(1, 4, 1, 128)
    if side == "query":
        query[..., 5] = torch.nan
    else:
        layer.store.pool.strip(int(side == "value")).scales[3, :, 50] = torch.nan
    assert attended(layer, query).isnan().all()


@needs_bytes
@pytest.mark.parametrize("gain", [1e-20, 1e25])
def test_bytes_take_the_whole_range_of_bfloat16(gain):
    check("numba", centred(128, gain=gain), torch.randn(1, 4, 1, 128) / gain, scale=0.05, tolerance=BYTE_TOLERANCE)
