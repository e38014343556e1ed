"""Served requests that share pages."""

import random

import pytest
import torch
from transformers import ContinuousBatchingConfig, DynamicCache, GenerationConfig

from engines import engine, prompt
from helpers import counting_reads, llama_config, tiny_model
from tq_hf import enable
from tq_kernels import operations
from tq_kernels.format import KEYS, VALUES

DOCUMENT = prompt(1500)


@pytest.fixture(scope="module")
def model():
    return tiny_model()


def test_a_second_question_reads_little_and_gets_one_answer_whoever_asked_first(model):
    answers = []
    for first in (prompt(20, 1), prompt(90, 2)):
        with engine(model, {"bits": 2}) as served:
            served.answer(DOCUMENT + first, new_tokens=1)
            answers += served.answer(DOCUMENT + prompt(30, 3), new_tokens=20)
            assert served.tokens_read == 1530 - 1408 + 19
    assert answers[0] == answers[1]
    with engine(model, allow_block_sharing=False) as served:
        served.answer(DOCUMENT)
        served.answer(DOCUMENT)
        assert served.tokens_read == 1505


@pytest.mark.parametrize("options", [{}, {"recipe": "paper"}, {"window": 0}], ids=str)
@pytest.mark.parametrize("length", [300, 320, 321, 530, 600])
def test_a_repeated_prompt_gets_its_first_answer(model, options, length):
    with engine(model, {"bits": 2} | options, max_batch_tokens=512) as served:
        first = served.answer(DOCUMENT[:length], new_tokens=20)
        assert served.answer(DOCUMENT[:length], new_tokens=20) == first
        assert served.tokens_read < length


def test_a_chats_next_turn_reuses_the_pages_of_its_answer(model):
    with engine(model) as served:
        (answer,) = served.answer(prompt(300), new_tokens=200)
        served.answer(prompt(300) + answer + prompt(10, 1), new_tokens=1)
        assert served.tokens_read == 510 - 384


@pytest.mark.parametrize("length", [1, 400, 1500])
def test_several_return_sequences_hold_the_prompts_pages_once(model, length):
    sampling = {"do_sample": True, "top_k": 1, "num_return_sequences": 3}
    with engine(model, {"bits": 8}, sampling) as served:
        served.manager.add_request(DOCUMENT[:length], max_new_tokens=5)
        served.step()
        tables = list(served.cache.blocks.block_table.values())
        assert tables == [tables[0]] * 3
        served.answer()
        answers = [result.generated_tokens for result in served.results.values()]
    assert answers == [model.generate(torch.tensor([DOCUMENT[:length]]), max_new_tokens=5)[0, length:].tolist()] * 3


def test_pages_stay_until_the_pool_needs_them_and_the_oldest_go_first(model):
    with engine(model, num_blocks=None, num_sectors=4) as served:
        documents = [prompt(128 * served.cache.layout.blocks_a_sector - 32, seed) for seed in range(4)]  # a sector each
        is_known = []
        for number in (0, 1, 2, 0, 3, 0, 2, 1):
            served.answer(documents[number], new_tokens=1)
            is_known.append(served.tokens_read < 192)
    assert is_known == [False, False, False, True, False, True, True, False]


@pytest.mark.parametrize(
    ("options", "blocks"), [({}, 3), ({"recipe": "paper"}, 3), ({"sinks": 130, "window": 3}, 5)], ids=str
)
def test_random_traffic_gives_each_row_its_own_tokens_and_leaves_every_page_free(options, blocks):
    """With one layer, keys and values depend only on their own token and position, so a wrong page shows."""
    model, chance, seen = tiny_model(llama_config(32, heads=1)), random.Random(0), set()
    documents = [prompt(700, number) for number in range(3)]
    with engine(model, {"bits": 8} | options, num_blocks=blocks, max_batch_tokens=300, safety_margin=0.0) as served:
        for _ in range(500):
            if chance.random() < 0.3 and len(served.scheduler.waiting_requests) < 3:
                start = chance.choice(documents)[: chance.choice([100, 330, 330, 600])]
                question = prompt(chance.randrange(1, 60), chance.randrange(99))
                served.manager.add_request(start + question, max_new_tokens=chance.choice([1, 9, 40]))
            if chance.random() < 0.05 and served.scheduler.active_requests:
                served.manager.cancel_request(chance.choice(list(served.scheduler.active_requests)))
            served.step()
            seen |= {"shared"} if served.cache.blocks.ledger.shared_ref_counts else set()
            seen |= {"preempted"} if served.scheduler.block_new_requests else set()
            for part in served.processor.inputs_and_outputs.requests_in_batch:
                is_active = part.state.request_id in served.scheduler.active_requests
                if is_active and (part.query_length > 1 or chance.random() < 0.1):
                    assert_holds_its_tokens(model, served.cache, part.state)
        served.answer()
        assert {result.error for result in served.results.values()} == {None}
        assert seen == {"shared", "preempted"}
        served.cache.evict_cached_blocks()
        served.cache.pool.try_to_free_sectors()
        assert served.cache.pool.num_free_sectors == served.cache.num_sectors


def assert_holds_its_tokens(model, cache, state):
    (row,), length = cache.rows.block_table[state.request_id], state.current_len()
    tokens = torch.tensor([(state.initial_tokens + state.generated_tokens)[:length]])
    with torch.no_grad():
        exact = model(tokens, cache=DynamicCache()).cache.layers[0]
    for side, expected in ((KEYS, exact.keys[0]), (VALUES, exact.values[0])):
        held = operations.read(cache.served.backends[0], cache.served.stores[0], side, 0, length)[row]
        assert ((held - expected).norm(dim=2) / expected.norm(dim=2)).max() < 0.2  # another token's is above 1


def test_a_reused_row_gets_its_new_pages_though_they_are_as_many(model):
    with engine(model, {"bits": 8}) as served:
        answers = [served.answer(prompt(400, seed))[0] for seed in (1, 2, 1)]
        table = served.cache.served.stores[0].rows.page_table
        assert (table[:, 0] >= 0).sum() == 1  # one row served all three
    assert answers[0] == answers[2] != answers[1]


def test_a_page_is_shared_only_after_the_same_pages(model):
    first, second, third, fourth, rest = (prompt(128, seed) for seed in range(5))
    with engine(model) as served:
        served.answer(first + second + third + rest, first + fourth + rest, new_tokens=1)
        served.answer(first + fourth + third + rest, new_tokens=1)
        assert served.tokens_read == 256  # `third` is known at its position, but after `second`


def test_pages_are_shared_only_within_a_scope(model):
    reads = []
    with engine(model) as served:
        for scope in ("a", "b", "a", "b", ""):
            served.answer(DOCUMENT[:600], new_tokens=1, prefix_scope=scope)
            reads.append(served.tokens_read)
    assert reads == [600, 600, 88, 88, 600]


def test_a_running_engine_shares_nothing_across_a_change_of_its_model():
    model, reads = tiny_model(), []
    weight = model.model.layers[0].self_attn.k_proj.weight.data
    with engine(model) as served:
        for factor in (1, 1, 2, 1, 0.5):
            weight.mul_(factor)
            served.answer(DOCUMENT[:600], new_tokens=1)
            reads.append(served.tokens_read)
        with model.model.norm.register_forward_hook(lambda *_: None):
            for _ in range(2):
                served.answer(DOCUMENT[:600], new_tokens=1)
                reads.append(served.tokens_read)
    assert reads == [600, 88, 600, 88, 600, 600, 600]


def test_a_persistent_manager_answers_as_a_new_one_after_its_model_has_changed():
    model, other = tiny_model(), tiny_model(seed=1)
    options = {
        "generation_config": GenerationConfig(max_new_tokens=20, do_sample=False, eos_token_id=-1),
        "continuous_batching_config": ContinuousBatchingConfig(num_blocks=64),
        "progress_bar": False,
    }

    def answer(model, **more):
        return [
            result.generated_tokens for result in model.generate_batch([DOCUMENT[:600]], **options, **more).values()
        ]

    with enable(model, bits=2), enable(other, bits=2):
        before = answer(model, persistent_manager=True)
        model.load_state_dict(other.state_dict())
        assert answer(model, persistent_manager=True) == answer(other) != before


def test_a_request_that_waits_out_a_pause_finds_no_page_of_the_earlier_weights():
    model = tiny_model()
    with engine(model) as served:
        manager = served.manager
        manager.start()
        manager.add_request(DOCUMENT[:600], max_new_tokens=1)
        manager.get_result(timeout=60)
        with counting_reads(model) as reads:
            with manager.pause():
                manager.add_request(DOCUMENT[:600], max_new_tokens=1)
                model.model.layers[0].self_attn.k_proj.weight.data.mul_(2)
            manager.get_result(timeout=60)
        manager.stop()
    assert sum(reads) == 600
