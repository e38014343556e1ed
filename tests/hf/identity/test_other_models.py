"""Files that one model made, and another of the same shape opens."""

import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from families import tiny_family
from helpers import FIXTURES, digit_tokenizer, llama_config, relative_error, tiny_model, waves
from tq_hf import Profile, TurboQuantCache, enable
from tq_hf.host.versions import CACHE_KEYWORD

TOKENS = torch.randint(1, 128, (1, 300), generator=torch.Generator().manual_seed(0))
GIVEN = {"config": lambda model: model.config, "model": lambda model: model}


def checkpoint(folder, seed=0, **options):
    tiny_model(seed=seed).save_pretrained(folder, **options)
    return AutoModelForCausalLM.from_pretrained(folder)


def saved(model, given, path):
    cache = TurboQuantCache(given, bits=8)
    with torch.no_grad():
        model(TOKENS, **{CACHE_KEYWORD: cache})
    cache.save(path)
    return path


@pytest.mark.parametrize("reader", GIVEN)
@pytest.mark.parametrize("writer", GIVEN)
def test_a_cache_opens_for_its_own_weights_wherever_they_lie_and_for_no_others(tmp_path, writer, reader):
    model = checkpoint(tmp_path / "first" / "final")
    path = saved(model, GIVEN[writer](model), tmp_path / "cache")
    shutil.copytree(tmp_path / "first" / "final", tmp_path / "moved")
    copies = [
        AutoModelForCausalLM.from_pretrained(tmp_path / "moved"),
        AutoModelForCausalLM.from_pretrained(tmp_path / "moved", dtype=torch.bfloat16),
        checkpoint(tmp_path / "sharded", max_shard_size="50KB"),
    ]
    for twin in copies:
        assert TurboQuantCache.load(path, GIVEN[reader](twin)).get_seq_length() == 300
    other = GIVEN[reader](checkpoint(tmp_path / "second" / "final", seed=1))
    with pytest.raises(ValueError, match=r"other weights.*check_model=False"):
        TurboQuantCache.load(path, other)
    assert TurboQuantCache.load(path, other, check_model=False).get_seq_length() == 300


def test_a_checkpoint_that_was_overwritten_is_another_model(tmp_path):
    model = checkpoint(tmp_path / "final")
    path = saved(model, model.config, tmp_path / "cache")
    checkpoint(tmp_path / "final", seed=1)
    with pytest.raises(ValueError, match="other weights"):
        TurboQuantCache.load(path, AutoConfig.from_pretrained(tmp_path / "final"))


def test_a_file_that_is_loaded_and_saved_again_still_knows_its_model(tmp_path):
    model = tiny_model()
    TurboQuantCache.load(saved(model, model, tmp_path / "cache"), model.config).save(tmp_path / "again")
    model.model.layers[1].mlp.up_proj.weight.data[40, 40] += 1
    with pytest.raises(ValueError, match="other weights"):
        TurboQuantCache.load(tmp_path / "again", model)


def test_a_cache_that_enable_hands_out_knows_that_its_model_was_trained(tmp_path):
    model = checkpoint(tmp_path / "base")
    model.model.layers[0].self_attn.k_proj.weight.data.mul_(2)
    with enable(model), torch.no_grad():
        outputs = [model(TOKENS), model.generate(TOKENS, max_new_tokens=1, return_dict_in_generate=True)]
    for output in outputs:
        output[CACHE_KEYWORD].save(tmp_path / "cache")
        assert TurboQuantCache.load(tmp_path / "cache", model).get_seq_length() == 300
        with pytest.raises(ValueError, match="other weights"):
            TurboQuantCache.load(tmp_path / "cache", AutoModelForCausalLM.from_pretrained(tmp_path / "base"))


def test_an_adapter_makes_another_model(tmp_path):
    lora = LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    model = get_peft_model(tiny_model(), lora).eval()
    path = saved(model, model, tmp_path / "cache")
    model.add_adapter("other", lora)
    assert TurboQuantCache.load(path, model).get_seq_length() == 300
    with model.disable_adapter(), pytest.raises(ValueError, match="other adapters"):
        TurboQuantCache.load(path, model)
    model.set_adapter("other")
    with pytest.raises(ValueError, match="other weights"):
        TurboQuantCache.load(path, model)


def test_another_models_profile_is_refused_unless_it_is_asked_for(tmp_path):
    model, other = checkpoint(tmp_path / "a" / "final"), checkpoint(tmp_path / "b" / "final", seed=1)
    path, text = tmp_path / "profile", " ".join(map(str, TOKENS[0].tolist() * 2))
    Profile.measure(model, digit_tokenizer(), [text]).save(path)
    shutil.copytree(tmp_path / "a" / "final", tmp_path / "moved")
    TurboQuantCache(AutoConfig.from_pretrained(tmp_path / "moved"), profile=path)
    for use in (TurboQuantCache, enable, lambda model, **options: TurboQuantCache(model.config, **options)):
        with pytest.raises(ValueError, match=r"other weights.*check_model=False"):
            use(other, profile=path)
    cache = TurboQuantCache(other, profile=Profile.load(path, check_model=False))
    cache.save(tmp_path / "cache")
    assert TurboQuantCache.load(tmp_path / "cache", other)._spec.profile == Profile.load(path)


def fixture_model(shift=0.0):
    """Its weights owe nothing to a random generator."""
    model = tiny_model(llama_config(16, layers=2, heads=1))
    for weight in model.parameters():
        weight.data = (torch.arange(weight.numel()).view(weight.shape) * 37 % 101 - 50) / 512 + shift
    return model


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_released_files_still_know_their_model(dtype):
    model, other = fixture_model().to(dtype), fixture_model(shift=0.125).to(dtype)
    cache = TurboQuantCache.load(FIXTURES / "cache-v6-weights.safetensors", model)
    assert 0 < relative_error(cache.layers[0].keys, waves(2, 1, 1, 140, 16)[0]) < 0.08
    assert TurboQuantCache(model, profile=FIXTURES / "profile-v3.safetensors").describe().rows[0].tiers
    with pytest.raises(ValueError, match="other weights"):
        TurboQuantCache.load(FIXTURES / "cache-v6-weights.safetensors", other)
    with pytest.raises(ValueError, match="other weights"):
        TurboQuantCache(other, profile=FIXTURES / "profile-v3.safetensors")


@pytest.mark.parametrize("max_cache_len", [None, 400])
@pytest.mark.parametrize(("written", "read"), [(torch.float32, torch.float16), (torch.bfloat16, torch.float32)])
@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3-next", "deepseek-v3"])
def test_a_file_goes_on_in_another_dtype(tmp_path, family, written, read, max_cache_len):
    writer, reader, logits = tiny_family(family).to(written), tiny_family(family).to(written).to(read), []
    for model in (writer, reader):
        cache = TurboQuantCache(model, bits=8, skip_layers=[-1], max_cache_len=max_cache_len)
        with torch.no_grad():
            model(TOKENS[:, :-2], **{CACHE_KEYWORD: cache})
            cache.save(tmp_path / "cache")
            cache = TurboQuantCache.load(tmp_path / "cache", reader)
            for token in TOKENS[:, -2:].split(1, 1):
                output = reader(token, **{CACHE_KEYWORD: cache})
        logits.append(output.logits.float())
    assert relative_error(*logits) < 0.15
