"""Timing `model.generate` from outside."""

import time
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from tq_hf.internals import CACHE_KEYWORD


@dataclass(frozen=True)
class Generation:
    tokens: Tensor  # [batch, new tokens]
    prefill_seconds: float
    decode_seconds: float
    cache: Any
    logits: tuple[Tensor, ...]  # of each new token, if they were asked for

    @property
    def tokens_a_second(self) -> float:
        """While decoding: the first token belongs to the prefill."""
        return self.tokens[:, 1:].numel() / self.decode_seconds if self.decode_seconds else float("nan")


class _Stopwatch:
    """A streamer. It is given the prompt and then each token, already on the CPU, so the device has caught up."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def timed_generate(network: Any, prompt: Tensor, cache: Cache | None, **options: Any) -> Generation:
    """Time one answer. Without a cache, the model makes its own."""
    watch, prompt = _Stopwatch(), prompt.to(network.device)
    options |= {CACHE_KEYWORD: cache, "attention_mask": torch.ones_like(prompt), "streamer": watch, "do_sample": False}
    output = network.generate(prompt, return_dict_in_generate=True, **options)
    return Generation(
        tokens=output.sequences[:, prompt.shape[1] :],
        prefill_seconds=watch.times[1] - watch.times[0],
        decode_seconds=watch.times[-1] - watch.times[1],
        cache=output[CACHE_KEYWORD],
        logits=output.logits or (),
    )
