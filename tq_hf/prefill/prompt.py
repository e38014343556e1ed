"""Where a forward's inputs can be cut, and the inputs of each part. With any not listed here, they stay whole."""

import math
from typing import Any

import torch
from torch import Tensor

from ..host.config import rotary_switches
from ..host.private import sliced_media
from ..host.versions import CACHE_KEYWORD
from .continuing import TOKEN_TYPES, can_continue

MEDIA = "mm_encoder_outputs"  # images and videos that `generate` has encoded beforehand
_TOKEN_AXES = {"input_ids": 1, "inputs_embeds": 1, "position_ids": -1, "cache_position": 0}
_TOKEN_AXES |= dict.fromkeys(TOKEN_TYPES, -1)
_SAME_IN_EVERY_PART = {CACHE_KEYWORD, "use_cache", "return_dict", "logits_to_keep"}
_KNOWN = {*_TOKEN_AXES, *_SAME_IN_EVERY_PART, MEDIA, "attention_mask"}


def rows_and_tokens(inputs: dict[str, Any]) -> tuple[int, int]:
    for name in ("inputs_embeds", "input_ids"):
        if isinstance(tokens := inputs.get(name), Tensor) and tokens.dim() > 1:
            return tokens.shape[0], tokens.shape[1]
    return 1, 1


class Prompt:
    """The inputs of one forward. `new` has the positions of its tokens, which follow those in the cache."""

    def __init__(self, model: Any, inputs: dict[str, Any], *, start: int) -> None:
        self.model = model
        self.inputs = {name: value for name, value in inputs.items() if value is not None}
        self.media = {kind: output for kind, output in self.inputs.get(MEDIA, {}).items() if output is not None}
        self.new = range(start, start + rows_and_tokens(inputs)[1])

    def earliest_cut(self) -> int:
        """The position from which a cut changes no result. It is the prompt's end if there is no such cut."""
        types = [name for name in TOKEN_TYPES if name in self.inputs]
        if not (self._has_only_known_inputs() and self.has_a_token_for_each_feature()):
            return self.new.stop
        if not can_continue(self.model, types):
            return self.new.stop
        return max(self._end_of_two_way_tokens(types), self._end_of_first_frequencies())

    def _has_only_known_inputs(self) -> bool:
        if any(value is not False for name, value in self.inputs.items() if name not in _KNOWN):
            return False
        mask = self.inputs.get("attention_mask")
        if mask is not None and not (isinstance(mask, Tensor) and mask.shape[1:] == (self.new.stop,)):
            return False
        given = _TOKEN_AXES.keys() & self.inputs.keys()
        return all(self.inputs[name].shape[_TOKEN_AXES[name]] == len(self.new) for name in given)

    def _placeholders(self, kind: str) -> Tensor | None:
        """Bool [rows, tokens]: the tokens that stand for this kind of media."""
        token = getattr(self.model.config, f"{kind}_token_id", None)
        return None if token is None or "input_ids" not in self.inputs else self.inputs["input_ids"] == token

    def has_a_token_for_each_feature(self) -> bool:
        for kind, output in self.media.items():
            placeholders, features = self._placeholders(kind), getattr(output, "pooler_output", None)
            if placeholders is None or features is None:
                return False
            if sum(feature.shape[:-1].numel() for feature in features) != int(placeholders.sum()):
                return False
        return True

    def _end_of_two_way_tokens(self, types: list[str]) -> int:
        """The position after the last token that sees ahead.

        Where an image's tokens see each other, transformers masks them rightly only in a first chunk.
        """
        typed = [self.inputs[name].reshape(-1, len(self.new)).any(0).nonzero() for name in types]
        last = max((int(places[-1]) for places in typed if len(places)), default=None)
        if last is None or can_continue(self.model, types, token_type=1):
            return 0
        return self.new.start + last + 1

    def _end_of_first_frequencies(self) -> int:
        """A forward's rotary frequencies follow its largest position, so every chunk must reach the same ones."""
        switches = rotary_switches(self.model.config)
        if not switches:
            return 0
        positions = self.inputs.get("position_ids", torch.arange(self.new.start, self.new.stop, device="cpu"))
        largest = positions.reshape(-1, len(self.new)).amax(0).tolist()
        if max(largest) >= switches.get("dynamic", math.inf):  # they change with every further token
            return self.new.stop
        if max(largest) < switches.get("longrope", math.inf):
            return 0
        last_short = max((nth for nth, position in enumerate(largest) if position < switches["longrope"]), default=-1)
        return self.new.start + last_short + 2

    def part(self, start: int, stop: int) -> dict[str, Any]:
        """The inputs for these positions."""
        first, count = start - self.new.start, stop - start
        inputs = {name: value for name, value in self.inputs.items() if name != MEDIA}
        for name in _TOKEN_AXES.keys() & inputs.keys():
            inputs[name] = inputs[name].narrow(_TOKEN_AXES[name], first, count).contiguous()
        if "attention_mask" in inputs:
            inputs["attention_mask"] = inputs["attention_mask"][:, :stop]
        for kind, output in self.media.items():
            placeholders = self._placeholders(kind)
            assert placeholders is not None
            numbers = placeholders.flatten().cumsum(0).view_as(placeholders) - 1  # of each placeholder's feature
            features = numbers.narrow(1, first, count)[placeholders.narrow(1, first, count)]
            if len(features):
                inputs.setdefault(MEDIA, {})[kind] = sliced_media(output, features)
        return inputs
