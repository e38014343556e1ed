"""transformers' continuous batching under `enable`."""

import time

import pytest
import torch
from transformers import ContinuousBatchingConfig, GenerationConfig

import engines
import scenarios
import sweep
from families import tiny_family
from helpers import llama_config, tiny_model, using
from tq_hf import TurboQuantCache, enable
from tq_hf.memory import held_bytes
from tq_kernels import operations

LENGTHS = (1, 40, 185, 300, 700)
NEW = 30


def prompts(lengths=LENGTHS, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(1, 128, (length,), generator=generator).tolist() for length in lengths]


def alone(model, tokens, cache_options, **options):
    cache = TurboQuantCache(model.config, **cache_options)
    return model.generate(torch.tensor([tokens]), max_new_tokens=NEW, **using(cache), **options)[
        0, len(tokens) :
    ].tolist()


def batched(model, inputs, cache_options, generation=None, **batching):
    generation = GenerationConfig(
        **{"max_new_tokens": NEW, "do_sample": False, "eos_token_id": -1} | (generation or {})
    )
    with enable(model, **cache_options):
        results = model.generate_batch(
            inputs, generation, ContinuousBatchingConfig(**{"num_blocks": 64, "allow_block_sharing": False} | batching)
        )
    assert [result.error for result in results.values()] == [None] * len(results)
    return [result.generated_tokens for result in results.values()]


@pytest.fixture(scope="module")
def model():
    return tiny_model()


@pytest.mark.parametrize(
    "options", [{"bits": 2, "window": 8}, {"bits": 3, "recipe": "paper"}], ids=["adaptive", "paper"]
)
def test_mixed_requests_give_what_generate_gives_each_alone(model, options, monkeypatch):
    expected, attend, calls = [alone(model, tokens, options) for tokens in prompts()], operations.attend, []
    monkeypatch.setattr(operations, "attend", lambda *arguments: calls.append(arguments[-1]) or attend(*arguments))
    assert batched(model, prompts(), options) == expected
    assert [len(spans.rows) for spans in calls[2:]] == [len(LENGTHS)] * (2 * (NEW - 1))
    assert expected != [alone(model, tokens, {"window": 1000}) for tokens in prompts()]


def test_one_requests_content_never_changes_anothers_answer(model):
    first, second = (
        batched(model, [*prompts((500, 333), seed), *prompts((300,))], {"bits": 2}, max_batch_tokens=256)
        for seed in (1, 2)
    )
    assert first[2] == second[2]
    assert first[:2] != second[:2]


def test_chunked_prefill_equals_generates(model):
    (tokens,) = prompts((700,))
    assert batched(model, [tokens], {"bits": 2}, max_batch_tokens=200) == [
        alone(model, tokens, {"bits": 2}, prefill_chunk_size=200)
    ]


def test_the_pool_sizes_itself(model):
    assert batched(model, prompts(), {"bits": 2}, num_blocks=None) == batched(model, prompts(), {"bits": 2})


@pytest.mark.parametrize("context", [300, 32768])
def test_the_sizing_probe_runs_at_any_context_and_sets_the_pools_size(context):
    model = tiny_model(llama_config(max_position_embeddings=context))

    def pool_bytes(peak):
        with enable(model), scenarios.sizing_probe(100 << 20, peak=lambda: peak):
            manager = model.init_continuous_batching(None, ContinuousBatchingConfig(max_batch_tokens=512))
            manager.warmup()
        assert manager.batch_processor.cache.max_single_request_tokens == context
        return held_bytes(manager.batch_processor.cache)

    assert 50 << 20 < pool_bytes(peak=0) <= 60 << 20  # a CPU's share is 60%
    assert 25 << 20 < pool_bytes(peak=30 << 20) <= 30 << 20
    sizes = {"lengths": (200, 7), "new_tokens": 5, "max_batch_tokens": 512}
    with scenarios.sizing_probe():
        probed = scenarios.served(model, **sizes)
    assert probed == scenarios.served(model, **sizes)


def test_preempted_requests_finish_right(model, monkeypatch):
    from transformers.generation.continuous_batching.requests import RequestState

    restart, restarts = RequestState.create_equivalent_initial_request, []
    monkeypatch.setattr(
        RequestState, "create_equivalent_initial_request", lambda state: restarts.append(1) or restart(state)
    )
    inputs = prompts((180, 181, 182, 183))  # all fit until they need their first pages
    answers = batched(model, inputs, {"bits": 8}, num_sectors=4, num_blocks=None, safety_margin=0.0)
    assert restarts
    assert answers == [alone(model, tokens, {"bits": 8}) for tokens in inputs]


def test_several_return_sequences_each_have_the_whole_prompt(model):
    (tokens,) = prompts((400,))
    sampling = {"do_sample": True, "top_k": 1, "num_return_sequences": 3}
    # The engine forks a request before its last token, which then reads the packed ones.
    expected = alone(model, tokens, {"bits": 8}, prefill_chunk_size=399)
    assert batched(model, [tokens], {"bits": 8}, sampling) == [expected] * 3


def test_cancelled_and_overlong_requests_leave_every_page_free(model):
    generation, batching = GenerationConfig(do_sample=False, eos_token_id=-1), ContinuousBatchingConfig(num_blocks=4)
    with (
        enable(model),
        model.continuous_batching_context_manager(generation, continuous_batching_config=batching) as manager,
    ):
        cache = manager.batch_processor.cache
        endless = manager.add_request(prompts((400,))[0], max_new_tokens=3000, streaming=True)
        assert manager.get_result(endless, timeout=60).generated_tokens
        assert cache.compute_free_capacity() < 1
        manager.cancel_request(endless)
        overlong = manager.add_request([1] * (cache.max_single_request_tokens + 1), max_new_tokens=1)
        assert "holds at most" in next(manager.request_id_iter(overlong)).error
        deadline = time.monotonic() + 30
        while manager.batch_processor.has_pending_requests() and time.monotonic() < deadline:
            time.sleep(0.01)
        assert cache.compute_free_capacity() == 1


def test_what_is_not_supported_is_refused_before_any_work(model):
    for options, batching in [
        ({"max_cache_len": 1000}, {}),
        ({}, {"cpu_offload_space": 1.0}),
        ({}, {"use_async_batching": True}),
    ]:
        with pytest.raises(NotImplementedError, match="Continuous batching with a compressed cache"):
            batched(model, prompts(), options, **batching)


@pytest.mark.parametrize(
    ("model_type", "reason"),
    [
        ("qwen3_next", "linear_attention layers"),
        ("deepseek_v3", "latent attention"),
        ("doge", "straight to SDPA"),
        ("diffllama", "straight to SDPA"),
        ("jetmoe", "straight to SDPA"),
    ],
)
def test_a_model_that_cannot_be_batched_is_refused_before_any_work(model_type, reason):
    model = sweep.tiny(model_type)
    with enable(model), pytest.raises(NotImplementedError, match=reason):
        model.init_continuous_batching()


@pytest.mark.parametrize(
    ("family", "window", "options"),
    [
        ("mistral", 450, {}),
        ("mistral", 450, {"recipe": "paper"}),
        ("gemma2", 600, {}),
        ("gemma3", 450, {}),
        ("gemma3", 450, {"skip_layers": [0]}),
        ("gpt-oss", 16, {}),
        ("gpt-oss", 16, {"skip_layers": [1]}),
        ("llama", None, {"skip_layers": [0]}),
    ],
    ids=str,
)
def test_sliding_and_skipped_layers_give_what_generate_gives(family, window, options):
    model, options = tiny_family(family, sliding_window=window, max_position_embeddings=2048), options | {"bits": 3}
    inputs, long = prompts((1, 185, 440, 820)), prompts((1500,))

    def expected(tokens, **generation):
        with enable(model):  # which gives Gemma 2 and gpt-oss the fused kernel
            return alone(model, tokens, options, **generation)

    assert batched(model, inputs, options) == list(map(expected, inputs))
    assert batched(model, long, options, max_batch_tokens=700) == [expected(long[0], prefill_chunk_size=700)]


def test_forks_of_a_request_each_get_its_ring():
    model, (tokens,) = tiny_family("gemma3", sliding_window=450, max_position_embeddings=2048), prompts((820,))
    sampling = {"do_sample": True, "top_k": 1, "num_return_sequences": 2}
    expected = alone(model, tokens, {"bits": 8}, prefill_chunk_size=819)
    assert batched(model, [tokens], {"bits": 8}, sampling, allow_block_sharing=True) == [expected] * 2


@pytest.mark.parametrize("family", ["mistral", "gemma3"])
def test_the_sizing_probe_runs_on_rings(family):
    model = tiny_family(family, sliding_window=450, max_position_embeddings=2048)
    sizes = {"lengths": (700, 7), "new_tokens": 5, "max_batch_tokens": 512}
    with scenarios.sizing_probe():
        probed = scenarios.served(model, **sizes)
    assert probed == scenarios.served(model, **sizes)


def test_the_same_memory_holds_three_times_the_4k_requests():
    from tq_eval.bench.serving import requests_held

    model = tiny_model(llama_config(128, heads=8, group=4, max_position_embeddings=131072), dtype=torch.bfloat16)
    stock, ours = (requests_held(model, bits, tokens=4096, room_for=32) for bits in (None, 4))
    assert stock.requests == 32
    assert ours.requests >= 3 * stock.requests
    assert ours.nbytes <= stock.nbytes


@pytest.mark.parametrize("reason", ["dropout", "checkpointing"])
def test_a_model_in_training_mode_is_batched_as_in_eval_mode(reason):
    model = tiny_model(llama_config(layers=2, attention_dropout=0.5 if reason == "dropout" else 0.0))
    with engines.engine(model) as served:
        expected = served.answer(engines.prompt(300))
    if reason == "checkpointing":
        model.gradient_checkpointing_enable()
    with engines.engine(model.train()) as served:
        assert served.answer(engines.prompt(300)) == expected
