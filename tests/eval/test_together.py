"""Several methods as the rows of one forward."""

import pytest
import torch
from transformers import AutoConfig

from helpers import ROOT, counting_reads, relative_error, tiny_model
from tq_eval.running import prefill
from tq_eval.running.prefill import prefilled
from tq_eval.running.together import feed_together

METHODS = [
    *("full", "turboquant:3", "paper:3.5", "paper-script:2.5", "kivi:2:sinks=4", "polarquant", "q4_0", "fp8"),
    *("snapkv:0.3", "pyramidkv:0.3", "streaming:0.5", "own_caches:Plain", "own_caches:Noisy"),
]


@pytest.fixture(autouse=True)
def _importable(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tests" / "eval")


def logits_of(model, methods, tokens, steps):
    """Each method gets tokens of its own after the prompt, so that rows which were mixed up would show."""
    found = {}
    for filled in prefilled(model, methods, 0, tokens):
        history = [filled.logits]
        for step in range(steps):
            fed = {method: torch.full((len(tokens), 1), step + len(method)) for method in filled.readings}
            history.append(feed_together(filled.readings, fed))
        for method, reading in filled.readings.items():
            found[method] = torch.stack([logits[method] for logits in history]), reading.bits()
    return found


def test_each_method_gets_what_it_would_alone_in_one_forward_a_token(monkeypatch):
    model, tokens = tiny_model(), torch.randint(128, (2, 250), generator=torch.Generator().manual_seed(0))
    with counting_reads(model) as reads:
        together = logits_of(model, METHODS, tokens, steps=10)
    assert len(reads) < 10 + 10  # and a few for the prompt, and to try the model

    monkeypatch.setattr(prefill, "free_bytes", lambda device: 1)  # so each is alone, and keeps nothing decoded
    with counting_reads(model) as reads:
        alone = logits_of(model, METHODS, tokens, steps=10)
    assert len(reads) >= 11 * len(METHODS)
    for method in METHODS:
        assert relative_error(together[method][0], alone[method][0]) < 2e-3, method
        assert together[method][1] == alone[method][1], method


SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 128, "head_dim": 32}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "pad_token_id": 0}


@pytest.mark.filterwarnings("ignore:TurboQuantCache is decoding")
@pytest.mark.parametrize(
    ("kind", "fields", "attention"),
    [("llama", {}, "eager"), ("gemma3_text", {"layer_types": ["sliding_attention", "full_attention"]}, "sdpa")],
)
def test_a_model_that_needs_one_cache_runs_its_methods_in_turn(kind, fields, attention):
    model = tiny_model(AutoConfig.for_model(kind, **SIZES, **HEADS, **fields), attn_implementation=attention)
    tokens, methods = torch.randint(128, (1, 250)), ["full", "turboquant:4", "kivi:2"]
    together = logits_of(model, methods, tokens, steps=3)
    for method in methods:
        assert torch.equal(together[method][0], logits_of(model, [method], tokens, steps=3)[method][0])
