"""`enable(model, prefix_cache=BYTES)`."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import pipeline

from families import tiny_family
from helpers import ask, counting_reads, digit_tokenizer, llama_config, relative_error, tiny_model
from tq_hf import enable
from tq_hf.compat import CACHE_KEYWORD
from tq_hf.memory import held_bytes


def tokens(count, seed=0):
    return torch.randint(1, 128, (1, count), generator=torch.Generator().manual_seed(seed))


def question(seed, document=0, length=700):
    return torch.cat([tokens(length, document), tokens(20, 100 + seed)], 1)


@pytest.mark.parametrize("max_cache_len", [None, 1600])
def test_a_second_question_reads_little_and_is_answered_rightly(max_cache_len):
    model = tiny_model()
    _, expected = ask(model, question(2, length=1500))
    with enable(model, bits=8, prefix_cache=1e8, max_cache_len=max_cache_len):
        assert ask(model, question(1, length=1500))[0] == 1520
        read, output = ask(model, question(2, length=1500))
    assert read == 20
    assert relative_error(torch.stack(output.logits), torch.stack(expected.logits)) < 0.03


@pytest.mark.parametrize(("changed", "read"), [(0, 720), (191, 720), (192, 592), (500, 336), (719, 1)])
def test_only_the_tokens_before_a_difference_are_reused(changed, read):
    model, other = tiny_model(), question(1)
    other[0, changed] = other[0, changed] % 127 + 1
    _, expected = ask(model, other)
    with enable(model, bits=8, prefix_cache=1e8):
        ask(model, question(1))
        own_read, output = ask(model, other)
    assert own_read == read
    assert relative_error(torch.stack(output.logits), torch.stack(expected.logits)) < 0.03


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3-next"])
def test_a_chats_next_turn_carries_on_and_layers_that_cannot_crop_take_no_other_match(family):
    model = tiny_family(family)
    with enable(model, bits=8, prefix_cache=1e8) as handle:
        _, first = ask(model, tokens(300))
        first[CACHE_KEYWORD].reset()  # it is the caller's own
        turn = torch.cat([first.sequences, tokens(30, 1)], 1)
        read, second = ask(model, turn)
        assert read == (31 if handle._can_continue else 334)
        assert ask(model, torch.cat([tokens(300), tokens(9, 2)], 1))[0] == (181 if family == "llama" else 309)
    assert relative_error(torch.stack(second.logits), torch.stack(ask(model, turn)[1].logits)) < 0.03


def test_calls_that_depend_on_more_than_their_tokens_neither_use_nor_leave_a_prefix():
    model, prompt = tiny_model(), question(1)
    padded = torch.ones_like(prompt)
    padded[0, 0] = 0
    unusual = [{"attention_mask": padded}, {"position_ids": torch.arange(5, 725)[None]}, {"num_beams": 2}]
    with enable(model, prefix_cache=1e8):
        assert [ask(model, prompt, **options)[0] for options in [*unusual, {}, *unusual]] == [720] * 7
        assert ask(model, prompt)[0] == 1
        with torch.no_grad():
            model.model.layers[0].self_attn.k_proj.weight.mul_(2)
        assert ask(model, prompt)[0] == 720


def test_frequencies_that_change_with_the_length_are_never_mixed():
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
    model = tiny_model(llama_config(max_position_embeddings=500, rope_parameters=rope))
    with enable(model, prefix_cache=1e8):
        reads = [ask(model, tokens(700)[:, :length])[0] for length in (700, 400, 700, 400)]
    assert reads == [700, 400, 700, 1]


def test_it_keeps_to_its_bytes_and_drops_the_least_recently_used():
    model = tiny_model()
    with enable(model):
        size = ask(model, question(0))[1][CACHE_KEYWORD].nbytes
    with enable(model, prefix_cache=int(2.5 * size)) as handle:
        reads = []
        for document in (0, 1, 0, 2, 0, 1):
            reads.append(ask(model, question(0, document))[0])
            assert 0 < held_bytes(handle._prefixes) <= 2.5 * size
        assert not held_bytes(copy.deepcopy(handle._prefixes))
    assert reads == [720, 720, 1, 720, 1, 720]
    assert "generate" not in vars(model)


def test_threads_and_pipelines_get_the_answers_that_they_would_alone():
    model, prompts = tiny_model(), [question(seed, seed % 2) for seed in range(8)]

    def answer(prompt):
        return model.generate(prompt, max_new_tokens=3)[0].tolist()

    generator = pipeline("text-generation", model, tokenizer=digit_tokenizer(), device="cpu")
    expected = list(map(answer, prompts))
    with enable(model, window=1000, prefix_cache=1e8), ThreadPoolExecutor(4) as pool:  # so that all is exact
        assert list(pool.map(answer, prompts * 2)) == expected * 2
        with counting_reads(model) as reads:
            piped = generator(
                " ".join(map(str, prompts[0][0].tolist())), max_new_tokens=3, do_sample=False, return_tensors=True
            )
    assert (piped[0]["generated_token_ids"], reads[0]) == (expected[0], 1)


@pytest.mark.parametrize("size", [-1, True, "2 pages", float("nan"), float("inf")])
def test_a_bad_size_is_refused_at_the_call(size):
    with pytest.raises(ValueError, match="prefix_cache must be a number of bytes"):
        enable(tiny_model(), prefix_cache=size)
