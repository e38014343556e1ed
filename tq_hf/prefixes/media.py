"""Images and videos in a prompt, whose placeholder tokens say nothing of their contents."""

import hashlib
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from ..host.versions import CACHE_KEYWORD
from ..prefill.continuing import TOKEN_TYPES, can_continue
from ..prefill.prompt import MEDIA, Prompt

Inputs = dict[str, Any]
_KINDS = ("image", "video")
_NOT_MEDIA = {*vars(GenerationConfig()), "input_ids", "inputs_embeds", "attention_mask", "kwargs"}


class Media:
    """One prompt's media as items. An item is one image or tile where those can be told apart, and else all of them.

    places: for each item, the positions of its placeholders
    encode: set where `generate` would have encoded the media before it made the cache
    """

    encode: Callable[[Inputs], Inputs] | None = None

    def __init__(self, model: Any, tokens: Tensor, inputs: Inputs, types: Inputs, places: np.ndarray) -> None:
        self.model, self.tokens, self.inputs, self.types = model, tokens, inputs, types
        runs = np.split(places, np.flatnonzero(np.diff(places) > 1) + 1)
        self._axes = _item_axes(inputs, runs) if len(tokens[0, places].unique()) == 1 else None
        self.places, self.stop = [places] if self._axes is None else runs, int(places[-1]) + 1

    @classmethod
    def of(cls, model: Any, tokens: Tensor, arguments: Inputs) -> "Media | None":
        """The call's media, if its model takes them through encoders and placeholders alone."""
        encoders = filter(None, (getattr(model.base_model, f"get_{kind}_features", None) for kind in _KINDS))
        names = {name for encoder in encoders for name in inspect.signature(encoder).parameters} - _NOT_MEDIA
        inputs = {name: arguments[name] for name in sorted(names) if arguments.get(name) is not None}
        placeholders = [token for kind in _KINDS if (token := getattr(model.config, f"{kind}_token_id", None))]
        is_placeholder = np.isin(tokens[0].cpu().numpy(), placeholders)
        if not any(isinstance(value, Tensor) for value in inputs.values()) or not is_placeholder.any():
            return None
        types = {name: arguments[name] for name in TOKEN_TYPES if arguments.get(name) is not None}
        if any(typed.shape != tokens.shape or typed[0].cpu()[~is_placeholder].any() for typed in types.values()):
            return None
        if not all(isinstance(value, Tensor | int | float | str) for value in inputs.values()):
            return None
        return cls(model, tokens, inputs, types, np.flatnonzero(is_placeholder))

    def _inputs_of(self, first: int, stop: int) -> Inputs:
        if self._axes is None:
            return self.inputs
        return self.inputs | {
            name: self.inputs[name].narrow(axis, starts[first], starts[stop] - starts[first])
            for name, (axis, starts) in self._axes.items()
        }

    def named_tokens(self) -> np.ndarray:
        """The tokens, with each item's placeholders replaced by negative numbers that spell a digest of the item."""
        tokens = self.tokens[0].cpu().numpy().astype(np.int64)
        for number, places in enumerate(self.places):
            inputs = self._inputs_of(number, number + 1) | {
                name: typed[0, places] for name, typed in self.types.items()
            }
            digest = hashlib.sha256(tokens[places].tobytes())
            for name, value in inputs.items():
                is_tensor = isinstance(value, Tensor)
                digest.update(repr((name, (value.dtype, value.shape) if is_tensor else value)).encode())
                if is_tensor:
                    digest.update(value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
            tokens[places] = np.frombuffer(hashlib.shake_256(digest.digest()).digest(8 * len(places)), "<i8") | -(2**63)
        return tokens

    def fewest_found(self) -> int:
        """The shortest prefix that the prompt can go on from. Raw pixels and two-way images are all found, or none."""
        is_two_way = any(typed.any() for typed in self.types.values()) and not can_continue(
            self.model, self.types, token_type=1
        )
        takes_features = self.encode is not None and MEDIA in inspect.signature(self.model.forward).parameters
        return 1 if takes_features and not is_two_way else self.stop

    def leave_unread(self, inputs: Inputs, *, found: int) -> None:
        """Leave in a call's inputs the media that follow the tokens found, encoded if they waited for that."""
        encode, self.encode = self.encode, None
        if found >= self.stop:
            for name in self.inputs:
                inputs.pop(name, None)
            return
        if encode is None:
            return
        first = next(number for number, places in enumerate(self.places) if places[-1] >= found)
        inputs.update(self._inputs_of(first, len(self.places)))
        encoded = dict(encode(inputs))
        inputs.clear()
        inputs.update(encoded)
        if (start := int(self.places[first][0])) < found:
            unread = Prompt(self.model, {"input_ids": self.tokens[:, start:], MEDIA: inputs[MEDIA]}, start=start)
            if unread.has_a_token_for_each_feature():
                inputs[MEDIA] = unread.part(found, unread.new.stop)[MEDIA]
            else:  # the features cannot be cut, so the item is read again
                inputs[CACHE_KEYWORD].crop(start - found)


def _item_axes(inputs: Inputs, runs: list[np.ndarray]) -> dict[str, tuple[int, list[int]]] | None:
    """For each tensor, the axis along which the items lie and where each starts. None unless each run is surely one."""
    grid = inputs.get("image_grid_thw")
    sizes = [1] * len(runs) if grid is None else grid.prod(1).tolist()
    if len(sizes) != len(runs) or len({size / len(run) for size, run in zip(sizes, runs, strict=True)}) > 1:
        return None
    axes, one_each = {}, list(range(len(runs) + 1))
    for name, tensor in inputs.items():
        if not isinstance(tensor, Tensor):
            continue
        if tensor.shape[:1] == (len(runs),):
            axes[name] = 0, one_each
        elif tensor.shape[:2] == (1, len(runs)) and tensor.dim() > 3:
            axes[name] = 1, one_each
        elif tensor.shape[:1] == (sum(sizes),):
            axes[name] = 0, [0, *np.cumsum(sizes).tolist()]
        else:
            return None
    return axes
