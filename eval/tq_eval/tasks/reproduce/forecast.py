"""What a run will take, by arithmetic on the model's config. No H100 has been timed, so every rate is an assumption."""

import copy
import os
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM

from ...running.methods import FULL, Name
from ...running.prefill import MOST_SHARED_TOKENS

_FUSED = (FULL, "turboquant", "paper", "paper-prod", "snapkv", "pyramidkv", "streaming")  # others decode at every token
_LARGEST_SHARE = 0.5  # of the full cache's bytes, that another method is taken to hold


class Prompt(NamedTuple):
    tokens: int
    most_new_tokens: int


class Rates(NamedTuple):
    prefill_flops: float  # a second
    layer_seconds: float  # of the host's time, for one token
    read_bytes: float  # a second
    decoded_values: float  # a second, by a method that decodes its whole history for each token
    answer_share: float  # of the limit on new tokens


_FAST = Rates(prefill_flops=500e12, layer_seconds=0.6e-3, read_bytes=2.5e12, decoded_values=60e9, answer_share=0.25)
_SLOW = Rates(prefill_flops=250e12, layer_seconds=1.2e-3, read_bytes=1.5e12, decoded_values=20e9, answer_share=1.0)


@dataclass(frozen=True)
class Sizes:
    layers: int
    parameters: int
    body_parameters: int  # without the embeddings and the head, which a prefill applies to one token
    query_channels: int
    cached_values: int  # of a token, in all layers
    activations: int  # values of a token that a layer holds at once
    itemsize: int

    @classmethod
    def of(cls, config: Any, dtype: torch.dtype) -> "Sizes":
        with torch.device("meta"):
            network = AutoModelForCausalLM.from_config(copy.deepcopy(config))
        text = config.get_text_config(decoder=True)
        heads, hidden = text.num_attention_heads, text.hidden_size
        head_dim = getattr(text, "head_dim", None) or hidden // heads
        kv_heads = getattr(text, "num_key_value_heads", None) or heads
        return cls(
            layers=text.num_hidden_layers,
            parameters=network.num_parameters(),
            body_parameters=network.base_model.num_parameters(exclude_embeddings=True),
            query_channels=heads * head_dim,
            cached_values=2 * text.num_hidden_layers * kv_heads * head_dim,
            activations=3 * (getattr(text, "intermediate_size", None) or 4 * hidden) + 4 * hidden,
            itemsize=dtype.itemsize,
        )


@dataclass(frozen=True)
class Forecast:
    sizes: Sizes
    prompts: list[Prompt]
    methods: list[str]  # with the full cache

    def _prefills(self, prompt: Prompt) -> int:
        return 1 if prompt.tokens <= MOST_SHARED_TOKENS else len(self.methods)

    def peak_bytes(self) -> float:
        sizes, peaks = self.sizes, []
        for prompt in self.prompts:
            caches = 1 + _LARGEST_SHARE * (len(self.methods) - 1) if self._prefills(prompt) == 1 else 1
            peaks.append(prompt.tokens * (caches * sizes.cached_values + sizes.activations))
        return (sizes.parameters + max(peaks)) * sizes.itemsize

    def hours(self) -> tuple[float, float]:
        """The least and the most, on one GPU."""
        return self._seconds(_FAST) / 3600, self._seconds(_SLOW) / 3600

    def _seconds(self, rates: Rates) -> float:
        sizes, total = self.sizes, 0.0
        decoding_methods = sum(Name.parse(method).head not in _FUSED for method in self.methods)
        for prompt in self.prompts:
            flops = 2 * prompt.tokens * (sizes.body_parameters + sizes.layers * sizes.query_channels * prompt.tokens)
            values = prompt.tokens * sizes.cached_values
            reading = (sizes.parameters + values) * sizes.itemsize / rates.read_bytes
            step = len(self.methods) * max(sizes.layers * rates.layer_seconds, reading)
            step += decoding_methods * values / rates.decoded_values
            total += self._prefills(prompt) * flops / rates.prefill_flops
            total += rates.answer_share * prompt.most_new_tokens * step
        return total

    def summary(self) -> str:
        prompts, methods, (least, most) = self.prompts, len(self.methods), self.hours()
        prefilled = sum(prompt.tokens * self._prefills(prompt) for prompt in prompts)
        generated = methods * sum(prompt.most_new_tokens for prompt in prompts)
        processes = int(os.environ.get("WORLD_SIZE", 1))
        return "\n".join(
            [
                f"samples:     {len(prompts) * methods:,} ({len(prompts):,} prompts by {methods} methods)",
                f"to prefill:  about {prefilled:,} tokens",
                f"to generate: at most {generated:,} tokens",
                f"peak memory: about {self.peak_bytes() / 1e9:.1f} GB, with the weights",
                f"time:        {least:.1f} to {most:.1f} hours on one H100"
                + (f", shared among {processes} processes" if processes > 1 else ""),
            ]
        )


def assumptions() -> list[str]:
    return [
        f"A prefill runs at {_SLOW.prefill_flops / 1e12:.0f} to {_FAST.prefill_flops / 1e12:.0f} TFLOP/s. Methods "
        f"share it up to {MOST_SHARED_TOKENS:,} tokens, and each repeats a longer one.",
        f"A token takes {1e3 * _FAST.layer_seconds:g} to {1e3 * _SLOW.layer_seconds:g} ms a layer on the host, or the "
        f"time to read the weights and a full cache at {_SLOW.read_bytes / 1e12:g} to {_FAST.read_bytes / 1e12:g} "
        "TB/s if that is longer.",
        "KIVI, PolarQuant and paper-script also decode their history for each token, at "
        f"{_SLOW.decoded_values / 1e9:.0f} to {_FAST.decoded_values / 1e9:.0f} billion values a second.",
        f"Answers use from {_FAST.answer_share:.0%} to all of their limits.",
        f"Each other method holds at most {_LARGEST_SHARE:.0%} of the full cache's bytes.",
    ]
