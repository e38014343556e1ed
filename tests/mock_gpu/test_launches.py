"""Triton's real compiler and launcher over the mock driver. Nothing is computed, so these look at what is launched."""

import warnings

import pytest
import torch
from transformers import ContinuousBatchingConfig

import scenarios
from helpers import feed, llama_config, tiny_model, using
from stores import make_store
from tq_eval.bench.shapes import narrow_llama_8b
from tq_hf import TurboQuantCache, VectorIndex, enable
from tq_hf.pages.reports import FitOutcome
from tq_kernels import operations, registered
from tq_kernels.allocations import Allocations
from tq_kernels.calls import Attention, Observed
from tq_kernels.selection import select_backend

STEP = ["append", "fold", "attend", "finish"]


def names(gpu):
    launched, gpu.launches = [launch.kernel.name for launch in gpu.launches], []
    return launched


def tokens(count, batch=1, dim=64):
    """Keys, values and a query, laid out as a model's are."""
    return [torch.zeros(batch, count, heads, dim, dtype=torch.bfloat16).transpose(1, 2) for heads in (2, 2, 4)]


def masked_feed(cache, count, batch, dim=64):
    mask = torch.ones(batch, 1, count, cache.get_mask_sizes(count, 0)[0], dtype=torch.bool)
    feed(cache, *tokens(count, batch, dim), mask)


@pytest.fixture
def waits():
    from mock_gpu.waits import counting_waits

    return counting_waits


@pytest.fixture
def always_fitted(monkeypatch):
    """As a real `pack` would report."""
    monkeypatch.setattr("tq_hf.pages.reports.FitReport.outcome", lambda report: FitOutcome(True, 0.0))


@pytest.fixture
def preparations(monkeypatch):
    from tq_kernels.triton_backend.launching import RepeatedLaunch

    prepared, prepare = [], RepeatedLaunch.__init__
    monkeypatch.setattr(RepeatedLaunch, "__init__", lambda *given, **named: prepared.append(prepare(*given, **named)))
    return prepared


@pytest.mark.parametrize(
    ("capability", "dim", "recipe", "max_cache_len"),
    [
        (90, 64, "adaptive", 2000),
        pytest.param(80, 80, "adaptive", None, marks=pytest.mark.slow),
        pytest.param(90, 32, "paper-prod", None, marks=pytest.mark.slow),
    ],
)
def test_every_kernel_is_compiled_once_and_before_the_first_token(mock_gpu, capability, dim, recipe, max_cache_len):
    gpu = mock_gpu(capability)
    for batch in (1, 3):
        cache = TurboQuantCache(llama_config(dim), recipe=recipe, max_cache_len=max_cache_len)
        feed(cache, *tokens(20, batch, dim))
        assert sorted(kernel.name for kernel in gpu.kernels.values()) == sorted([*STEP, "pack", "decode"])
        for count in [300, 1000, 1, 1, 9, 1]:
            masked_feed(cache, count, batch, dim)
        assert set(names(gpu)) == {*STEP, "pack", "decode"}
    assert len(gpu.kernels) == 6
    assert max(kernel.shared_bytes for kernel in gpu.kernels.values()) < 48 * 1024


@pytest.mark.parametrize("max_cache_len", [None, 2000], ids=["growing", "fixed"])
@pytest.mark.parametrize("is_masked", [False, True], ids=["plain", "masked"])
def test_a_layer_never_waits_and_packs_only_when_due(mock_gpu, waits, always_fitted, max_cache_len, is_masked):
    gpu, cache = mock_gpu(), TurboQuantCache(llama_config(), max_cache_len=max_cache_len)
    feed(cache, *tokens(100))
    for length in range(101, 500):
        names(gpu)
        with waits() as waited:
            masked_feed(cache, 1, 1) if is_masked else feed(cache, *tokens(1))
        assert not waited
        if length > 192:
            assert names(gpu) == STEP + ["pack"] * (length % 128 == 64)


def test_a_fixed_cache_prepares_its_calls_once_also_as_a_graphs_operators(mock_gpu, preparations):
    gpu, cache, (keys, values, query) = mock_gpu(), TurboQuantCache(llama_config(), max_cache_len=2000), tokens(1)
    feed(cache, *tokens(300))
    feed(cache, keys, values, query)
    preparations.clear()
    names(gpu)
    flat = registered._flattened(cache.layers[0].backend, cache.layers[0].store)
    for _ in range(3):
        feed(cache, keys, values, query)
        torch.ops.tq_hf.append(*flat, keys, values)
        torch.ops.tq_hf.attend(*flat, query, *Attention(scale=64**-0.5)[:-1])
        torch.ops.tq_hf.pack(*flat, *Observed(query, 64**-0.5))
    assert names(gpu).count("attend") == 6
    assert not preparations


# With sharing, a growing cache fits the basis, and has kernels of its own.
@pytest.mark.parametrize(("sharing", "kernels"), [pytest.param(False, 6, marks=pytest.mark.slow), (True, 12)])
def test_a_server_compiles_before_it_is_ready_and_then_only_launches(mock_gpu, waits, preparations, sharing, kernels):
    gpu, model = mock_gpu(), tiny_model(dtype=torch.bfloat16)
    with enable(model), scenarios.sizing_probe():
        batching = ContinuousBatchingConfig(max_batch_tokens=256, allow_block_sharing=sharing)
        manager = model.init_continuous_batching(None, batching)
        manager.warmup()
    cache, compiled = manager.batch_processor.cache, len(gpu.kernels)
    from transformers.generation.continuous_batching import RequestState

    def forward(pasts, count=1):
        for name, past in pasts.items():
            assert cache.can_store_request_tokens(RequestState(name, [], position_offset=past), count)
            cache.extend_read_and_write_indices(name, past, count)
        for layer in range(2):
            feed(cache, *tokens(count * len(pasts)), layer=layer)

    for name in "abc":
        forward({name: 0}, 300)
    forward({"a": 300, "b": 300})
    forward({"a": 301}, 9)
    forward({"a": 310, "b": 301})
    preparations.clear()
    names(gpu)
    with waits() as waited:
        forward({"b": 302, "c": 300})  # other rows, but as many
        assert (names(gpu), preparations) == (STEP * 2, [])
        for past in range(311, 319):
            forward({"a": past, "c": past - 10})
        assert "pack" not in names(gpu)
        forward({"a": 319, "c": 309})
        assert names(gpu) == [*STEP, "pack"] * 2
    assert not waited
    assert len(gpu.kernels) == compiled == kernels


def test_a_direct_launch_gives_the_driver_what_triton_would(mock_gpu, monkeypatch):
    from tq_kernels.triton_backend.launching import Launcher, RepeatedLaunch

    gpu, call, launch, through_triton = mock_gpu(), RepeatedLaunch.__call__, Launcher.launch, []
    backend = select_backend("triton", torch.device("cpu"))
    store = make_store("torch", rows=2, dim=64, head_bits=(4, 4), dtype=torch.bfloat16)
    buffer, flags = torch.zeros(9999, dtype=torch.bfloat16), torch.ones(9999, dtype=torch.bool)

    def step(start, columns):
        keys, query = buffer[start:][:256].view(2, 2, 1, 64), buffer[:512].view(2, 4, 1, 64)
        mask = flags[columns:][: 8 * columns].view(2, 4, 1, columns) if columns else None
        gpu.stream += 0x1000
        operations.append(backend, store, keys, buffer[:256].view_as(keys))
        operations.attend(backend, store, query, Attention(0.1, mask, mask_start=start if columns else 0))
        operations.pack(backend, store, Observed(query, 0.1, None if mask is None else mask[:, 0, 0]))

    def both(repeated, grid, **added):
        call(repeated, grid, **added)
        with monkeypatch.context() as patch:
            patch.setattr(Launcher, "launch", launch)
            repeated.through_triton(grid, **added)
        assert gpu.launches[-1] == gpu.launches[-2]
        assert gpu.launches[-1].stream == gpu.stream

    for start, columns in [(0, 0), (8, 299)]:
        step(start, columns)
    monkeypatch.setattr(RepeatedLaunch, "__call__", both)
    monkeypatch.setattr(Launcher, "launch", lambda *given, **named: through_triton.append(launch(*given, **named)))
    step(64, 0)
    step(24, 301)
    assert not through_triton
    step(1, 0)  # the keys lose their alignment, so `append` needs another compiled kernel
    assert len(through_triton) == 1


@pytest.mark.parametrize("is_faster", [True, False])
def test_a_t4_takes_the_faster_way_and_then_waits_for_nothing(mock_gpu, waits, always_fitted, monkeypatch, is_faster):
    gpu, seconds = mock_gpu(75), iter([1.0, 2.0 if is_faster else 0.5])

    def timed(attend):
        attend()
        return next(seconds)

    monkeypatch.setattr("tq_kernels.self_check._seconds", timed)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        for _ in range(2):
            cache = TurboQuantCache(llama_config())
            feed(cache, *tokens(300))
    assert ["2.0 times as long as decoding" in str(warning.message) for warning in said] == [True] * (not is_faster)
    names(gpu)
    with waits() as waited:
        feed(cache, *tokens(1))
    assert (names(gpu), waited) == (["append", *(["fold", "attend", "finish"] if is_faster else ["decode"] * 4)], {})
    assert cache.describe().rows[0][1:3] == ("fused" if is_faster else "chunked", "triton")


@pytest.mark.parametrize(("capability", "resident"), [(90, 8), (89, 5)])
def test_a_wave_of_splits_is_what_fits_in_shared_memory(mock_gpu, capability, resident):
    gpu, store = mock_gpu(capability, multiprocessors=4), make_store("torch", pages=64, dim=128, dtype=torch.bfloat16)
    query = torch.zeros(1, 4, 1, 128, dtype=torch.bfloat16)
    operations.attend(select_backend("triton", store.device), store, query, Attention(1.0))
    attend, exact_splits = gpu.launches[-2], -(-(store.sink_slots + store.tail_slots) // 32)
    assert attend.grid[0] - exact_splits == 4 * resident
    assert resident * attend.kernel.shared_bytes <= 1024 * {90: 228, 89: 100}[capability]


def test_a_driver_that_rejects_the_kernels_is_named_and_torch_takes_over(mock_gpu):
    mock_gpu().fail_to_load(200)  # as when it is too old
    cache = TurboQuantCache(llama_config())
    with pytest.warns(UserWarning, match="triton kernels fail.*the mock driver was told to fail") as said:
        feed(cache, *tokens(300))
    assert "C compiler" not in str(said[0].message)
    assert cache.describe().rows[0][2:4] == ("torch", 128)


def test_the_index_kernels_compile(mock_gpu):
    gpu = mock_gpu(80)
    VectorIndex(40, variant="prod").add(torch.randn(200, 40))
    assert {kernel.name for kernel in gpu.kernels.values()} == {"encode", "unpack"}


def test_the_inner_loop_is_lean_in_sm_90_code():
    from tq_eval.bench.static import count_instructions

    loop = count_instructions(bits=4)
    assert 1 < loop["instructions_a_value"] <= 3
    assert loop["tensor_core_instructions"] > 0
    assert loop["spilled_bytes"] == 0


@pytest.mark.slow
def test_the_inner_loop_has_few_enough_instructions_for_a_t4():
    from tq_eval.bench.static import count_instructions

    assert 8 < count_instructions(bits=4, capability=75)["instructions_a_value"] <= 25


@pytest.mark.slow
def test_heads_of_512_channels_do_not_fit_a_small_gpu_and_are_decoded(mock_gpu):
    gpu, store = mock_gpu(89), make_store("torch", dim=512, head_bits=(8,), dtype=torch.bfloat16)
    backend = select_backend("triton", store.device)
    with pytest.warns(UserWarning, match="heads of 512 channels fails.*shared memory"):
        operations.attend(backend, store, torch.zeros(1, 4, 1, 512, dtype=torch.bfloat16), Attention(1.0))
    assert names(gpu)[-2:] == ["decode", "decode"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "dtype", "bits"),
    [
        (("cuda", 70, 32), torch.float16, 4),
        (("cuda", 75, 32), torch.float32, 2.5),
        (("hip", "gfx90a", 64), torch.float32, 4),
        (("hip", "gfx942", 64), torch.bfloat16, 2.5),
        (("hip", "gfx1100", 32), torch.float16, 4),
    ],
    ids=str,
)
def test_every_kernel_compiles_for_older_and_amd_gpus(mock_gpu, monkeypatch, target, dtype, bits):
    import triton
    from triton.backends.compiler import GPUTarget

    mock_gpu()
    monkeypatch.setattr(triton.runtime.driver.active, "get_current_target", lambda: GPUTarget(*target))
    backend, compiled = select_backend("triton", torch.device("cpu")), []
    monkeypatch.setattr(
        backend.launcher, "launch", lambda kernel, grid, **named: compiled.append(kernel.warmup(grid=grid, **named))
    )
    store, keys = make_store("torch", dim=128, head_bits=(bits,), dtype=dtype), torch.zeros(1, 1, 1, 128, dtype=dtype)
    operations.append(backend, store, keys, keys)
    backend.attender(store, keys, Attention(1.0), None)(store, keys, Attention(1.0), None)
    operations.read(backend, store, 0, 0, 1)
    operations.pack(backend, store, Observed(keys))
    assert [kernel.name for kernel in compiled] == ["append", "fold", "attend", "finish", "decode", "pack"]
    assert all(kernel.metadata.target.arch == target[1] and kernel.metadata.shared <= 64 * 1024 for kernel in compiled)


@pytest.mark.parametrize("padding", [0, 7])
def test_a_chunk_at_100_000_tokens_is_small_and_an_unpadded_one_needs_no_mask(
    mock_gpu, always_fitted, monkeypatch, padding
):
    from torch.nn.attention.bias import CausalBias

    mock_gpu()
    model, length, chunk, masks = tiny_model(narrow_llama_8b(1), dtype=torch.bfloat16), 100_000, 2048, []
    cache, prompt = TurboQuantCache(model.config, key_bits=4), torch.ones((1, chunk), dtype=torch.long)
    feed(cache, *torch.zeros(2, 1, 8, 1, 128, dtype=torch.bfloat16).expand(-1, -1, -1, 8, -1))
    cache.update(*torch.zeros(2, 1, 8, 1, 128, dtype=torch.bfloat16).expand(-1, -1, -1, length - 8, -1), 0)
    cache.layers[0].pack_unseen()

    def sdpa(query, keys, values, mask, **options):  # a CPU would take minutes
        masks.append(mask)
        return torch.zeros_like(query)

    monkeypatch.setattr("tq_kernels.sdpa.scaled_dot_product_attention", sdpa)
    with Allocations() as allocations:
        model(prompt, attention_mask=(torch.arange(length + chunk) >= padding)[None], logits_to_keep=1, **using(cache))
    assert allocations.largest_bytes <= chunk * (length + chunk)  # transformers' own mask, a byte for each
    assert allocations.peak_bytes < 4 * chunk * length
    assert {isinstance(mask, CausalBias) for mask in masks} == {not padding}
