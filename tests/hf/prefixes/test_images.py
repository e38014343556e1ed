"""Prefixes of prompts with images."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from families import BASE
from helpers import relative_error
from tq_hf import enable
from tq_hf.host.private import MEDIA_ENCODER

IMAGE_START, IMAGE = 119, 120
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
SQUARE = VISION | {"image_size": 32, "patch_size": 2}
ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
CONFIGS = {  # each image takes 256 tokens
    "llava": {
        "text_config": BASE | {"model_type": "llama"},
        "vision_config": SQUARE | {"model_type": "clip_vision_model"},
        "vision_feature_layer": -1,
        "image_token_index": IMAGE,
    },
    "idefics3": {
        "text_config": BASE | {"model_type": "llama"},
        "vision_config": SQUARE,
        "scale_factor": 1,
        "image_token_id": IMAGE,
        "pad_token_id": 0,
    },
    "qwen2_vl": {
        "text_config": BASE | {"head_dim": 16, "rope_parameters": ROPE},
        "vision_config": {"depth": 1, "embed_dim": 32, "hidden_size": 64, "num_heads": 2, "patch_size": 2},
        "vision_start_token_id": IMAGE_START,
        "image_token_id": IMAGE,
    },
    "gemma3": {
        "text_config": BASE | {"layer_types": ["full_attention"] * 2},
        "vision_config": SQUARE,
        "mm_tokens_per_image": 256,
        "image_token_index": IMAGE,
    },
}


def words(count, seed):
    return torch.randint(3, 100, (1, count), generator=torch.Generator().manual_seed(seed))


class Chat:
    def __init__(self, kind):
        torch.manual_seed(0)
        fields = {name: dict(value) if isinstance(value, dict) else value for name, value in CONFIGS[kind].items()}
        self.kind, self.model = kind, AutoModelForImageTextToText.from_config(AutoConfig.for_model(kind, **fields))
        for parameter in self.model.eval().parameters():
            if parameter.dim() > 1:  # so that an image matters
                parameter.data.normal_(std=0.1)
        self.encodes_first = hasattr(self.model, MEDIA_ENCODER)

    def media(self, prompt, seeds, grid=(32, 32)):
        pixels = torch.stack([torch.randn(3, 32, 32, generator=torch.Generator().manual_seed(seed)) for seed in seeds])
        types = (prompt == IMAGE).int()
        if self.kind == "qwen2_vl":
            patches = pixels.repeat(1, 8, 1, 1).view(-1, 24)
            grids = torch.tensor([[1, *grid]] * len(seeds))
            return {"pixel_values": patches, "image_grid_thw": grids, "mm_token_type_ids": types}
        more = {"token_type_ids": types} if self.kind == "gemma3" else {}
        return {"pixel_values": pixels[None] if self.kind == "idefics3" else pixels, **more}

    def ask(self, seeds, question=0, grid=(32, 32), **options):
        """Each image follows 150 tokens of text, and a question ends the prompt. Also counts the images encoded."""
        image = torch.tensor([[IMAGE_START] + [IMAGE] * 256])
        parts = [part for nth in range(len(seeds)) for part in (words(150, nth)[:, :-1], image)]
        prompt = torch.cat([*parts, words(150, len(seeds))[:, :20], words(140, 50 + question)], 1)
        options |= {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
        with torch.profiler.profile(record_shapes=True) as profile:  # a hook would turn reuse off
            output = self.model.generate(
                input_ids=prompt,
                attention_mask=torch.ones_like(prompt),
                prefix_allowed_tokens_fn=lambda row, tokens: [5],  # so that a near tie cannot part two answers
                **self.media(prompt, seeds, grid),
                **options,
            )
        convolved = [event.input_shapes[0] for event in profile.events() if event.name == "aten::convolution"]
        self.encoded = sum(shape[0] for shape in convolved) // (1024 if self.kind == "qwen2_vl" else 1)
        return torch.stack(output.logits)


@pytest.fixture(params=CONFIGS)
def chat(request):
    return Chat(request.param)


def reuse_in(chat, handle, *arguments, **options):
    before = handle.stats.reused_tokens
    return chat.ask(*arguments, **options), handle.stats.reused_tokens - before


@pytest.mark.parametrize("max_cache_len", [None, 700])
def test_other_questions_about_an_image_neither_read_nor_encode_it_again(chat, tmp_path, max_cache_len):
    for question in range(3):
        expected = chat.ask([1], question)
        with enable(chat.model, bits=8, prefix_folder=tmp_path, max_cache_len=max_cache_len) as handle:
            logits = chat.ask([1], question if chat.encodes_first else 0)
        assert chat.encoded == (question == 0)
        assert question == 0 or handle.stats.reused_tokens >= 406
        assert not chat.encodes_first or relative_error(logits, expected) < 0.03


def test_another_image_behind_the_same_tokens_is_read(chat):
    expected = chat.ask([2])
    assert relative_error(chat.ask([1]), expected) > 0.1
    with enable(chat.model, bits=8, prefix_cache=1e8) as handle:
        chat.ask([1])
        logits, reused = reuse_in(chat, handle, [2])
    assert reused <= 150
    assert relative_error(logits, expected) < 0.03


def test_only_a_further_image_is_encoded(chat):
    expected = chat.ask([1, 2])
    with enable(chat.model, bits=8, prefix_cache=1e8) as handle:
        chat.ask([1])
        logits, reused = reuse_in(chat, handle, [1, 2])
    goes_on = chat.encodes_first and chat.kind != "gemma3"  # whose images see ahead, and so need a first forward
    assert (reused >= 406, chat.encoded) == ((True, 1) if goes_on else (False, 2))
    assert relative_error(logits, expected) < 0.03


def test_a_prefix_that_ends_within_an_image_gives_the_right_answer(chat):
    expected = chat.ask([1], question=1)
    with enable(chat.model, bits=8, prefix_cache=1e8) as handle:
        chat.ask([1])
        memory = handle._reuse.kept.memory
        for name in [name for name, (piece, _) in memory._pieces.items() if "ends" in piece.header]:
            memory.discard(name)
        logits, reused = reuse_in(chat, handle, [1], question=1)
    assert reused == (384 if chat.encodes_first and chat.kind != "gemma3" else 0)
    assert relative_error(logits, expected) < 0.03


def test_the_same_pixels_at_other_positions_are_read():
    chat = Chat("qwen2_vl")
    with enable(chat.model, bits=8, prefix_cache=1e8) as handle:
        chat.ask([1])
        assert reuse_in(chat, handle, [1], grid=(16, 64))[1] <= 150


def test_beams_over_an_image_use_no_prefix(chat):
    expected = chat.ask([1], num_beams=2)
    with enable(chat.model, bits=8, prefix_cache=1e8) as handle:
        chat.ask([1])
        logits, reused = reuse_in(chat, handle, [1], num_beams=2)
    assert reused == 0
    assert relative_error(logits[0], expected[0]) < 0.03
