"""`estimate` and `memory=` against what caches really hold."""

import functools
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import LogitsProcessor

from families import tiny_family
from helpers import ask, packed_tokens, tiny_model, using
from tq_hf import TurboQuantCache, enable
from tq_hf.compat import CACHE_KEYWORD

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
        monkeypatch.setattr(TurboQuantCache, "_build", lambda own, *args: (build(own, *args), self.caches.append(own)))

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
        assert torch.equal(*(model(prompt[:, :1], **using(own)).logits for own in caches))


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
