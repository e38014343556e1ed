"""`enable`: fresh caches for generate and pipelines, and the model as it was afterwards."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from transformers import DynamicCache, pipeline

from families import tiny_family
from helpers import digit_tokenizer, packed_tokens, relative_error, tiny_model, using
from tq_hf import TurboQuantCache, enable
from tq_hf.host.versions import CACHE_KEYWORD


def prompt(length=300, seed=0):
    return torch.randint(1, 128, (1, length), generator=torch.Generator().manual_seed(seed))


def generate(model, tokens, **options):
    torch.manual_seed(0)
    options = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True} | options
    return model.generate(tokens, attention_mask=torch.ones_like(tokens), **options)


@pytest.mark.parametrize(
    "mode",
    [
        {},
        {"do_sample": True, "num_return_sequences": 2},
        {"num_beams": 2},
        {"prompt_lookup_num_tokens": 3},
        {"prefill_chunk_size": 100},
    ],
    ids=lambda mode: "+".join(mode) or "greedy",
)
@pytest.mark.parametrize("size", [None, 400])
def test_every_call_gets_a_fresh_cache(mode, size):
    model = tiny_model()
    expected = generate(model, prompt(), **mode, **using(TurboQuantCache(model.config, bits=3, max_cache_len=size)))
    with enable(model, bits=3, max_cache_len=size):
        for _ in range(2):
            output = generate(model, prompt(), **mode)
            assert packed_tokens(output[CACHE_KEYWORD]) == 128
            assert torch.equal(torch.stack(output.logits), torch.stack(expected.logits))


def test_an_enabled_assistant_drafts_for_an_enabled_model():
    model, assistant = tiny_model(), tiny_model(seed=1)
    expected = generate(model, prompt(), **using(TurboQuantCache(model.config, bits=8)))
    with enable(model, bits=8), enable(assistant):
        assert torch.equal(generate(model, prompt(), assistant_model=assistant).sequences, expected.sequences)


def test_a_pipelines_prompts_and_threads_do_not_meet():
    model, prompts = tiny_model(), [prompt(300 + seed, seed) for seed in range(4)]

    def answer(tokens, **options):
        return model.generate(tokens, max_new_tokens=30, do_sample=False, **options)[0].tolist()

    alone = [answer(tokens, **using(TurboQuantCache(model.config, bits=2))) for tokens in prompts]
    texts = [" ".join(map(str, tokens[0].tolist())) for tokens in prompts]
    generator = pipeline("text-generation", model, tokenizer=digit_tokenizer(), device="cpu")
    with enable(model, bits=2), ThreadPoolExecutor(4) as pool:
        piped = generator(texts, max_new_tokens=30, do_sample=False, return_tensors=True)
        assert list(pool.map(answer, prompts)) == alone
    assert [result[0]["generated_token_ids"] for result in piped] == alone
    assert list(map(answer, prompts)) != alone


def test_the_callers_cache_is_left_alone_and_remove_restores_everything():
    model = tiny_family("gemma2")
    before = (
        set(vars(model)),
        dict(model._forward_pre_hooks),
        model.config.to_dict(),
        model.config._attn_implementation,
    )
    handle, users = enable(model), DynamicCache(config=model.config)
    assert generate(model, prompt(), **using(users))[CACHE_KEYWORD] is users
    with pytest.raises(ValueError, match="already enabled"):
        enable(model)
    twin = copy.deepcopy(model)
    handle.remove()
    handle.remove()
    assert before == (
        set(vars(model)),
        model._forward_pre_hooks,
        model.config.to_dict(),
        model.config._attn_implementation,
    )
    assert type(generate(model, prompt())[CACHE_KEYWORD]) is DynamicCache
    assert type(generate(twin, prompt())[CACHE_KEYWORD]) is TurboQuantCache


@pytest.mark.parametrize("length", [250, 300], ids=["crossing", "past it"])
def test_phi3_stays_compressed_when_it_drops_its_cache(length):
    model = tiny_family("phi3", original_max_position_embeddings=252)
    expected = generate(model, prompt(length))
    with enable(model, bits=8):
        output = generate(model, prompt(length))
    assert type(output[CACHE_KEYWORD]) is TurboQuantCache
    assert output[CACHE_KEYWORD].get_seq_length() == expected[CACHE_KEYWORD].get_seq_length()
    assert relative_error(torch.stack(output.logits), torch.stack(expected.logits)) < 0.03


@pytest.mark.filterwarnings("error:TurboQuantCache is decoding")
@pytest.mark.parametrize("family", ["gemma2", "gpt-oss"])
def test_capped_logits_and_sink_logits_are_fused(family):
    model = tiny_family(family, **({"attn_logit_softcapping": 0.05} if family == "gemma2" else {}))
    for name, weight in model.named_parameters():
        if name.endswith("sinks"):
            torch.nn.init.constant_(weight, 6.0)  # so that leaving either out would show
    expected = generate(model, prompt())
    with enable(model, bits=8):
        output = generate(model, prompt())
    assert output[CACHE_KEYWORD].describe().rows[1].attention == "fused"
    assert 0 < relative_error(torch.stack(output.logits), torch.stack(expected.logits)) < 0.003


def test_a_pickled_model_runs_where_nothing_is_registered_and_its_compression_can_be_removed(monkeypatch):
    model = tiny_family("gemma2")
    with enable(model):
        pickled = pickle.dumps(model)
    monkeypatch.delitem(transformers.AttentionInterface._global_mapping, "tq_hf")
    twin = pickle.loads(pickled)
    assert generate(twin, prompt())[CACHE_KEYWORD].describe().rows[1].attention == "fused"
    enable(twin).remove()
    assert type(generate(twin, prompt())[CACHE_KEYWORD]) is DynamicCache
    assert (twin.config._attn_implementation, twin._forward_pre_hooks) == ("eager", {})


def test_bad_options_fail_at_the_call_and_change_nothing():
    model = tiny_model()
    with pytest.raises(ValueError, match="from 2 to 8"):
        enable(model, bits=1)
    with pytest.raises(TypeError, match="bitz"):
        enable(model, bitz=4)
    with pytest.raises(TypeError, match=r"pass its \.model"):
        enable(object())
    assert not model._forward_pre_hooks


@pytest.mark.skipif(transformers.__version__.startswith("5.27"), reason="this version batches")
def test_continuous_batching_is_refused_on_an_older_transformers():
    model = tiny_model()
    with enable(model), pytest.raises(NotImplementedError, match=r"needs transformers 5\.27"):
        model.generate_batch([[1, 2, 3]], max_new_tokens=2)


def test_a_peft_model_is_compressed_with_its_adapter():
    from peft import LoraConfig, get_peft_model

    tokens = torch.randint(1, 128, (1, 300))
    plain = tiny_model().generate(tokens, max_new_tokens=8)
    model = get_peft_model(tiny_model(), LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)).eval()
    expected = model.generate(tokens, max_new_tokens=8)
    with enable(model, bits=8, prefix_cache=1 << 24):
        output = model.generate(tokens, max_new_tokens=8, return_dict_in_generate=True)
        with model.disable_adapter():
            assert torch.equal(model.generate(tokens, max_new_tokens=8), plain)
    assert torch.equal(output.sequences, expected)
    assert not torch.equal(plain, expected)
    assert packed_tokens(output[CACHE_KEYWORD]) == 128
