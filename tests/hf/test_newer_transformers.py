"""A version of transformers that has renamed some of its private parts."""

import inspect

import pytest
import torch
from transformers import GenerationMixin

from helpers import run_python, tiny_model
from tq_hf import enable
from tq_hf.host.private import CACHE_MAKER
from tq_hf.host.versions import SUPPORTS_BATCHING

RENAMED = """
import inspect, textwrap, warnings
import torch
from transformers import GenerationMixin
from transformers.generation import utils
from transformers.generation.continuous_batching.cache import PagedAttentionCache

GenerationMixin._read_prompt = GenerationMixin._prefill
del GenerationMixin._prefill, PagedAttentionCache.mark_complete_blocks
exec(textwrap.dedent(inspect.getsource(GenerationMixin._sample)).replace("._prefill(", "._read_prompt("), vars(utils))
GenerationMixin._sample = utils._sample

import helpers, tq_hf

model, prompt = helpers.tiny_model(), torch.ones((1, 300), dtype=torch.long)
cache = tq_hf.TurboQuantCache(model.config)
print(model.generate(prompt, cache=cache, max_new_tokens=3).shape[1], helpers.packed_tokens(cache))
tq_hf.enable(model, prefill_chunk_size=100)
with warnings.catch_warnings(record=True) as caught:
    model.generate(prompt, max_new_tokens=1)
print(*(warning.message for warning in caught))
try:
    model.generate_batch([[1, 2, 3]], max_new_tokens=2)
except NotImplementedError as refusal:
    print(refusal)
"""


@pytest.mark.skipif(not SUPPORTS_BATCHING, reason="needs transformers 5.27")
def test_the_plain_cache_still_generates_and_the_other_features_say_what_they_lack():
    generated, chunks, batching = run_python("-c", RENAMED).splitlines()
    assert generated == "303 128"
    assert "in chunks, or from a kept prefix, needs `_prefill`" in chunks
    assert "Continuous batching needs `PagedAttentionCache.mark_complete_blocks`" in batching


def test_enable_refuses_if_it_could_not_replace_the_cache(monkeypatch):
    monkeypatch.delattr(GenerationMixin, CACHE_MAKER)
    model = tiny_model()
    with pytest.raises(NotImplementedError, match=f"enable needs `{CACHE_MAKER}`"):
        enable(model)
    assert model(torch.ones((1, 2), dtype=torch.long)).logits.shape == (1, 2, 128)


@pytest.mark.skipif(not SUPPORTS_BATCHING, reason="needs transformers 5.27")
def test_every_method_that_replaces_one_of_the_engines_is_marked():
    from tq_hf.batching import manager

    for kind in (manager._Manager, manager.PackedPagedCache, manager.CarefulScheduler, *manager.ALLOCATORS):
        upstream = [base for base in kind.__mro__ if base.__module__.startswith("transformers.")]
        methods = {name for name, value in vars(kind).items() if inspect.isfunction(value) and name != "__init__"}
        replacing = {name for name in methods if any(name in vars(base) for base in upstream)}
        assert replacing == {name for name in methods if hasattr(vars(kind)[name], "__override__")}
