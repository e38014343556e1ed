"""No request depends on another's content, length or failure."""

from unittest import mock

import pytest
import torch
from transformers import ContinuousBatchingConfig, GenerationConfig

from engines import engine, prompt
from helpers import llama_config, tiny_model
from tq_hf import enable
from tq_hf.host.config import context_length

LONG_ROPE = {"original_max_position_embeddings": 200, "short_factor": [1.0] * 32, "long_factor": [*range(1, 33)]}


def scaled(kind, context=200, **settings):
    rope = {"rope_type": kind, "rope_theta": 1e4, "factor": 4.0, **settings}
    return llama_config(layers=2, max_position_embeddings=context, rope_parameters=rope)


def test_a_bad_prompt_fails_alone():
    with engine(tiny_model()) as served:
        expected = served.answer(prompt(30))
        empty, outside, negative, good = served.answer([], [5, 128], [-1], prompt(30))
    assert ("no tokens" in empty, "token 128" in outside, "token -1" in negative) == (True,) * 3
    assert [good] == expected


def test_a_batch_after_a_forward_that_failed_is_right():
    model, generation = tiny_model(), GenerationConfig(do_sample=False, eos_token_id=-1, max_new_tokens=8)

    def run(*prompts):
        results = model.generate_batch(
            prompts, generation, ContinuousBatchingConfig(num_blocks=16), persistent_manager=True
        )
        return [result.error or result.generated_tokens for result in results.values()]

    def failing_at(module, name):
        """A hook would count as a change of the model, which gets a new pool."""
        function = getattr(torch.nn.functional, name)

        def fail(inputs, weight, *arguments):
            if weight is module.weight:
                raise torch.OutOfMemoryError("no room")
            return function(inputs, weight, *arguments)

        return mock.patch.object(torch.nn.functional, name, fail)

    with enable(model):
        expected = run(prompt(30), prompt(20, 1))
        for place in ((model.model.embed_tokens, "embedding"), (model.model.layers[1].self_attn.q_proj, "linear")):
            with failing_at(*place):
                assert run(prompt(300, 2)) == ["no room"]
            assert run(prompt(30), prompt(20, 1)) == expected


@pytest.mark.parametrize(
    "config", [scaled("longrope", 800, **LONG_ROPE), scaled("dynamic")], ids=["longrope", "dynamic"]
)
def test_rotary_frequencies_follow_each_requests_own_length(config):
    prompts = [prompt(length, length) for length in (700, 100, 196, 300)]
    expected = [
        tiny_model(config).generate(torch.tensor([prompt]), max_new_tokens=8)[0, -8:].tolist() for prompt in prompts
    ]
    with engine(tiny_model(config), {"window": 1000}, max_batch_tokens=150) as served:
        assert served.answer(*prompts, new_tokens=8) == expected


@pytest.mark.parametrize(
    ("config", "context"),
    [
        (llama_config(max_position_embeddings=200), 200),
        (scaled("linear"), 800),
        (scaled("dynamic"), 800),
        (scaled("yarn", original_max_position_embeddings=200), 800),
        (scaled("yarn", 800, original_max_position_embeddings=200), 800),
        (scaled("longrope", 800, **LONG_ROPE), 800),
        (scaled("llama3", 300, original_max_position_embeddings=200, low_freq_factor=1.0, high_freq_factor=4.0), 300),
    ],
)
def test_an_answer_ends_cleanly_at_the_context(config, context):
    assert context_length(config) == context
    with engine(tiny_model(config)) as served:
        (answer,) = served.answer(prompt(context - 5), new_tokens=50)
    assert len(answer) == 5


def test_the_engine_answers_after_every_preempted_client_has_left():
    with engine(tiny_model(), num_blocks=4, allow_block_sharing=False) as served:
        clients = [served.manager.add_request(prompt(300, seed), max_new_tokens=800) for seed in range(4)]
        while not served.scheduler.block_new_requests:
            assert served.step()
        for client in clients:
            served.manager.cancel_request(client)
        assert len(served.answer(prompt(10))[0]) == 6


def test_an_unknown_scheduler_is_named():
    with pytest.raises(ValueError, match="Unknown scheduler 'lifo'"), engine(tiny_model(), scheduler_type="lifo"):
        pass


@pytest.mark.parametrize("shares", [False, True])
def test_a_layer_that_its_key_bits_cannot_hold_is_named(shares):
    model = tiny_model(llama_config(initializer_range=1.0))
    with (
        pytest.warns(UserWarning, match="cannot hold layer 0"),
        engine(model, {"key_bits": 4}, allow_block_sharing=shares) as served,
    ):
        served.answer(prompt(190))


def test_a_cpus_pool_takes_a_gigabyte_unless_told_otherwise(monkeypatch):
    monkeypatch.setattr("tq_hf.batching.manager._CPU_POOL_BYTES", 1 << 24)
    with engine(tiny_model(), num_blocks=None) as served:
        assert 1 << 23 < served.cache.cache_tensor.nbytes < 1.1 * (1 << 24)
        assert served.cache.max_single_request_tokens == 4096
