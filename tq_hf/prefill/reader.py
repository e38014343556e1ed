"""Cutting a long forward of `generate` into chunks.

A hook runs all but the last chunk, and leaves that one to the forward. So every way to generate reads in chunks, with
drafts too, and on every version of transformers.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from transformers import Cache

from ..host.versions import CACHE_KEYWORD
from .chunks import ChunkSetting, automatic_chunk, cut_places
from .prompt import Prompt, rows_and_tokens


@dataclasses.dataclass
class Reader:
    """Reads one model's prompts in chunks, during one call.

    need_one_logit: caches of whose forwards only the last token's logits are used, though they may give them all
    resume_points:    positions at which the prompt is cut in any case, for `at_resume_point` to be called there
    """

    model: Any
    setting: ChunkSetting
    can_cut: bool = True
    need_one_logit: list[Cache] = dataclasses.field(default_factory=list)
    resume_points: Sequence[int] = ()
    at_resume_point: Callable[[int], None] = lambda position: None
    is_reading: bool = False  # while it runs a chunk's forward

    def _chunk(self, rows: int) -> int | None:
        if self.setting == "auto":
            return automatic_chunk(self.model.config, self.model.device.type, rows=rows)
        return self.setting

    def may_cut(self, rows: int, tokens: int) -> bool:
        """A quick test, which most forwards fail."""
        if tokens == 1 or self.is_reading or not self.can_cut:
            return False
        return bool(self.resume_points) or tokens > (self._chunk(rows) or tokens)

    def _bounds(self, prompt: Prompt, *, rows: int, kept_logits: int) -> list[int]:
        """The prompt's start, its cuts and its end."""
        new, chunk = prompt.new, self._chunk(rows)
        if self.setting == "auto" and new.stop <= 2 * (chunk or 0):  # one cut would save little
            chunk = None
        places = cut_places(new, range(new.stop - kept_logits + 1), chunk=chunk, resume_points=self.resume_points)
        earliest = prompt.earliest_cut() if places else new.stop
        return [new.start, *(place for place in places if place >= earliest), new.stop]

    def longest_chunk(self, prompt: Prompt, *, rows: int) -> int:
        return max(stop - start for start, stop in itertools.pairwise(self._bounds(prompt, rows=rows, kept_logits=1)))

    def last_chunk(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """Run the earlier chunks, and return the inputs of the last."""
        cache, (rows, tokens) = inputs.get(CACHE_KEYWORD), rows_and_tokens(inputs)
        kept_logits = inputs.get("logits_to_keep", int(any(cache is known for known in self.need_one_logit)))
        if cache is None or not isinstance(kept_logits, int) or kept_logits < 1 or not self.may_cut(rows, tokens):
            return inputs
        prompt = Prompt(self.model, inputs, start=int(cache.get_seq_length()))
        *earlier, last = itertools.pairwise(self._bounds(prompt, rows=rows, kept_logits=kept_logits))
        for start, stop in earlier:
            self._read(prompt.part(start, stop), cache)
            if stop in self.resume_points:
                self.at_resume_point(stop)
        self.resume_points = ()
        return prompt.part(*last) if earlier else inputs

    def _read(self, inputs: dict[str, Any], cache: Cache) -> None:
        self.is_reading = True
        try:
            self.model(**inputs)
        finally:
            self.is_reading = False
        if any(getattr(layer, "record_past", False) for layer in cache.layers):
            cache.crop(0)  # no draft lies in this chunk, so the layers may forget how to take it back
