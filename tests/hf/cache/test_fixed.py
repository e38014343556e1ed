"""max_cache_len: one compiled graph, launches that can be replayed, and the end of the room."""

from unittest import mock

import pytest
import torch
import transformers
from torch._dynamo.utils import counters
from transformers import CompileConfig

from families import tiny_family
from helpers import feed, llama_config, needs_triton, relative_error, tiny_model, using
from stores import device_for
from tq_hf import TurboQuantCache, enable
from tq_hf.host.versions import CACHE_KEYWORD
from tq_hf.memory import tensors
from tq_kernels import operations
from tq_kernels.selection import select_backend


@pytest.fixture(autouse=True)
def _no_graphs_yet():
    torch._dynamo.reset()
    counters.clear()


def compiled(backend="aot_eager"):
    config = CompileConfig(fullgraph=True, backend=backend, mode=None)
    config._compile_all_devices = True  # or `generate` compiles nothing on a CPU
    return {"compile_config": config}


def logits(model, cache, length, padding=0, steps=8, **options):
    tokens = torch.randint(1, 128, (2, length), generator=torch.Generator().manual_seed(length)).to(model.device)
    tokens[0, :padding] = 0
    options |= {"max_new_tokens": steps, "output_logits": True, "return_dict_in_generate": True}
    return torch.stack(model.generate(tokens, attention_mask=(tokens > 0).long(), **using(cache), **options).logits)


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_one_graph_serves_every_prompt_with_the_growing_caches_results(compiler):
    model, options = tiny_model(), compiled(compiler)
    cache = TurboQuantCache(model.config, max_cache_len=500)

    # The short prompt packs its first page, and so is fitted, inside the graph.
    for length, padding, steps in [(300, 0, 30), (20, 5, 301), (390, 140, 70)]:
        expected = logits(model, TurboQuantCache(model.config), length, padding, steps)
        cache.reset()
        attend, pack = mock.Mock(wraps=operations.attend), mock.Mock(wraps=operations.pack)
        with mock.patch.multiple(operations, attend=attend, pack=pack):
            assert relative_error(logits(model, cache, length, padding, steps, **options), expected) < 1e-3
        assert attend.call_count == 2 * (steps - 1)
        assert [(row.attention, row.packed) for row in cache.describe().rows] == [
            ("fused", (length + steps - 65) // 128 * 128)
        ] * 2
        if compiler == "inductor":  # aot_eager works on copies
            addresses = {call.args[1].pool.pages.data_ptr() for call in attend.call_args_list + pack.call_args_list}
            assert addresses == {layer.store.pool.pages.data_ptr() for layer in cache.layers}
    assert counters["stats"]["unique_graphs"] == 1


@pytest.mark.filterwarnings("ignore:TurboQuantCache is decoding")
@pytest.mark.parametrize(
    ("case", "options"),
    [
        pytest.param("chunks", {"prefill_chunk_size": 100}, marks=pytest.mark.slow),
        ("eager attention", {}),
        ("long window", {}),
        ("skipped layer", {}),
        ("paper", {}),
    ],
)
def test_other_ways_to_run_compile_too(case, options):
    config = llama_config(layers=2)
    if case == "long window":
        sizes = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 128, "head_dim": 32, "eos_token_id": None}
        config = transformers.MistralConfig(
            num_hidden_layers=2, sliding_window=150, max_position_embeddings=600, **sizes
        )
    model = tiny_model(config, attn_implementation="eager" if case == "eager attention" else "sdpa")
    settings = {
        "bits": 8,
        "skip_layers": [0] if case == "skipped layer" else [],
        "recipe": "paper" if case == "paper" else "adaptive",
    }
    cache = TurboQuantCache(config, max_cache_len=400, **settings)
    expected = logits(model, TurboQuantCache(config, **settings), 316, 20, **options)
    assert relative_error(logits(model, cache, 316, 20, **options, **compiled()), expected) < 2e-3
    assert cache.describe().rows[1].packed >= 256
    assert counters["stats"]["unique_graphs"] >= 1


@pytest.mark.parametrize(
    ("compiler", "family", "settings"),
    [
        ("eager", "llama", {"skip_layers": [0]}),
        pytest.param("eager", "gemma3", {}, marks=pytest.mark.slow),
        pytest.param("eager", "deepseek-v3", {}, marks=pytest.mark.slow),
        pytest.param("inductor", "llama", {}, marks=pytest.mark.slow),
    ],
)
def test_a_compiled_chunked_prefill_under_enable_takes_any_batch(compiler, family, settings):
    model, settings = tiny_family(family), settings | {"bits": 8}
    options = {"max_new_tokens": 3, "prefill_chunk_size": 110, "output_logits": True, "return_dict_in_generate": True}
    with enable(model, max_cache_len=350, **settings):
        for prompts in (torch.randint(1, 128, (1, 330)), torch.randint(1, 128, (2, 330))):
            expected = model.generate(prompts, **options, **using(TurboQuantCache(model.config, **settings))).logits
            actual = model.generate(prompts, **options, **compiled(compiler)).logits
            assert relative_error(torch.stack(actual), torch.stack(expected)) < 2e-3
    assert counters["stats"]["unique_graphs"] >= 2


def test_a_forward_that_the_user_compiled_prefills_a_new_cache():
    model = tiny_model(llama_config())
    expected = logits(model, TurboQuantCache(model.config), 300, steps=2)
    model.forward = torch.compile(model.forward, fullgraph=True, backend="eager")
    actual = logits(model, TurboQuantCache(model.config, max_cache_len=400), 300, steps=2)
    assert relative_error(actual, expected) < 2e-3


@pytest.mark.parametrize("options", [{"num_beams": 2}, {"prompt_lookup_num_tokens": 4}], ids=["beams", "drafts"])
def test_beams_and_drafts_give_the_growing_caches_tokens(options):
    model, tokens = tiny_model(), torch.randint(1, 8, (1, 310))
    fixed, growing = (TurboQuantCache(model.config, max_cache_len=size) for size in (400, None))
    actual = model.generate(tokens, **using(fixed), max_new_tokens=20, **options)
    assert torch.equal(actual, model.generate(tokens, **using(growing), max_new_tokens=20, **options))
    assert relative_error(fixed.layers[1].keys, growing.layers[1].keys) < 1e-3


@pytest.mark.parametrize("options", [{}, compiled()], ids=["eager", "compiled"])
def test_going_past_the_end_is_an_error_that_loses_nothing(options):
    model = tiny_model()
    cache = TurboQuantCache(model.config, max_cache_len=210)
    with pytest.raises(ValueError, match="max_cache_len=210 and holds 0 tokens, so it has no room for 211"):
        logits(model, cache, 211, **options)
    full = logits(model, cache, 200, steps=11, **options)
    cache.reset()
    with pytest.raises(ValueError, match="max_cache_len=210 and holds 210 tokens"):
        logits(model, cache, 200, steps=12, **options)
    assert [row.packed + row.exact for row in cache.describe().rows] == [210, 210]
    cache.reset()
    assert torch.equal(logits(model, cache, 200, steps=11, **options), full)


def test_enable_lends_a_free_cache_and_its_graph_again_but_never_one_that_is_held():
    model, prompts = tiny_model(), torch.randint(1, 128, (3, 1, 300))
    expected = [model.generate(prompt, max_new_tokens=4, **using(TurboQuantCache(model.config))) for prompt in prompts]

    def run(nth):
        output = model.generate(prompts[nth], max_new_tokens=4, return_dict_in_generate=True, **compiled())
        assert torch.equal(output.sequences, expected[nth])
        return output[CACHE_KEYWORD]

    with enable(model, max_cache_len=400):
        buffers = [run(nth).layers[0].store.pool.pages for nth in range(3)]
        assert buffers[0] is buffers[1] is buffers[2]
        assert counters["stats"]["unique_graphs"] == 1
        held = run(0)
        keys = held.layers[0].keys
        assert run(1).layers[0].store.pool.pages is not buffers[0]
        assert torch.equal(held.layers[0].keys, keys)


def test_a_graph_that_is_run_past_the_end_raises_too():
    cache, tokens = TurboQuantCache(llama_config(), max_cache_len=5), torch.randn(3, 1, 2, 1, 64)
    feed(cache, *tokens)
    step = torch.compile(lambda: feed(cache, *tokens), fullgraph=True, backend="aot_eager")
    for _ in range(4):
        step()
    with pytest.raises(ValueError, match="max_cache_len=5"):
        step()


def test_a_growing_cache_in_a_full_graph_asks_for_a_size():
    model = tiny_model()
    forward = torch.compile(model.forward, fullgraph=True, backend="aot_eager")
    with pytest.raises(Exception, match="Set max_cache_len"), torch.no_grad():
        forward(torch.ones(1, 5, dtype=torch.long), **using(TurboQuantCache(model.config)))


def test_nothing_is_allocated_after_the_first_step():
    cache, (keys, values) = TurboQuantCache(llama_config(), max_cache_len=1000), torch.randn(2, 2, 2, 700, 64)
    feed(cache, keys[:, :, :10], values[:, :, :10])
    addresses, size = {tensor.data_ptr() for tensor in tensors(cache)}, cache.nbytes
    feed(cache, keys[:, :, 10:], values[:, :, 10:])
    cache.reorder_cache(torch.tensor([1, 0]))
    cache.crop(-1)  # as after transformers' deferred stop
    assert torch.equal(cache.layers[0].keys[:, :, -60:], keys.flip(0)[:, :, -61:-1])
    cache.crop(-400)
    assert 0 < relative_error(cache.layers[0].keys, keys.flip(0)[:, :, :299]) < 0.25
    cache.reset()
    feed(cache, keys, values)
    assert ({tensor.data_ptr() for tensor in tensors(cache)}, cache.nbytes) == (addresses, size)


def test_a_saved_cache_keeps_its_size_and_its_sliding_layers(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 128, "head_dim": 32, "num_hidden_layers": 2}
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 16}
    model, tokens = tiny_model(transformers.Gemma3TextConfig(**sizes, **layers)), torch.randint(1, 128, (1, 302))
    cache = TurboQuantCache(model.config, max_cache_len=400)
    with torch.no_grad():
        model(tokens[:, :300], **using(cache))
        cache.save(tmp_path / "cache")
        loaded = TurboQuantCache.load(tmp_path / "cache", model.config)
        assert (loaded.is_compileable, loaded.get_max_length(1)) == (True, 400)
        assert torch.equal(*(model(tokens[:, 300:], **using(one)).logits for one in (loaded, cache)))


@needs_triton
@pytest.mark.slow
def test_one_steps_triton_launches_can_be_replayed_unchanged(monkeypatch):
    """As a CUDA graph does: no Python decides anything, and only the inputs' contents change."""
    device, config, steps = device_for("triton"), llama_config(16, heads=1), 300
    tokens = torch.randn(3, 1, 1, 30 + steps, 16, device=device) * torch.rand(16, device=device)
    cache, reference = TurboQuantCache(config, backend="triton", max_cache_len=340), TurboQuantCache(config)
    mask = torch.arange(340, device=device).view(1, 1, 1, -1) >= 3
    feed(cache, *tokens[..., :30, :], mask)
    feed(reference, *tokens[..., :30, :], mask[..., :30])

    launcher, launches, inputs = (
        select_backend("triton", tokens.device).launcher,
        [],
        torch.empty_like(tokens[..., :1, :]),
    )
    with monkeypatch.context() as patch:
        for module in ("fixed", "stepping"):
            patch.setattr(f"tq_hf.layers.{module}.is_being_captured", lambda tensor: True)
        patch.setattr(launcher, "variants", {})
        patch.setattr(launcher, "launch", lambda *place, **arguments: launches.append((place, arguments)))
        output = feed(cache, *inputs, mask)
    assert len(launches) == 5
    for at in range(30, 30 + steps):
        inputs.copy_(tokens[..., at : at + 1, :])
        for place, arguments in launches:
            launcher.launch(*place, **arguments)
        assert relative_error(output, feed(reference, *inputs, mask[..., : at + 1])) < 1e-2
    assert cache.describe().rows[0].packed == 256


@pytest.mark.gpu
def test_generate_replays_a_cuda_graph():
    model = tiny_model().cuda()
    cache = TurboQuantCache(model.config, bits=8, max_cache_len=500)
    for length, padding, steps in [(20, 5, 301), (390, 140, 70)]:
        cache.reset()
        actual = logits(model, cache, length, padding, steps, compile_config=CompileConfig(fullgraph=True))
        expected = logits(model, TurboQuantCache(model.config, bits=8), length, padding, steps)
        assert relative_error(actual[:8], expected[:8]) < 0.01  # later, a near tie may have changed a token
        assert actual.isfinite().all()
    assert (counters["stats"]["unique_graphs"], counters["inductor"]["cudagraph_skips"]) == (1, 0)
