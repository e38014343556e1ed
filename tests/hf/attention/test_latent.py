"""Latent attention under `enable`, which never expands the history for every head."""

import copy
import importlib
import pickle

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, DynamicCache

from helpers import relative_error, tiny_model, using
from tq_hf import TurboQuantCache, enable
from tq_hf.identity.state import state_of
from tq_hf.spec.recipe import token_bits
from tq_kernels.allocations import Allocations

pytestmark = pytest.mark.filterwarnings("ignore:TurboQuantCache is decoding")
SIZES = {
    **{"hidden_size": 64, "intermediate_size": 64, "vocab_size": 128, "num_hidden_layers": 2, "initializer_range": 0.1},
    **{"num_attention_heads": 4, "num_key_value_heads": 4, "kv_lora_rank": 64, "q_lora_rank": 32},
    **{"qk_rope_head_dim": 16, "qk_nope_head_dim": 24, "v_head_dim": 32, "first_k_dense_replace": 2},
    **{"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None, "max_position_embeddings": 8192},
}


def latent_model(kind="deepseek_v3", **changes):
    return tiny_model(AutoConfig.for_model(kind, **SIZES | changes))


@torch.no_grad()
def logits(model, cache, steps=(300, 1, 5, 150, 1, 1), padding=(0, 0, 140)):
    """After a prompt come a token, some drafts, and a turn that is long enough to be expanded."""
    tokens = torch.randint(1, 128, (len(padding), sum(steps)), generator=torch.Generator().manual_seed(0))
    mask, seen, found = (torch.arange(sum(steps)) >= torch.tensor(padding)[:, None]).long(), 0, []
    for part in tokens.split(steps, 1):
        seen += part.shape[1]
        found.append(model(part, attention_mask=mask[:, :seen], **using(cache)).logits)
    return torch.cat(found[1:], 1)


def check_against_expanding(model, enabled=None, path="latent", **options):
    """The same pages must give the same logits, whether the projection meets the queries or the history."""
    enabled = enabled or model
    expected = logits(model, TurboQuantCache(enabled, **options))
    with enable(enabled):
        actual = logits(model, cache := TurboQuantCache(enabled, **options))
    assert {row.attention for row in cache.describe().rows} == {path}
    assert relative_error(actual, expected) < 0.01
    return actual


@pytest.mark.parametrize("kind", ["deepseek_v3", "deepseek_v2", "minicpm3", "youtu"])
def test_logits_are_those_of_the_full_cache(kind):
    model = latent_model(kind)
    assert relative_error(check_against_expanding(model, bits=8), logits(model, DynamicCache())) < 0.02


@pytest.mark.parametrize(
    "options",
    [{}, {"bits": 2.5}, {"max_cache_len": 600}, {"recipe": "paper-prod"}, {"backend": "torch", "sinks": 0}],
    ids=str,
)
def test_every_kind_of_page(options):
    check_against_expanding(latent_model(), **options)


def test_a_projection_with_a_bias():
    model = latent_model()
    for layer in model.model.layers:
        layer.self_attn.kv_b_proj.bias = torch.nn.Parameter(torch.randn(4 * 56))
    check_against_expanding(model)


def test_an_adapted_projection():
    settings = LoraConfig(target_modules=["kv_b_proj"], init_lora_weights=False, use_dora=True)
    model = get_peft_model(latent_model(), settings).eval()
    check_against_expanding(model, model.get_base_model())


def test_a_quantized_projection():
    model, four_bits = latent_model(), importlib.import_module("bitsandbytes").nn.Linear4bit
    for attention in (layer.self_attn for layer in model.model.layers):
        quantized = four_bits(64, 4 * 56, bias=False, compute_dtype=torch.float32, quant_type="nf4")
        quantized.load_state_dict(attention.kv_b_proj.state_dict())
        attention.kv_b_proj = quantized.to("cpu")
    check_against_expanding(model)


def test_a_projection_that_is_not_linear_still_gets_the_history():
    model = latent_model()
    for attention in (layer.self_attn for layer in model.model.layers):
        attention.kv_b_proj = torch.nn.Sequential(attention.kv_b_proj, torch.nn.ReLU())
    check_against_expanding(model, path="dense")


@pytest.mark.parametrize("tokens", [1, 200])
def test_the_peak_does_not_grow_with_heads_times_tokens(tokens):
    model, history = latent_model(num_attention_heads=64, num_key_value_heads=64), 6000
    with enable(model), torch.no_grad():
        cache = TurboQuantCache(model)
        for layer in range(2):
            cache.update(torch.randn(1, 1, history, 64), torch.randn(1, 1, history, 16), layer)
        model(torch.ones((1, 1), dtype=torch.long), **using(cache))
        with Allocations() as allocations:
            model(torch.ones((1, tokens), dtype=torch.long), **using(cache))
    assert allocations.peak_bytes < 64 * history * (40 + 32) * 4 / 4


@pytest.mark.parametrize("bits", [2.5, 4])
def test_the_rotary_channels_get_more_bits_within_the_ceiling(bits):
    cache = TurboQuantCache(AutoConfig.for_model("deepseek_v3", num_hidden_layers=1), bits=bits)
    cache.update(torch.randn(1, 1, 8, 512), torch.randn(1, 1, 8, 64), 0)
    latent, rotary = (token_bits(cache.layers[0].store.plan.codec(side)) for side in (0, 1))
    assert rotary / 64 > bits + 1.5
    assert bits - 0.25 < (latent + rotary) / 576 <= bits


def test_enabling_leaves_no_trace_and_survives_a_copy():
    model = latent_model()
    state = state_of(model)
    with enable(model):
        assert state_of(model) == state
        twins = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    assert "expand_kv" not in vars(model.model.layers[0].self_attn)
    for twin in twins:
        attention = twin.model.layers[0].self_attn
        assert attention.expand_kv.args == (attention,)
