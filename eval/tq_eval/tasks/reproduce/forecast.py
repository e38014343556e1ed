"""What a run will take, by arithmetic on the model's config. No H100 has been timed, so every rate is an assumption."""

import os
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tq_hf.internals import meta_model

from ...running.grouping import Group, activations, grouped_by_memory, least_bytes
from ...running.methods import Name, decodes_history, largest_share
from ...running.weights import weight_bytes

_H100_BYTES = 80e9
_CONTEXT_BYTES = 0.7e9  # that a process takes of a GPU before any tensor
_ATTENTION_SHARE = 0.2  # of a layer's time on the host, which each method in a forward pays again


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
    weight_bytes: int
    body_parameters: int  # without the embeddings and the head, which a prefill applies to one token
    query_channels: int
    cached_values: int  # of a token, in all layers
    activations: int  # values of a token that a layer holds at once
    itemsize: int

    @classmethod
    def of(cls, config: Any, dtype: torch.dtype) -> "Sizes":
        text = config.get_text_config(decoder=True)
        heads = text.num_attention_heads
        head_dim = getattr(text, "head_dim", None) or text.hidden_size // heads
        kv_heads = getattr(text, "num_key_value_heads", None) or heads
        return cls(
            layers=text.num_hidden_layers,
            weight_bytes=weight_bytes(config, dtype),
            body_parameters=meta_model(config).base_model.num_parameters(exclude_embeddings=True),
            query_channels=heads * head_dim,
            cached_values=2 * text.num_hidden_layers * kv_heads * head_dim,
            activations=activations(config),
            itemsize=dtype.itemsize,
        )

    def needs(self, tokens: int) -> dict[str, float]:
        size = tokens * self.itemsize
        return {"full_bytes": size * self.cached_values, "working_bytes": size * self.activations}


@dataclass(frozen=True)
class Forecast:
    sizes: Sizes
    prompts: list[Prompt]
    methods: list[str]  # with the full cache
    ratio: float | None = None

    def _shares(self) -> dict[str, float]:
        return {
            method: self.ratio if self.ratio and Name.parse(method).awaits_size else largest_share(method)
            for method in self.methods
        }

    def _groups(self) -> dict[int, list[Group]]:
        """The groups of methods on an H100, by the length of a prompt."""
        free, shares = _H100_BYTES - _CONTEXT_BYTES - self.sizes.weight_bytes, self._shares()
        lengths = {prompt.tokens for prompt in self.prompts}
        return {tokens: grouped_by_memory(shares, free_bytes=free, **self.sizes.needs(tokens)) for tokens in lengths}

    def least_bytes(self) -> float:
        longest = max(prompt.tokens for prompt in self.prompts)
        return _CONTEXT_BYTES + self.sizes.weight_bytes + least_bytes(**self.sizes.needs(longest))

    def hours(self, *, together: bool = True) -> tuple[float, float]:
        """The least and the most, on one GPU."""
        return self._seconds(_FAST, together) / 3600, self._seconds(_SLOW, together) / 3600

    def _seconds(self, rates: Rates, together: bool) -> float:
        sizes, groups, total = self.sizes, self._groups(), 0.0
        decoding = set(filter(decodes_history, self.methods))
        for prompt in self.prompts:
            flops = 2 * prompt.tokens * (sizes.body_parameters + sizes.layers * sizes.query_channels * prompt.tokens)
            values = prompt.tokens * sizes.cached_values
            for methods, keeps_decoded in groups[prompt.tokens]:
                forwards, rows = (1, len(methods)) if together else (len(methods), 1)
                host = sizes.layers * rates.layer_seconds * (1 + _ATTENTION_SHARE * (rows - 1))
                step = forwards * max(host, (sizes.weight_bytes + rows * values * sizes.itemsize) / rates.read_bytes)
                if not (together and keeps_decoded):
                    step += len(decoding.intersection(methods)) * values / rates.decoded_values
                total += flops / rates.prefill_flops + rates.answer_share * prompt.most_new_tokens * step
        return total

    def summary(self, hours: float | None = None) -> str:
        prompts, methods, groups = self.prompts, len(self.methods), self._groups()
        (least, most), (least_alone, most_alone) = self.hours(), self.hours(together=False)
        prefilled = sum(prompt.tokens * len(groups[prompt.tokens]) for prompt in prompts)
        generated = methods * sum(prompt.most_new_tokens for prompt in prompts)
        processes = int(os.environ.get("WORLD_SIZE", 1))
        lines = [
            f"samples:     {len(prompts) * methods:,} ({len(prompts):,} prompts by {methods} methods)",
            f"to prefill:  about {prefilled:,} tokens",
            f"to generate: at most {generated:,} tokens",
            f"peak memory: about {self.least_bytes() / 1e9:.1f} GB, with the weights. More saves time",
            f"time:        {least:.1f} to {most:.1f} hours on one H100"
            + (f", shared among {processes} processes" if processes > 1 else ""),
            f"one by one:  {least_alone:.1f} to {most_alone:.1f} hours, if the methods did not decode together",
        ]
        if hours is not None:
            low, high = (min(1.0, hours * processes / whole) for whole in (most, least))
            lines.append(f"in the time: {low:.0%} to {high:.0%} of the work, on that GPU")
        return "\n".join(lines)


def assumptions() -> list[str]:
    return [
        f"A prefill runs at {_SLOW.prefill_flops / 1e12:.0f} to {_FAST.prefill_flops / 1e12:.0f} TFLOP/s. All the "
        f"methods that fit in {_H100_BYTES / 1e9:.0f} GB at once share it, and decode together.",
        f"A token takes {1e3 * _FAST.layer_seconds:g} to {1e3 * _SLOW.layer_seconds:g} ms a layer on the host, and "
        f"{_ATTENTION_SHARE:.0%} more for each further method. It takes the time to read the weights and the caches at "
        f"{_SLOW.read_bytes / 1e12:g} to {_FAST.read_bytes / 1e12:g} TB/s if that is longer.",
        "Where there is no room to keep them decoded, KIVI, PolarQuant and paper-script decode their history for each "
        f"token, at {_SLOW.decoded_values / 1e9:.0f} to {_FAST.decoded_values / 1e9:.0f} billion values a second.",
        f"Answers use from {_FAST.answer_share:.0%} to all of their limits, and a thought is not counted.",
    ]
