"""`estimate` and `memory=` against what caches really hold."""

import contextlib
import functools
import re
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import GenerationConfig, LogitsProcessor, MllamaConfig, MllamaForConditionalGeneration

from families import BASE, EXPERTS, tiny_family
from helpers import ask, llama_config, packed_tokens, tiny_model, using
from tq_hf import TurboQuantCache, enable
from tq_hf.budget import free
from tq_hf.host.versions import CACHE_KEYWORD
from tq_hf.memory import held_bytes
from tq_kernels.allocations import Allocations

MODELS = {
    "full": lambda: tiny_family("llama"),
    "exact window": lambda: tiny_family("gemma3"),
    "ring": lambda: tiny_family("gemma3", sliding_window=450, max_position_embeddings=4096),
    "recurrent": lambda: tiny_family("qwen3-next"),
    "large keys": lambda: large_keys(tiny_family("llama")),
}


def large_keys(model):
    model.model.layers[0].self_attn.k_proj.weight.data *= 60
    return model


@functools.cache
def model_of(kind):
    return MODELS[kind]()


class Peak(LogitsProcessor):
    """Of every cache that is made while it watches, after each forward."""

    def __init__(self, monkeypatch):
        self.caches, self.most, build = [], 0, TurboQuantCache._build
        monkeypatch.setattr(
            TurboQuantCache, "_build", lambda cache, *args: (build(cache, *args), self.caches.append(cache))
        )

    def __call__(self, tokens, scores):
        self.most = max(self.most, self.caches[-1].nbytes)
        return scores


@settings(max_examples=30, deadline=None, derandomize=True)
@given(
    kind=st.sampled_from(list(MODELS)),
    rows=st.integers(1, 3),
    beams=st.integers(1, 3),
    prompt=st.integers(1, 900) | st.sampled_from([185, 441, 825]),
    answer=st.integers(1, 20),
    share=st.floats(0.15, 1.2),
)
def test_memory_is_never_exceeded_and_exact_whenever_that_fits(kind, rows, beams, prompt, answer, share):
    model = model_of(kind)
    tokens = torch.randint(1, 128, (rows, prompt), generator=torch.Generator().manual_seed(prompt))
    how = {"max_new_tokens": answer, "num_beams": beams, "attention_mask": torch.ones_like(tokens)}
    with pytest.MonkeyPatch.context() as monkeypatch:
        exact_peak = Peak(monkeypatch)
        with enable(model, memory="1GB"):
            exact = model.generate(tokens, logits_processor=[exact_peak], **how)
        assert torch.equal(exact, model.generate(tokens, **how))
        memory, peak = int(share * exact_peak.most), Peak(monkeypatch)
        try:
            with enable(model, memory=memory):
                output = model.generate(tokens, logits_processor=[peak], **how)
        except ValueError as refusal:
            assert (peak.most, share < 1) == (0, True)
            memory = int(re.search(r"at least ([\d,]+)\.", str(refusal))[1].replace(",", ""))
            with enable(model, memory=memory):
                output = model.generate(tokens, logits_processor=[peak], **how)
    assert 0 < peak.most <= memory
    if share >= 1:
        assert not packed_tokens(peak.caches[-1])
        assert torch.equal(output, exact)


def test_less_memory_means_fewer_bits_and_little_of_it_is_left_unused():
    model, prompt, held = tiny_model(), torch.randint(1, 128, (1, 3000)), []
    for memory in (1_600_000, 1_200_000, 900_000):
        with enable(model, memory=memory):
            held.append(ask(model, prompt)[1][CACHE_KEYWORD].nbytes / memory)
    assert all(0.7 < share <= 1 for share in held)


def test_a_prefix_is_reused_only_at_its_own_widths():
    model, prompt = tiny_model(), torch.randint(1, 128, (1, 3000))
    with enable(model, memory="1.2MB", prefix_cache="20MB"):
        ask(model, prompt[:, :400])
        assert ask(model, prompt[:, :410])[0] <= 10
        assert ask(model, prompt)[0] == 3000
        read, output = ask(model, prompt)
    assert read < 200
    assert output[CACHE_KEYWORD].nbytes <= 1.2e6


@pytest.mark.parametrize("kind", ["full", "ring"])
def test_an_exact_cache_that_memory_chose_can_be_saved(tmp_path, kind):
    model, prompt = model_of(kind), torch.randint(1, 128, (1, 500))
    with enable(model, memory="1GB"):
        cache = ask(model, prompt)[1][CACHE_KEYWORD]
    cache.save(tmp_path / "cache")
    with torch.no_grad():
        caches = (cache, TurboQuantCache.load(tmp_path / "cache", model))
        assert torch.equal(*(model(prompt[:, :1], **using(cache)).logits for cache in caches))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"memory": "2GB", "bits": 4}, "cannot be given with bits"),
        ({"memory": "2GB", "max_cache_len": 100}, "cannot be given with max_cache_len"),
        ({"memory": "plenty"}, 'memory must be a number of bytes, or text such as "2GB"'),
        ({"memory": -1}, "memory must be"),
        ({"memory": float("nan")}, "memory must be"),
        ({"prefix_cache": True}, "prefix_cache must be"),
    ],
)
def test_bad_sizes_are_refused_at_the_call(options, message):
    with pytest.raises(ValueError, match=message):
        enable(tiny_model(), **options)


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize(("prompt", "answer"), [(820, 10), (690, 140), (100, 20)])
def test_the_estimate_is_the_peak_on_the_way(monkeypatch, kind, prompt, answer):
    model = model_of(kind)
    promised, peak = TurboQuantCache.estimate(model, prompt + answer), Peak(monkeypatch)
    tokens = torch.randint(1, 128, (1, prompt))
    model.generate(tokens, max_new_tokens=answer, logits_processor=[peak], **using(TurboQuantCache(model)))
    assert peak.most <= promised <= (1.15 if prompt > 200 else 1.6) * peak.most


def held_at_once(model, *prompt, **options):
    """The most that all of a call's live caches hold between forwards."""
    caches, peaks = weakref.WeakSet(), []

    def measure(module, inputs, output):
        caches.add(output[CACHE_KEYWORD])
        peaks.append(sum(map(held_bytes, caches)))

    with contextlib.ExitStack() as hooks:
        for watched in {model, options.get("assistant_model", model)}:
            hooks.enter_context(watched.register_forward_hook(measure))
        model.generate(*prompt, **{"max_new_tokens": 40} | options)
    return max(peaks)


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"guidance_scale": 1.5, "negative_prompt_ids": torch.randint(1, 128, (1, 1500))},
        lambda: {"assistant_early_exit": 1},
        lambda: {"assistant_model": tiny_model(llama_config(dim=32, heads=1), seed=1)},
    ],
    ids=["guidance", "early exit", "assistant"],
)
def test_memory_holds_for_all_the_caches_of_a_call(options):
    model, prompt = tiny_model(), torch.randint(1, 128, (1, 2000))
    with enable(model, memory=1_600_000):
        assert 1_100_000 < held_at_once(model, prompt, **options()) <= 1_600_000


def test_memory_holds_for_the_cache_that_phi3_makes_later():
    model, caches = tiny_family("phi3", original_max_position_embeddings=252), []
    model.register_forward_hook(lambda module, inputs, output: caches.append(output[CACHE_KEYWORD].nbytes))
    with enable(model, memory=400_000):
        model.generate(torch.randint(1, 128, (1, 250)), max_new_tokens=300)
    assert 150_000 < max(caches) <= 400_000  # on 5.17 the later cache gets only the new tokens


@pytest.mark.parametrize("change", [lambda model: model.float(), lambda model: model.double()])
def test_memory_follows_a_model_that_is_cast(change):
    model = tiny_model(dtype=torch.bfloat16)
    with enable(model, memory=1_100_000):
        change(model)
        assert held_at_once(model, torch.randint(1, 128, (1, 800))) <= 1_100_000


def test_memory_counts_an_image_that_has_no_tokens():
    vision = {"hidden_size": 16, "num_hidden_layers": 2, "num_global_layers": 1, "attention_heads": 2, "patch_size": 2}
    vision |= {"intermediate_size": 16, "vision_output_dim": 32, "image_size": 32, "intermediate_layers_indices": [0]}
    text = BASE | {"num_hidden_layers": 3, "hidden_size": 128, "cross_attention_layers": [1], "bos_token_id": 1}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4}
    model = MllamaForConditionalGeneration(MllamaConfig(vision_config=vision, text_config=text, image_token_index=127))
    image = {"pixel_values": torch.randn(1, 1, 4, 3, 32, 32), "aspect_ratio_ids": torch.tensor([[6]])}
    image |= {"aspect_ratio_mask": torch.ones(1, 1, 4).long(), "cross_attention_mask": torch.ones(1, 50, 1, 4).long()}
    with enable(model.eval(), memory=400_000):
        assert 200_000 < held_at_once(model, torch.randint(1, 127, (1, 50)), max_new_tokens=3, **image) <= 400_000


def test_a_learned_prompt_that_would_pass_the_memory_is_refused():
    from peft import PromptTuningConfig, get_peft_model

    model = get_peft_model(tiny_model(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=500)).eval()
    with enable(model, memory=300_000), pytest.raises(ValueError, match="beyond `memory`"):
        model.generate(input_ids=torch.randint(1, 128, (1, 50)), max_new_tokens=3)


@pytest.mark.skipif(not hasattr(GenerationConfig(), "use_mtp"), reason="this transformers has no use_mtp")
@pytest.mark.parametrize("options", [{"bits": 8}, {"memory": "600kB"}], ids=str)
def test_a_model_drafts_with_its_own_predictor(monkeypatch, options):
    from transformers.modeling_layers import MtpModel

    model, prompt = tiny_family("deepseek-v3", num_mtp_layers=1, **EXPERTS), torch.randint(1, 128, (1, 1000))
    monkeypatch.setattr(MtpModel, "from_pretrained", lambda main, **where: MtpModel(main, 1).eval())
    expected = model.generate(prompt, max_new_tokens=4)
    with enable(model, prefill_chunk_size=200, **options):
        output = model.generate(prompt, max_new_tokens=4, use_mtp=True, return_dict_in_generate=True)
    assert packed_tokens(output[CACHE_KEYWORD]) == 896
    assert torch.equal(output.sequences, expected)


def test_auto_takes_fewer_bits_as_less_is_free_and_stays_within_it(monkeypatch):
    model, prompt, held = tiny_model(llama_config(layers=32)), torch.randint(1, 128, (1, 2500)), []
    monkeypatch.setattr("tq_hf.budget.budget._COMPILER_BYTES", 0)
    with enable(model, memory="auto"):
        for room in (1 << 30, 35_000_000, 25_000_000):
            monkeypatch.setattr("tq_hf.budget.budget.free_bytes", lambda device, room=room: room)
            with Allocations() as allocations:
                cache = model.generate(prompt, max_new_tokens=2, return_dict_in_generate=True)[CACHE_KEYWORD]
            assert allocations.peak_bytes < room
            held.append((packed_tokens(cache), cache.nbytes))
        monkeypatch.setattr("tq_hf.budget.budget.free_bytes", lambda device: 5_000_000)
        with pytest.raises(ValueError, match=r'memory="auto" finds 4,750,000 bytes to use on cpu.*at least'):
            model.generate(prompt, max_new_tokens=2)
    assert [packed for packed, _ in held] == [0, 2432, 2432]
    assert held[0][1] > held[1][1] > held[2][1]


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/pod/job", {"pod/memory.max": 9000, "pod/memory.current": 5000, "pod/memory.stat": "inactive_file 100"}),
        ("0::/", {"memory.max": 9000, "memory.current": 5000, "memory.stat": "anon 1\ninactive_file 100"}),
        (
            "3:cpu:/\n4:memory:/hidden",
            {"memory/memory.limit_in_bytes": 9000, "memory/memory.usage_in_bytes": 5000}
            | {"memory/memory.stat": "total_inactive_file 100"},
        ),
    ],
)
def test_a_containers_limit_counts(tmp_path, monkeypatch, membership, files):
    for name, text in (files | {"cgroup": membership, "pod/job/memory.max": "max"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(free, "_MEMBERSHIPS", tmp_path / "cgroup")
    monkeypatch.setattr(free, "_GROUPS", tmp_path)
    assert free.free_bytes(torch.device("cpu")) == 4100
