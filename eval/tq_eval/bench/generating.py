"""The README's three lines on a whole model with random weights: that they are right, and then how fast."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from tq_hf.internals import without_cudnn

from ..running.methods import FULL, make_cache
from ..running.models import next_logits
from ..running.timing import timed_generate
from .meters import Result, interleaved, require_close
from .shapes import DYNAMIC, Workload, label, ours

_OURS, _REFERENCE = "turboquant:4", "turboquant:4:backend=torch"
_CHECKED_TOKENS = 4


def generate(work: Workload, network: Any) -> Iterator[Result]:
    prompt = torch.randint(network.config.vocab_size, (1, work.document_tokens))
    error = _checked_error(network, prompt)

    def time_token(method: str) -> float:
        cache = make_cache(method, network.config)
        with without_cudnn():
            return 1 / timed_generate(network, prompt, cache, max_new_tokens=work.steps + 1).tokens_a_second

    timers = {DYNAMIC: functools.partial(time_token, FULL), ours(4): functools.partial(time_token, _OURS)}
    case = f"{work.model_name} generate after a prefill, {label((1, work.document_tokens))}"
    for name, result in interleaved(case, timers, work.model_rounds).items():
        if not result.failed:
            accuracy = "" if name == DYNAMIC else f", logits off by {error:.3f}"
            result.note = f"{1 / result.median:.1f} tokens a second{accuracy}"
        yield result


def _checked_error(network: Any, prompt: Tensor) -> float:
    """Random weights magnify any rounding, so ours must be about as near to DynamicCache as the torch back end is."""
    own_cache: Any = make_cache(_OURS, network.config)
    exact = _logits(network, prompt, make_cache(FULL, network.config))
    reference = _logits(network, prompt, make_cache(_REFERENCE, network.config))
    tolerance = 1.5 * float((reference - exact).norm() / exact.norm())
    error = require_close("generate", _logits(network, prompt, own_cache), exact, tolerance)
    if (paths := {row.attention for row in own_cache.describe().rows}) != {"fused"}:
        print(f"Not every layer is fused: attention ran {' and '.join(sorted(paths))}.")
    return error


def _logits(network: Any, prompt: Tensor, cache: Cache) -> Tensor:
    """The logits after each of the prompt's last tokens, which are fed one at a time."""
    with without_cudnn():
        next_logits(network, prompt[:, :-_CHECKED_TOKENS], cache)
        return torch.cat([next_logits(network, token, cache) for token in prompt[:, -_CHECKED_TOKENS:].split(1, 1)])
