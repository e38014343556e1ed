"""How many of the project's Python functions one token calls in one layer: `python tools/count_calls.py`."""

import collections
import sys

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from tq_hf import TurboQuantCache
from tq_hf.internals import CACHE_KEYWORD


def _calls_a_token(layers, max_cache_len):
    sizes = {"hidden_size": 128, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=128, num_hidden_layers=layers, **sizes)).eval()
    cache, calls = TurboQuantCache(model.config, max_cache_len=max_cache_len), collections.Counter()

    def count(frame, event, argument):
        if event == "call" and frame.f_globals.get("__name__", "").startswith(("tq_hf", "tq_kernels")):
            calls[frame.f_code.co_qualname] += 1

    with torch.no_grad():
        for tokens, profiler in ((330, None), (1, None), (1, count)):
            sys.setprofile(profiler)
            model(torch.ones((1, tokens), dtype=torch.long), **{CACHE_KEYWORD: cache})
            sys.setprofile(None)
    return calls


def calls_a_layer(max_cache_len):
    """What a second layer adds, so that the work of each forward is left out."""
    return _calls_a_token(2, max_cache_len) - _calls_a_token(1, max_cache_len)


if __name__ == "__main__":
    for mode, size in (("growing", None), ("fixed", 500)):
        calls = calls_a_layer(size)
        print(f"{mode}: {calls.total()} calls: {dict(calls)}")
