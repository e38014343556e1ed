"""`enable(model, prefix_cache=BYTES)`."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForImageTextToText, Gemma3Config, Lfm2Config, PaliGemmaConfig, Qwen2VLConfig, pipeline

from families import BASE, tiny_family
from helpers import ask, counting_reads, digit_tokenizer, llama_config, relative_error, tiny_model
from tq_hf import enable
from tq_hf.host.versions import CACHE_KEYWORD
from tq_hf.memory import held_bytes

LONG = {"max_position_embeddings": 8192}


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


@pytest.mark.parametrize(("changed", "read"), [(0, 720), (127, 720), (128, 592), (500, 336), (719, 1)])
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
def test_a_chats_next_turn_carries_on_also_if_its_template_drops_the_answer(family):
    model = tiny_family(family)
    with enable(model, bits=8, prefix_cache=1e8) as handle:
        _, first = ask(model, tokens(400))
        first[CACHE_KEYWORD].reset()  # it is the caller's own
        turns = [torch.cat([start, tokens(30, 2)], 1) for start in (tokens(400)[:, :-5], first.sequences)]
        reads, outputs = zip(*(ask(model, turn) for turn in turns), strict=True)
    assert (handle.stats.reused_tokens, reads[1]) == ((395 if family == "llama" else 256) + 403, 31)
    for turn, output in zip(turns, outputs, strict=True):
        assert relative_error(torch.stack(output.logits), torch.stack(ask(model, turn)[1].logits)) < 0.03


HYBRIDS = {
    "lfm2": lambda: tiny_model(Lfm2Config(**BASE | LONG, layer_types=["conv", "full_attention"])),
    "qwen3-next": lambda: tiny_family("qwen3-next", **LONG),
    "exact window": lambda: tiny_family("gemma3", **LONG),
    "ring": lambda: tiny_family("gemma3", sliding_window=512, **LONG),
    "rings alone": lambda: tiny_family("ministral", sliding_window=512, **LONG),
}


@pytest.mark.parametrize("max_cache_len", [None, 4200])
@pytest.mark.parametrize("kind", HYBRIDS)
def test_a_model_that_cannot_go_back_resumes_from_a_resume_point(tmp_path, kind, max_cache_len):
    model, document = HYBRIDS[kind](), tokens(3500)
    first, second = (torch.cat([document, tokens(count, count)], 1) for count in (400, 30))
    _, expected = ask(model, second)
    for prompt in (first, second):  # and through a folder
        handle = enable(model, bits=8, prefix_folder=tmp_path, max_cache_len=max_cache_len)
        with handle, counting_reads(model) as reads:
            _, output = ask(model, prompt)
    assert 3530 - handle.stats.reused_tokens <= sum(reads) < 700
    assert relative_error(torch.stack(output.logits), torch.stack(expected.logits)) < 0.03


@pytest.mark.parametrize("options", [{}, {"skip_layers": [0]}, {"recipe": "paper"}, {"memory": "1GB"}], ids=str)
def test_six_questions_hold_their_documents_pages_once(options):
    model = tiny_model()
    with enable(model, prefix_cache=1e8, **options) as handle:
        one = ask(model, question(0, length=3000))[1][CACHE_KEYWORD].nbytes
        for seed in range(1, 6):
            read, output = ask(model, question(seed, length=3000))
        tails = 4 * (191 + 4) * 2 * 2 * 2 * 64 * 4
        assert read == 20
        assert held_bytes(handle._reuse.kept) <= handle.stats.kept_bytes < one + tails
        assert (handle.stats.prompt_tokens, handle.stats.reused_tokens) == (6 * 3020, 5 * 3000)
    assert relative_error(torch.stack(output.logits), torch.stack(ask(model, question(5, length=3000))[1].logits)) < 0.5


def test_pages_of_two_fits_are_never_mixed():
    """Both calls begin with the same pages of tokens, but miss, and so each fits a basis to all of its own."""
    model, start = tiny_model(), tokens(300)
    first, second = (torch.cat([start, torch.full((1, 900), token)], 1) for token in (5, 9))
    later = torch.cat([second, tokens(20, 1)], 1)
    _, expected = ask(model, later)
    with enable(model, bits=8, prefix_cache=1e8) as handle:
        ask(model, first)
        memory = handle._reuse.kept.memory
        (root,) = (name for name, (piece, _) in memory._pieces.items() if "family" in piece.header)
        memory.discard(root)
        assert ask(model, second)[0] == 1200
        read, output = ask(model, later)
    assert read == 20
    assert relative_error(torch.stack(output.logits), torch.stack(expected.logits)) < 0.03


def vision_model(config):
    torch.manual_seed(0)
    return AutoModelForImageTextToText.from_config(config).eval()


def test_text_hits_on_a_model_that_takes_images_unless_it_looks_ahead():
    text = BASE | {"layer_types": ["full_attention"] * 2}
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"image_size": 16, "patch_size": 8}
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    qwen = {
        "text_config": BASE | {"head_dim": 16, "rope_parameters": rope},
        "vision_config": {"depth": 1, "embed_dim": 32},
    }
    for model, types, read in [
        (
            vision_model(Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)),
            "token_type_ids",
            20,
        ),
        (vision_model(Qwen2VLConfig(**qwen)), "mm_token_type_ids", 20),
        (vision_model(PaliGemmaConfig(text_config=dict(BASE), vision_config=dict(vision))), "token_type_ids", 720),
        (tiny_family("gpt2"), "token_type_ids", 720),  # which adds an embedding for each
    ]:
        zeros = {types: torch.zeros_like(question(1))}
        _, expected = ask(model, question(2), **zeros)
        with enable(model, bits=8, prefix_cache=1e8) as handle:
            ask(model, question(1), **zeros)
            model.base_model.rope_deltas = torch.tensor([[-5]])  # as a call with an image leaves it
            _, output = ask(model, question(2), **zeros)
        assert 720 - handle.stats.reused_tokens == read
        assert relative_error(torch.stack(output.logits), torch.stack(expected.logits)) < 0.03


def test_stats_say_why_a_call_missed():
    model = tiny_model()
    with enable(model, prefix_cache=1e8) as handle:
        for options, cause in [
            ({}, "nothing kept"),
            ({"num_beams": 2}, "beams"),
            ({"position_ids": tokens(720)}, "position_ids"),
        ]:
            ask(model, question(1), **options)
            assert cause in handle.stats.latest_miss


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
            assert 0 < held_bytes(handle._reuse.kept) <= 2.5 * size
        assert not held_bytes(copy.deepcopy(handle._reuse.kept))
    assert reads[:5] == [720, 720, 1, 720, 1]
    assert reads[5] >= 720 - 640  # its end has gone, and perhaps its last pages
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
