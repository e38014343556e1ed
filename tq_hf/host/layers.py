"""transformers' own cache layers, with the operations that a packed layer has."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import CacheLayerMixin, DynamicLayer, StaticLayer, StaticSlidingWindowLayer, cache_utils

from tq_kernels.format import PAGE
from tq_kernels.store import UNLIMITED
from tq_kernels.torch_private import mark_static_address, tree_map_only

from .versions import cropped_length

Page = dict[str, Tensor]  # PAGE tokens of one row in one layer, by the fields of its snapshot


class SkippedLayer(DynamicLayer):
    """An exact layer that keeps every token and shows those within its sliding size, as a growing packed one does."""

    def __init__(self, sliding_size: int | None) -> None:
        super().__init__()
        self.sliding_size, self.is_sliding = sliding_size, sliding_size is not None

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        start = max(0, self.get_seq_length() - (self.sliding_size or UNLIMITED) + 1)
        return self.get_seq_length() + query_length - start, start

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        _, start = self.get_mask_sizes(key_states.shape[-2])
        keys, values = super().update(key_states, value_states)
        return keys[..., start:, :], values[..., start:, :]


def _stock(name: str) -> Any:
    """A class of layer, or an empty tuple, which nothing is an instance of, if this version lacks it."""
    return getattr(cache_utils, name, ())


SlidingLayer, RecurrentLayer = _stock("DynamicSlidingWindowLayer"), _stock("LinearAttentionCacheLayerMixin")
# A snapshot holds all the state of just these classes. A subclass may have more.
_KINDS = {
    **dict.fromkeys((DynamicLayer, SkippedLayer, StaticLayer), "full"),
    **dict.fromkeys((SlidingLayer, StaticSlidingWindowLayer), "sliding"),
    _stock("LinearAttentionLayer"): "recurrent",
    _stock("LinearAttentionAndFullAttentionLayer"): "recurrent+full",
    _stock("LinearAttentionAndSlidingWindowAttentionLayer"): "recurrent+sliding",
    _stock("DummyLayer"): "none",
}


class ExactSnapshot(NamedTuple):
    """An exact layer's state, which may share the layer's tensors.

    keys, values: [rows, heads, tokens, dim], or None without attention
    started:      for each recurrent state, whether it has seen a token
    """

    kind: str
    length: int
    sliding_size: int | None
    keys: Any
    values: Any
    started: list[bool]
    conv: dict[int, Tensor]
    recurrent: dict[int, Tensor]

    @property
    def device(self) -> torch.device:
        tensors = [self.keys, *self.conv.values(), *self.recurrent.values()]
        return next((tensor.device for tensor in tensors if tensor is not None), torch.device("cpu"))

    def split(self, count: int) -> tuple[list[Page], "ExactSnapshot"]:
        """The first so many pages, and the rest."""
        starts = [PAGE * (page + 1) for page in range(count)]
        (*keys, last_keys), (*values, last_values) = (side.tensor_split(starts, 2) for side in (self.keys, self.values))
        pages = [dict(zip(("keys", "values"), sides, strict=True)) for sides in zip(keys, values, strict=True)]
        return pages, self._replace(length=self.length - count * PAGE, keys=last_keys, values=last_values)

    def after(self, pages: list[Page]) -> "ExactSnapshot":
        """The snapshot that `split` made these pages and this rest of."""
        keys = torch.cat([*(page["keys"].to(self.device) for page in pages), self.keys], 2)
        values = torch.cat([*(page["values"].to(self.device) for page in pages), self.values], 2)
        return self._replace(length=self.length + len(pages) * PAGE, keys=keys, values=values)

    def without_tokens(self) -> "ExactSnapshot":
        return self._replace(length=0, keys=self.keys[:, :, :0], values=self.values[:, :, :0])


class ExactLayer:
    """A view of one of transformers' layers. A cache holds the layer itself, since models look into it."""

    def __init__(self, layer: Any) -> None:
        self.layer, self.is_recurrent = layer, isinstance(layer, RecurrentLayer)
        self.is_static_sliding = isinstance(layer, StaticSlidingWindowLayer)
        self.sliding_size = layer.sliding_window if isinstance(layer, SlidingLayer) else None
        if self.is_static_sliding:
            self.sliding_size = layer.max_cache_len
        self.has_tokens = isinstance(layer, CacheLayerMixin) and layer.keys is not None and layer.keys.dim() == 4
        self.keeps_history = self.sliding_size is None and not (self.is_recurrent and not self.has_tokens)
        self._states = range(layer.number_of_states if self.is_recurrent else 0)
        self._counter = getattr(layer, "cumulative_length_linear", None)  # 5.17 counts no recurrent tokens

    @property
    def kind(self) -> str:
        if type(self.layer) not in _KINDS:
            name = type(self.layer).__name__
            raise ValueError(f"A cache with a {name} cannot be saved or loaded. Prefill it again instead.")
        return _KINDS[type(self.layer)]

    def states(self) -> list[Tensor]:
        by_kind = (self.layer.conv_states, self.layer.recurrent_states) if self.is_recurrent else ()
        return [state for states in by_kind for state in states.values() if state is not None]

    def tokens(self) -> list[Tensor]:
        """The keys and the values, without a static layer's spare room."""
        sides = (self.layer.keys, self.layer.values) if self.has_tokens else ()
        return [side[:, :, : self.counted_length()] for side in sides]

    def counted_length(self) -> int | None:
        is_counting = self._counter is not None and any(self.layer.is_conv_states_initialized.values())
        return int(self.layer.get_seq_length()) if is_counting or isinstance(self.layer, CacheLayerMixin) else None

    def row_count(self) -> int:
        return next(map(len, self.tokens() + self.states()), 0)

    def cached_values(self) -> int:
        return sum(side.numel() for side in self.tokens())

    def snapshot(self) -> ExactSnapshot | None:
        layer, kind, states = self.layer, self.kind, self._states
        if not (self.has_tokens or self.is_recurrent):
            return None
        keys, values = self.tokens() or (None, None)
        conv = {state: layer.conv_states[state] for state in states if layer.is_conv_states_initialized[state]}
        return ExactSnapshot(
            kind=kind,
            length=self.counted_length() or 0,
            sliding_size=self.sliding_size,
            keys=keys,
            values=values,
            started=[bool(layer.has_previous_state[state]) for state in states],
            conv={state: tensor[..., -layer.conv_kernel_size[state] :] for state, tensor in conv.items()},
            recurrent={
                state: layer.recurrent_states[state] for state in states if layer.is_recurrent_states_initialized[state]
            },
        )

    def restore(self, snapshot: ExactSnapshot) -> None:
        """Fill the empty layer."""
        layer, length = self.layer, snapshot.length
        if snapshot.keys is not None and snapshot.sliding_size != self.sliding_size:
            raise ValueError(f"it has a sliding window of {snapshot.sliding_size}, and not {self.sliding_size}.")
        if snapshot.keys is not None and length:
            if not snapshot.keys.numel() or (not self.sliding_size and 0 <= layer.get_max_length() < length):
                raise ValueError(f"it has {tuple(snapshot.keys.shape)} keys, which contradicts its length or options.")
            layer.update(snapshot.keys, snapshot.values)
            if self.sliding_size:
                setattr(layer, "cumulative_length_int" if self.is_static_sliding else "cumulative_length", length)
        for state, has_started in zip(self._states, snapshot.started, strict=True):
            if state in snapshot.conv:
                layer.update_conv_state(snapshot.conv[state], state)
            if state in snapshot.recurrent:
                layer.update_recurrent_state(snapshot.recurrent[state], state)
            layer.has_previous_state[state] = has_started
        if self._counter is not None:
            if any(snapshot.started) and not length:
                raise ValueError("it does not say how many tokens its recurrent layers have seen. Prefill it again.")
            layer.cumulative_length_linear.fill_(length)

    def _has_rolled(self) -> bool:
        return self.is_static_sliding and self.layer.cumulative_length_int > self.sliding_size

    def fewest_kept(self) -> int:
        """The shortest length that a crop is sure to reach. It is past the layer's own if any crop may be refused."""
        is_full = isinstance(self.layer, SlidingLayer) and self.layer.get_seq_length() >= self.sliding_size
        return UNLIMITED if is_full or self.is_recurrent or self._has_rolled() else 0

    def crop(self, tokens_to_remove: int) -> None:
        """5.17 cannot crop a static layer, and 5.27 would go below zero and past a sliding window."""
        layer = self.layer
        if type(layer) not in (StaticLayer, StaticSlidingWindowLayer):
            layer.crop(tokens_to_remove)
        elif int(tokens_to_remove):
            if self._has_rolled():
                raise RuntimeError(
                    "This cache cannot be cropped: with max_cache_len, a sliding layer drops the tokens behind its "
                    "window. Leave out max_cache_len."
                )
            layer.cumulative_length.fill_(kept := cropped_length(int(layer.get_seq_length()), tokens_to_remove))
            if self.is_static_sliding:
                layer.cumulative_length_int = kept

    def select(self, chosen: list[int]) -> None:
        layer = self.layer
        layer.reorder_cache(torch.tensor(chosen, dtype=torch.long, device="cpu"))  # it takes any number of rows
        if isinstance(layer, StaticLayer) and layer.is_initialized and len(layer.keys) != layer.batch_size:
            layer.batch_size = len(layer.keys)
            mark_static_address(layer.keys)
            mark_static_address(layer.values)

    def reset(self) -> None:
        """Static layers keep their buffers, for the graph's sake. The others let go, and so take any batch size."""
        layer = self.layer
        layer.reset()
        if isinstance(layer, DynamicLayer):  # 5.17 keeps their length
            layer.keys, layer.values, layer.is_initialized = None, None, False
        for state in self._states:
            layer.conv_states[state] = layer.recurrent_states[state] = None
            layer.is_conv_states_initialized[state] = layer.is_recurrent_states_initialized[state] = False

    def move(self, device: torch.device) -> None:
        """transformers' layers keep their tensors, and their device, in plain attributes and dictionaries."""
        state = tree_map_only(Tensor, lambda tensor: tensor.to(device), vars(self.layer))
        vars(self.layer).update(tree_map_only(torch.device, lambda _: device, state))
