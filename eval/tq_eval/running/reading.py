"""A model partway through some texts. The harness counts the tokens, since a cache that evicts may not."""

import functools
import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from tq_hf import TurboQuantCache

from ..inputs.errors import UserError
from .footprint import bits_per_value
from .models import last_logits


@functools.cache
def _takes_positions(forward: Any) -> bool:
    return "position_ids" in inspect.signature(forward).parameters


@dataclass
class Reading:
    network: Any
    cache: Cache
    padding: int = 0  # masked tokens at the start of every row
    seen: int = 0
    rows: int = 1
    name: str = ""  # of the method, with its size

    def feed(self, tokens: Tensor) -> Tensor:
        """The logits [rows, vocabulary] after these next tokens."""
        return self.read(tokens, scored=1)[:, 0]

    def read(self, tokens: Tensor, *, scored: int) -> Tensor:
        """The logits [rows, scored, vocabulary] after each of the last of these next tokens."""
        positions = torch.arange(self.seen + tokens.shape[1]).expand(len(tokens), -1) - self.padding
        inputs = {}
        if _takes_positions(type(self.network).forward):
            inputs["position_ids"] = positions[:, self.seen :].clamp_min(0)
        if self.padding:
            if int(self.cache.get_seq_length()) != self.seen:
                raise UserError(f"{type(self.cache).__name__} drops tokens, so no mask can find its padding.")
            inputs["attention_mask"] = (positions >= 0).long()
        self.rows, self.seen = positions.shape
        return last_logits(self.network, tokens, self.cache, scored, **inputs)

    def bits(self) -> float:
        return bits_per_value(self.network, self.cache, seen=self.seen, rows=self.rows)

    def size(self) -> dict[str, Any]:
        """Straight after a prompt, the fields with which a sample shows that it kept to a ratio."""
        return {"sized_as": self.name, "prompt_bits": self.bits()}

    def has_compressed(self) -> bool:
        """Whether the next step would read anything but exact tokens."""
        if isinstance(self.cache, TurboQuantCache):
            return any(layer.packed for layer in self.cache.describe().rows)
        return self.bits() != 16
