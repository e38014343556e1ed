"""Quantized, wrapped and nested models find their own prefixes and files, and never another's."""

import functools
import threading
import types

import accelerate
import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, Blip2Config, Blip2ForConditionalGeneration, OPTConfig

from helpers import ask, llama_config, packed_tokens, tiny_model, using
from tq_hf import TurboQuantCache, enable
from tq_hf.host.versions import CACHE_KEYWORD
from tq_hf.identity.state import state_of

PROMPT = torch.randint(1, 128, (1, 400), generator=torch.Generator().manual_seed(0))
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*quantiz")


def dynamically_quantized(scale=1.0):
    model = tiny_model()
    model.model.layers[0].self_attn.v_proj.weight.data *= scale  # which changes the scale, and no integer
    return torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear}, dtype=torch.qint8)


def test_weights_outside_parameters_tell_models_apart(tmp_path):
    model, twin, other = dynamically_quantized(), dynamically_quantized(), dynamically_quantized(2.0)
    assert state_of(model) == state_of(twin) != state_of(other)
    ask(model, PROMPT, **using(cache := TurboQuantCache(model)))
    cache.save(tmp_path / "cache")
    assert TurboQuantCache.load(tmp_path / "cache", twin).get_seq_length() == 403
    with pytest.raises(ValueError, match="other weights"):
        TurboQuantCache.load(tmp_path / "cache", other)


class Holder:
    def __init__(self, scale):
        self.scale = torch.tensor(scale)


@pytest.mark.parametrize(
    "holding",
    [Holder, np.float32, lambda scale: functools.partial(max, scale), lambda scale: types.SimpleNamespace(a=scale)],
)
def test_what_a_module_holds_is_read_whatever_it_lies_in(holding):
    def state(scale):
        model = tiny_model()
        model.model.norm.setting = holding(scale)
        return state_of(model)

    assert state(1.0) == state(1.0) != state(2.0)


def test_what_cannot_be_read_is_a_miss_that_says_why():
    model = tiny_model()
    model.model.norm.setting = threading.Lock()
    with enable(model, prefix_cache="10MB") as handle:
        assert [ask(model, PROMPT)[0] for _ in range(2)] == [400, 400]
    assert "model.norm holds a lock, which cannot be read" in handle.stats.latest_miss


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: accelerate.dispatch_model(model, {"model": "cpu", "lm_head": "cpu"}, force_hooks=True),
        lambda model: model.compile(backend="eager"),
    ],
    ids=["dispatched", "compiled"],
)
def test_a_wrapped_model_has_the_same_state_each_time(wrap):
    models = [tiny_model(), tiny_model(), tiny_model(seed=1)]
    for model in models:
        wrap(model)
    assert state_of(models[0]) == state_of(models[1]) != state_of(models[2])


def test_a_cache_made_from_a_config_knows_the_weights_that_filled_it(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    base, trained = (AutoModelForCausalLM.from_pretrained(tmp_path) for _ in range(2))
    for weight in trained.parameters():
        weight.data += 0.01
    ask(trained, PROMPT, **using(cache := TurboQuantCache(trained.config)))
    cache.save(tmp_path / "cache")
    with pytest.raises(ValueError, match="other weights"):
        TurboQuantCache.load(tmp_path / "cache", base)
    with torch.no_grad():
        trained(PROMPT[:, :1], **using(TurboQuantCache.load(tmp_path / "cache", trained.config)))
        loaded = TurboQuantCache.load(tmp_path / "cache", base.config)  # only the forward shows which model is meant
        with pytest.raises(ValueError, match="other weights"):
            base(PROMPT[:, :1], **using(loaded))
    assert loaded.get_seq_length() == 403


def test_a_model_that_hands_over_to_an_inner_one_is_compressed():
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = Blip2Config(
        vision_config=sizes | {"intermediate_size": 8, "image_size": 16, "patch_size": 8},
        qformer_config=sizes | {"intermediate_size": 8, "vocab_size": 8},
        text_config=OPTConfig(**sizes, ffn_dim=8, vocab_size=128).to_dict(),
        num_query_tokens=1,
        image_token_index=0,
    )
    model, prompt = Blip2ForConditionalGeneration(config).eval(), PROMPT.clone()
    prompt[0, 0] = 0
    with enable(model):
        output = model.generate(torch.randn(1, 3, 16, 16), prompt, max_new_tokens=2, return_dict_in_generate=True)
    assert packed_tokens(output[CACHE_KEYWORD]) == 256
    assert "generate" not in vars(model.language_model)


def test_a_generate_that_makes_its_own_caches_is_warned_of():
    model = tiny_model(llama_config())
    model.generate = lambda tokens: model.base_model(tokens, use_cache=True)
    with enable(model), pytest.warns(UserWarning, match="nothing was compressed"):
        model.generate(PROMPT)
