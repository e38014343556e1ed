"""tq-serve on models that are not like Llama."""

import base64
import io
from unittest import mock

import pytest
import torch
from PIL import Image
from transformers import CLIPImageProcessor, LlavaConfig, LlavaForConditionalGeneration, LlavaProcessor

from families import BASE, FAMILIES, tiny_family
from helpers import digit_tokenizer
from servers import byte_tokenizer, running_server
from tq_hf import enable
from tq_hf.cache.spec import CacheSpec
from tq_hf.identity.state import state_of
from tq_hf.server.worker import kept

TOKENS = torch.arange(1, 801) * 7 % 127 + 1
IN_TURN = "requests are served in turn, each with a compressed cache"
TURN_START = "<|im_start|>assistant\n"  # without it, transformers takes the whole prompt for a Qwen's answer


def saved(family, folder):
    tokenizer = digit_tokenizer()
    tokenizer.add_tokens([TURN_START])
    tokenizer.chat_template = "{{ messages[0].content }} {{ " + repr(TURN_START) + " }}"
    window = {"sliding_window": 450} if "sliding_window" in FAMILIES[family][1] else {}
    model = tiny_family(family, vocab_size=len(tokenizer), max_position_embeddings=2048, **window)
    model.save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    return model, str(folder / "model")


@pytest.mark.filterwarnings("ignore:TurboQuantCache is decoding")
@pytest.mark.parametrize(
    ("family", "said"),
    [
        ("qwen3-next", IN_TURN),
        pytest.param("deepseek-v3", IN_TURN, marks=pytest.mark.slow),
        pytest.param("gemma3", "fit in the compressed pool", marks=pytest.mark.slow),
        pytest.param("gpt-oss", "fit in the compressed pool", marks=pytest.mark.slow),
    ],
)
def test_a_client_gets_the_compressed_models_answer(family, said, tmp_path):
    model, name = saved(family, tmp_path)
    with enable(model):
        prompt = torch.tensor([[*TOKENS, model.config.vocab_size - 1]])
        expected = model.generate(prompt, max_new_tokens=6)[0, -6:].tolist()
    with running_server([], name, tmp_path) as server:
        question = " ".join(map(str, TOKENS.tolist()))
        whole = server.ask(question, 6)
        assert list(map(int, whole.choices[0].message.content.split())) == expected
        assert whole.usage.completion_tokens == 6
        afresh = server.ask(question, 6, stream=True, extra_body={"cache_salt": "so that it is rounded alike"})
        parts = [chunk.choices[0].delta.content or "" for chunk in afresh if chunk.choices]
        assert list(map(int, "".join(parts).split())) == expected
        log = server.log.read_text()
    assert said in log
    assert "One row of 1,024 tokens takes" in log
    assert "Traceback" not in log


def saved_llava(folder):
    """Each image takes 256 tokens."""
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    template = "{% for part in messages[0].content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    images = CLIPImageProcessor(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32})
    LlavaProcessor(images, tokenizer, 2, "default", template, num_additional_image_tokens=1).save_pretrained(folder)
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlavaConfig(
        text_config=BASE | {"model_type": "llama", "vocab_size": len(tokenizer)},
        vision_config=vision | {"model_type": "clip_vision_model", "image_size": 32, "patch_size": 2},
        vision_feature_layer=-1,
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
    )
    LlavaForConditionalGeneration(config).save_pretrained(folder)
    return str(folder)


def test_a_second_question_reuses_an_image_and_another_image_is_read(tmp_path):
    with running_server([], saved_llava(tmp_path / "model"), tmp_path) as server:

        def cached_tokens(colour, question):
            picture = io.BytesIO()
            Image.new("RGB", (32, 32), colour).save(picture, "PNG")
            image = {"url": f"data:image/png;base64,{base64.b64encode(picture.getvalue()).decode()}"}
            content = [{"type": "image_url", "image_url": image}, {"type": "text", "text": question * 30}]
            return server.ask(content, 2).usage.prompt_tokens_details.cached_tokens

        assert cached_tokens("red", "What is it? ") == 0
        assert cached_tokens("red", "Is it old? ") >= 256
        assert cached_tokens("blue", "What is it? ") == 0


@pytest.mark.slow
def test_an_automatic_profile_is_measured_once(tmp_path):
    from transformers import AutoTokenizer

    from tq_eval.inputs.paper import SMALL_MODEL

    tokenizer = AutoTokenizer.from_pretrained(SMALL_MODEL)
    tiny_family("llama", vocab_size=len(tokenizer)).save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    for is_first in (True, False):
        with running_server(["--profile", "auto"], str(tmp_path / "model"), tmp_path) as server:
            assert server.ask("Hello", 2).choices
            assert ("measuring a profile" in server.log.read_text()) == is_first
    assert len(list((tmp_path / "assets/tq-hf/profiles").rglob("*.safetensors"))) == 1


def test_a_basis_is_fitted_once_for_its_weights_and_options_and_again_if_its_file_is_damaged(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", str(tmp_path))
    model, fit = tiny_family("llama"), mock.Mock(wraps=kept.calibrate)
    monkeypatch.setattr(kept, "calibrate", fit)

    def calibration(**options):
        return kept.kept_calibration(model, CacheSpec.of(model.config, **options), state_of(model), needs_basis=True)

    first, again = (calibration() for _ in range(2))
    torch.testing.assert_close(again, first, rtol=0, atol=0)
    assert fit.call_count == 1
    next(tmp_path.rglob("*.safetensors")).write_bytes(b"half a file")
    calibration()
    calibration(recipe="paper")
    model.model.layers[0].self_attn.k_proj.weight.data.mul_(2)
    calibration()
    assert fit.call_count == 4
