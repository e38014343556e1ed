"""The base class of the baselines, and of a researcher's own method."""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedConfig

from tq_hf.internals import AttentionCall, Step, stand_ins, whole_history_layers

from .decoded import Decoded
from .layer import BaselineLayer

SIDES = ("keys", "values")
NEEDS_SDPA = "Methods that evict need the queries: load the model with attn_implementation='sdpa'."


class BaselineCache(DynamicCache):
    """A way to make a cache smaller. Write `compress`, and declare any options as attributes of the class.

    Args:
        sinks, window: how many of the first and of the newest tokens stay exact, and are not shown to `compress`
        seed: for the method's own use; tq-eval passes its --seed
    """

    uses_queries = True  # a method that does not also runs under attention other than SDPA
    keeps_decoded = False  # tq-eval sets it for its own methods where it has the memory

    def __init__(
        self, config: PreTrainedConfig, *, sinks: int = 0, window: int = 0, seed: int = 0, **options: Any
    ) -> None:
        super().__init__(config=config)
        name = type(self).__name__
        if type(self).compress is BaselineCache.compress:
            raise TypeError(f"{name} needs a `compress` method.")
        require_exact_ends(sinks, window)
        self.sinks, self.window, self.seed = sinks, window, seed
        for option, value in options.items():
            if hasattr(BaselineCache, option) or not hasattr(type(self), option):
                raise ValueError(f"{name} has no option {option!r}.")
            setattr(self, option, value)
        chosen = whole_history_layers(self.layers, config.get_text_config(decoder=True))
        if not chosen:
            raise ValueError(f"{name} needs a model with full-attention layers.")
        for nth, (index, sliding_size) in enumerate(chosen.items()):
            self.layers[index] = BaselineLayer(nth, len(chosen), is_sliding=sliding_size is not None)

    def compress(self, layer: BaselineLayer, keys: Tensor, values: Tensor, queries: Any) -> tuple[Any, ...]:
        """Called after each attention, with the tokens that the layer still holds exact.

        keys, values: [batch, KV heads, tokens, dim], rotated as attention saw them
        queries:      [batch, query heads, new tokens, dim]; None under attention other than SDPA

        To evict, return `keys, values` with fewer tokens. Those are shown again at the next step, before its new ones.
        To quantize, return `keys, values, nbytes`: what the tokens decode to, and what their codes would take. Those
        are final.
        """
        raise NotImplementedError

    def decode(self, layer: BaselineLayer, side: str) -> Tensor | None:
        """A side's tokens that are no longer exact. A method that gives codes to `layer.store` reads them here."""
        return layer.packed.get(side)

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        layer = self.layers[layer_idx]
        if not isinstance(layer, BaselineLayer):
            return super().update(key_states, value_states, layer_idx, *args, **kwargs)
        layer.append(key_states, value_states)
        keys, values = self._attended(layer)
        if self.uses_queries:
            return stand_ins(_Step(self, layer, keys, values), keys, values, layer.seen, keys.dtype)
        self._run_method(layer, queries=None)
        return keys, values

    def _attended(self, layer: BaselineLayer) -> list[Tensor]:
        if self.keeps_decoded and layer.new_tokens == 1 and layer.seen > self.sinks:
            self._decode_what_is_new(layer)
            return [layer.decoded[side].followed_by(getattr(layer, side)[:, :, self.sinks :]) for side in SIDES]
        layer.decoded, layer.undecoded = {}, {}
        attended = []
        for side in SIDES:
            exact, decoded = getattr(layer, side), self.decode(layer, side)
            if decoded is not None:
                exact = torch.cat([exact[:, :, : self.sinks], decoded.to(exact.dtype), exact[:, :, self.sinks :]], 2)
            attended.append(exact)
        return attended

    def _decode_what_is_new(self, layer: BaselineLayer) -> None:
        if not layer.decoded:
            layer.decoded, new = (
                {side: Decoded(getattr(layer, side)[:, :, : self.sinks].clone()) for side in SIDES},
                layer,
            )
        elif layer.undecoded:
            new = copy.copy(layer)
            new.packed, layer.undecoded = layer.undecoded, {}
        else:
            return
        for side in SIDES:
            if (tokens := self.decode(new, side)) is not None:
                layer.decoded[side].extend(tokens)

    def _run_method(self, layer: BaselineLayer, queries: Tensor | None) -> bool:
        """Give the exact tokens to `compress`. Returns whether it has dropped tokens."""
        exact = layer.keys, layer.values
        spans = [slice(self.sinks, max(self.sinks, tokens.shape[2] - self.window)) for tokens in exact]
        shown = [tokens[:, :, span] for tokens, span in zip(exact, spans, strict=True)]
        if not any(tokens.shape[2] for tokens in shown):
            return False
        *kept, nbytes = _checked(self.compress(layer, shown[0], shown[1], queries), shown, type(self).__name__)
        has_dropped = kept[0].shape[2] < shown[0].shape[2]
        if nbytes is not None:
            layer.store(**{side: tokens.clone() for side, tokens in zip(SIDES, kept, strict=True)})
            layer.declared_row_bytes += float(nbytes) / len(layer.keys)
            kept = [tokens[:, :, :0] for tokens in shown]
        for side, whole, span, before, after in zip(SIDES, exact, spans, shown, kept, strict=True):
            if after is not before:
                setattr(layer, side, torch.cat([whole[:, :, : span.start], after, whole[:, :, span.stop :]], 2))
        return has_dropped


def require_exact_ends(sinks: int, window: int) -> None:
    for name, count in (("sinks", sinks), ("window", window)):
        if type(count) is not int or count < 0:
            raise ValueError(f"{name} must be an integer of 0 or more, not {count!r}.")


def _checked(returned: Any, shown: list[Tensor], name: str) -> tuple[Any, ...]:
    is_sequence = isinstance(returned, tuple | list) and len(returned) in (2, 3)
    if not is_sequence or not all(
        isinstance(kept, Tensor) and kept.shape[:2] + kept.shape[3:] == given.shape[:2] + given.shape[3:]
        for kept, given in zip(returned, shown, strict=False)
    ):
        raise NotImplementedError(
            f"{name}.compress must return `keys, values` or `keys, values, nbytes`, with tensors that differ from "
            f"{tuple(shown[0].shape)} and {tuple(shown[1].shape)} only in their number of tokens."
        )
    return (*returned, None)[:3]


class _Step(Step):
    """The stand-ins have a place for every token seen, since the model's mask does."""

    def __init__(self, cache: BaselineCache, layer: BaselineLayer, keys: Tensor, values: Tensor) -> None:
        self.cache, self.layer, self.tokens = cache, layer, (keys, values)
        self.is_open = True  # layers that share this one's tokens attend again

    def dense(self, side: int) -> Tensor:
        was_open, self.is_open = self.is_open, False
        if was_open and self.cache._run_method(self.layer, queries=None):
            raise NotImplementedError(NEEDS_SDPA)
        return self.tokens[side]

    def attend(self, call: AttentionCall) -> Tensor:
        # Without padding every older token is visible, so any of the mask's older columns serve.
        mask = None if call.mask is None else call.mask[..., -self.tokens[0].shape[2] :]
        return call._replace(mask=mask).over(*self.tokens)

    def observe(self, call: AttentionCall) -> None:
        if not self.is_open:
            return
        self.is_open, self.layer.scale = False, call.scale
        has_dropped = self.cache._run_method(self.layer, call.query_by_token(self.layer.new_tokens))
        if call.mask is not None and (has_dropped or self.tokens[0].shape[2] < self.layer.seen):
            last = call.mask[..., -1, :]
            if not (last if last.dtype == torch.bool else last == 0).all():
                raise NotImplementedError(
                    "Methods that evict take no padding or sliding masks: pass one row at a time."
                )
