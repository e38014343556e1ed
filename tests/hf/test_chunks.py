"""`enable` reads a long prompt in chunks, and that changes nothing but the memory."""

import pytest
import torch
import transformers
from transformers import AutoModelForImageTextToText, Gemma3Config, LlavaConfig, PaliGemmaConfig, Qwen2VLConfig

from families import BASE, tiny_family
from helpers import counting_reads, llama_config, packed_tokens, relative_error, tiny_model, using, without_trials
from tq_eval.bench.shapes import llama_8b
from tq_hf import TurboQuantCache, enable
from tq_hf.host.versions import CACHE_KEYWORD
from tq_hf.prefill.chunks import automatic_chunk
from tq_kernels.allocations import Allocations

LONG = {"max_position_embeddings": 8192}
ENCODES_IMAGES_FIRST = hasattr(transformers.GenerationMixin, "_supports_mm_encoder_outputs")


def tokens(length, rows=1):
    return torch.randint(1, 120, (rows, length), generator=torch.Generator().manual_seed(length))


def answer(model, prompt=None, **options):
    """The tokens of each forward, and the output."""
    torch.manual_seed(0)
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True} | options
    with counting_reads(model) as reads:
        output = model.generate(prompt, **options)
    return without_trials(reads), output


def error(output, expected):
    return relative_error(torch.stack(output.logits), torch.stack(expected.logits))


def reads_that_change_nothing(model, prompt=None, *, chunk=100, **options):
    """With a cache that stays exact, so that only the cuts could show."""
    _, expected = answer(model, prompt, **options)
    with enable(model, memory="1GB", prefill_chunk_size=chunk):
        reads, output = answer(model, prompt, **options)
    assert error(output, expected) < 1e-4
    return reads


@pytest.mark.parametrize(
    ("setting", "call", "length", "chunks"),
    [
        ({}, {}, 1300, [512, 512, 276]),
        ({}, {}, 1024, [1024]),
        ({"prefill_chunk_size": 600}, {}, 700, [600, 100]),
        ({"prefill_chunk_size": None}, {}, 1300, [1300]),
        ({"prefill_chunk_size": None}, {"prefill_chunk_size": 1000}, 1300, [1000, 300]),
        ({}, {"prefill_chunk_size": None}, 1300, [1300]),
        ({"max_cache_len": 1400}, {}, 1300, [512, 512, 276]),
    ],
    ids=str,
)
def test_the_chunks_are_those_asked_for(setting, call, length, chunks):
    model = tiny_model()
    _, expected = answer(model, tokens(length))
    with enable(model, bits=8, **setting):
        reads, output = answer(model, tokens(length), **call)
    assert reads == [*chunks, 1, 1]
    assert packed_tokens(output[CACHE_KEYWORD]) == (length - 62) // 128 * 128
    assert error(output, expected) < 0.03


@pytest.mark.parametrize("size", [0, -1, 1.5, "big", True])
def test_a_bad_chunk_is_refused_at_the_call(size):
    with pytest.raises(ValueError, match="prefill_chunk_size"):
        enable(tiny_model(), prefill_chunk_size=size)


def test_a_gpu_gets_longer_chunks_for_a_narrower_model_and_rows_share_them():
    assert [automatic_chunk(llama_8b(), "cuda", rows=rows) for rows in (1, 4, 64)] == [2048, 512, 128]
    assert automatic_chunk(llama_config(), "cuda", rows=1) == 8192


MODES = {
    "greedy": {},
    "samples": {"do_sample": True, "num_return_sequences": 2},
    "beams": {"num_beams": 2},
    "lookup": {"prompt_lookup_num_tokens": 3},
    "guidance": {"guidance_scale": 1.5, "negative_prompt_ids": tokens(350)},
}


@pytest.mark.parametrize("family", ["llama", "gemma3", "gemma4", "qwen3-next", "deepseek-v3"])
@pytest.mark.parametrize("mode", MODES)
def test_every_way_to_generate_reads_in_chunks(family, mode):
    if (family, mode) == ("qwen3-next", "lookup") and not ENCODES_IMAGES_FIRST:
        pytest.skip("this transformers cannot take back a recurrent layer's drafts")
    prompt = tokens(150).repeat(1, 3)
    assert max(reads_that_change_nothing(tiny_family(family), prompt, **MODES[mode])) == 100


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3-next"])
@pytest.mark.parametrize("max_cache_len", [None, 800])
def test_a_padded_batch_is_read_in_chunks_into_pages(family, max_cache_len):
    model, mask = tiny_family(family), (torch.arange(700) >= torch.tensor([[0], [255], [690]])).long()
    _, expected = answer(model, tokens(700, rows=3), attention_mask=mask)
    with enable(model, bits=8, prefill_chunk_size=256, max_cache_len=max_cache_len):
        reads, output = answer(model, tokens(700, rows=3), attention_mask=mask)
    assert reads == [256, 256, 188, 1, 1]
    assert error(output, expected) < 0.03


def test_embeddings_are_read_in_chunks():
    model, seen = tiny_model(), []
    model.model.norm.register_forward_hook(lambda module, inputs, output: seen.append(output.shape[1]))
    reads_that_change_nothing(model, inputs_embeds=torch.randn(1, 250, 64))
    assert seen[-5:] == [100, 100, 50, 1, 1]


def test_a_drafting_model_reads_in_chunks_too():
    model, assistant = tiny_model(), tiny_model(seed=1)
    _, expected = answer(model, tokens(450), assistant_model=assistant)
    with enable(model, memory="1GB", prefill_chunk_size=100), counting_reads(assistant) as drafted:
        reads, output = answer(model, tokens(450), assistant_model=assistant)
    assert (max(reads), max(drafted), assistant._forward_pre_hooks) == (100, 100, {})
    assert error(output, expected) < 1e-4


@pytest.mark.parametrize("options", [{"memory": "1.2MB"}, {"bits": 8, "skip_layers": [3]}, {"max_cache_len": 600}])
def test_a_model_that_drafts_with_its_first_layers(options):
    model = tiny_model(llama_config(layers=4))
    with enable(model, prefill_chunk_size=100, **options):
        _, expected = answer(model, tokens(450))
        reads, output = answer(model, tokens(450), assistant_early_exit=1)
        assert answer(model, tokens(450))[1][CACHE_KEYWORD].get_seq_length() == 452
    assert max(reads) == 100
    assert packed_tokens(output[CACHE_KEYWORD]) == 384
    assert relative_error(output.logits[0], expected.logits[0]) < 0.5


def test_outputs_for_each_token_and_the_callers_own_cache_are_left_whole():
    model = tiny_model()
    with enable(model, prefill_chunk_size=100):
        reads, output = answer(model, tokens(450), output_hidden_states=True)
        assert (reads[0], output.hidden_states[0][0].shape[1]) == (450, 450)
        assert answer(model, tokens(450), **using(TurboQuantCache(model.config)))[0][0] == 450
        assert answer(model, tokens(450), synced_gpus=False)[0][0] == 100
        with torch.no_grad():
            assert model(tokens(450)).logits.shape[1] == 450


def test_a_model_that_looks_ahead_is_read_whole():
    model = tiny_model(llama_config(layers=2, is_causal=False))
    assert reads_that_change_nothing(model, tokens(450))[0] == 450


LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 16, "long_factor": [3.0] * 16}


@pytest.mark.parametrize(
    ("length", "padding", "chunks"), [(240, 0, [100, 100, 40]), (450, 0, [300, 100, 50]), (450, 60, [400, 50])]
)
def test_every_chunk_has_the_rotary_frequencies_of_the_whole_prompt(length, padding, chunks):
    model = tiny_family("phi3", original_max_position_embeddings=250, rope_parameters=dict(LONGROPE), hidden_size=128)
    mask = (torch.arange(length) >= padding).long()[None]
    assert reads_that_change_nothing(model, tokens(length), attention_mask=mask)[:-2] == chunks


def test_frequencies_that_follow_the_length_keep_a_prompt_whole():
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
    model = tiny_model(llama_config(max_position_embeddings=300, rope_parameters=rope))
    assert [reads_that_change_nothing(model, tokens(length))[0] for length in (280, 450)] == [100, 450]


def with_images(kind, starts):
    """A model, and a prompt of 450 tokens in which an image of 4 begins at each of these places."""
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"image_size": 16, "patch_size": 8}
    prompt, types = tokens(450), torch.zeros((1, 450), dtype=torch.long)
    for start in starts:
        prompt[0, start : start + 4], types[0, start : start + 4] = 127, 1
    inputs = {"input_ids": prompt, "pixel_values": torch.randn(len(starts), 3, 16, 16)}
    if kind == "llava":
        config = LlavaConfig(text_config=dict(BASE), vision_config=vision, image_token_id=127, vision_feature_layer=-1)
    elif kind == "gemma3":
        text = BASE | {"layer_types": ["full_attention"] * 2}
        config = Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4, image_token_index=127)
        inputs["token_type_ids"] = types
    elif kind == "paligemma":
        vision["vision_use_head"] = False
        config = PaliGemmaConfig(text_config=dict(BASE), vision_config=vision, image_token_index=127, projection_dim=64)
        inputs["token_type_ids"] = torch.zeros_like(types)
    else:
        rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
        vision = {"depth": 1, "embed_dim": 32, "hidden_size": 64, "patch_size": 2, "num_heads": 2}
        text = BASE | {"head_dim": 16, "rope_parameters": rope}
        config = Qwen2VLConfig(text_config=text, vision_config=vision, image_token_id=127)
        inputs |= {"pixel_values": torch.randn(16 * len(starts), 24), "mm_token_type_ids": types}
        inputs["image_grid_thw"] = torch.tensor([[1, 4, 4]] * len(starts))
    model = AutoModelForImageTextToText.from_config(config).eval()
    for name, weight in model.named_parameters():
        if "mm_input_projection" in name:
            torch.nn.init.normal_(weight)  # it starts at zero, which would hide the image
    return model, inputs


@pytest.mark.parametrize(("kind", "longest"), [("llava", 100), ("qwen2-vl", 100), ("gemma3", 300), ("paligemma", 450)])
@pytest.mark.parametrize("beams", [1, 2])
def test_images_are_cut_only_where_that_is_right(kind, longest, beams):
    if (kind, beams) == ("qwen2-vl", 2) and not ENCODES_IMAGES_FIRST:
        pytest.skip("this transformers counts a beam's images by a token that the prompt lacks")
    model, inputs = with_images(kind, starts=[10, 198])
    reads = reads_that_change_nothing(model, num_beams=beams, **inputs)
    assert max(reads) == (longest if ENCODES_IMAGES_FIRST else 450)


@pytest.mark.parametrize("family", ["llama", "qwen3-next"])
@pytest.mark.parametrize("max_cache_len", [None, 900])
def test_a_prompt_in_chunks_leaves_and_reuses_its_prefix(family, max_cache_len):
    model, prompt = tiny_family(family), tokens(840)
    _, expected = answer(model, prompt)
    with enable(model, bits=8, prefix_cache="100MB", max_cache_len=max_cache_len) as handle:
        answer(model, prompt[:, :500], max_new_tokens=1, prefill_chunk_size=200)
        reads, output = answer(model, prompt, prefill_chunk_size=200)
    assert (handle.stats.reused_tokens, sum(reads[:-2]), max(reads) <= 200) == (500, 340, True)
    assert error(output, expected) < 0.03


def peak_bytes(model, prompt, **options):
    with Allocations() as allocations:
        model.generate(prompt, max_new_tokens=1, **options)
    return allocations.peak_bytes


@pytest.mark.parametrize("options", [{}, {"prefill_chunk_size": None}, {"max_cache_len": 6100}], ids=str)
def test_a_small_hit_costs_no_more_memory_than_a_miss(options):
    model, prompt = tiny_model(llama_config(layers=2, intermediate_size=1024, **LONG)), tokens(6000)
    with enable(model, prefix_cache="100MB", **options):
        miss = peak_bytes(model, prompt)
    with enable(model, prefix_cache="100MB", **options) as handle:
        model.generate(prompt[:, :5], max_new_tokens=1)
        hit = peak_bytes(model, prompt)
    assert handle.stats.reused_tokens == 5
    assert hit <= 1.01 * miss


@pytest.mark.parametrize("max_cache_len", [None, 6100])
def test_chunks_lower_the_peak_also_with_padding(max_cache_len):
    model, prompt = tiny_model(llama_config(layers=2, intermediate_size=1024, **LONG)), tokens(6000)
    mask, stock = (torch.arange(6000) >= 3).long()[None], peak_bytes(model, prompt)
    with enable(model, max_cache_len=max_cache_len):
        assert peak_bytes(model, prompt, attention_mask=mask) < stock / 4


def test_a_compiled_forward_on_a_fixed_cache_gets_its_prompt_whole_also_with_prefixes():
    model = tiny_family("gemma3")
    _, expected = answer(model, tokens(700))
    torch._dynamo.reset()
    model.forward = torch.compile(model.forward, backend="eager", fullgraph=True)
    with enable(model, bits=8, max_cache_len=800, prefill_chunk_size=100, prefix_cache="10MB"):
        output = model.generate(tokens(700), max_new_tokens=3, output_logits=True, return_dict_in_generate=True)
    assert error(output, expected) < 0.03
