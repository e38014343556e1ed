"""One compressed layer, and what the layers of one cache share."""

import warnings
import weakref
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

from tq_kernels.backend import Backend, select_backend
from tq_kernels.coding import dense, plain_tensors
from tq_kernels.format import Codec, History

from . import history as histories
from .calibration import Calibration
from .codebooks import build_codec
from .compat import cropped_length
from .lazy import KEYS, VALUES, AttentionCall, lazy_pair
from .options import Options
from .packing import pack, real_tokens
from .plan import Segments, plan

_MOST_FUSED_QUERIES = 128  # a KV head; beyond this, decoding the layer once is less work than unpacking it for each
_FUSED_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_LOGIT_ERROR_LIMIT = 1.0  # an error this large changes attention weights by a factor of e


class Shared:
    """The options, the codecs, and the one layer that may be waiting to be packed."""

    def __init__(self, options: Options, backend: str, compiles_attention: bool) -> None:
        self.options = options
        self.backend = backend
        self.compiles_attention = compiles_attention
        self.codecs: dict[tuple[Segments, torch.device], Codec] = {}
        self.pending: weakref.ref[PackedLayer] | None = None
        self.warned_dense = False
        self.noisy_layers: list[int] = []

    def __getstate__(self) -> dict[str, Any]:
        self.settle()
        return self.__dict__

    def settle(self) -> None:
        """Pack the pending layer, whose attention went by unseen."""
        if self.pending is not None and (layer := self.pending()) is not None:
            layer.settle(None)
        self.pending = None

    def segments(self, key_dim: int, value_dim: int) -> tuple[Segments, Segments]:
        return plan(self.options, key_dim, value_dim)

    def codec(self, segments: Segments, device: torch.device, stored: Codec | None = None) -> Codec:
        if (segments, device) not in self.codecs:
            with plain_tensors(device):
                self.codecs[segments, device] = (stored or build_codec(segments, self.options.seed)).to(device)
        return self.codecs[segments, device]


class PackedLayer(DynamicLayer):
    """Holds every token it is given, also for a sliding layer: there the mask enforces the window."""

    def __init__(self, shared: Shared, index: int) -> None:  # DynamicLayer's would assign `keys`
        self.shared = shared
        self.index = index
        self.history: History | None = None
        self.calibration: Calibration | None = None
        self.path = "unused"

    def __getstate__(self) -> dict[str, Any]:
        self.shared.settle()
        return self.__dict__

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if self.history is not None and torch.is_inference_mode_enabled():  # such a copy could not be written to later
            self.history = histories.mapped(self.history, Tensor.clone, lambda codec: codec)

    @property
    def is_initialized(self) -> bool:
        return self.history is not None

    @property
    def backend(self) -> Backend:
        return select_backend(self.shared.backend, self.device)

    @property
    def device(self) -> torch.device:
        if self.history is None:
            raise AttributeError("An empty layer has no device.")
        return self.history.sink_positions.device

    @property
    def dtype(self) -> torch.dtype:
        if self.history is None:
            raise AttributeError("An empty layer has no dtype.")
        return self.history.keys.tail.dtype

    def _read(self, side: int) -> Tensor | None:
        self.shared.settle()
        return None if self.history is None else dense(self.backend, self.history, self.history[:2][side])

    def _refuse_assignment(self, tokens: Tensor) -> NoReturn:
        raise AttributeError(
            "A TurboQuantCache layer's keys and values are decoded copies and cannot be assigned. "
            "Use the cache's crop, reorder_cache, batch_select_indices or reset."
        )

    keys = property(lambda self: self._read(KEYS), _refuse_assignment)
    values = property(lambda self: self._read(VALUES), _refuse_assignment)

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        options, device = self.shared.options, key_states.device
        select_backend(self.shared.backend, device)
        key_segments, value_segments = self.shared.segments(key_states.shape[3], value_states.shape[3])
        codecs = self.shared.codec(key_segments, device), self.shared.codec(value_segments, device)
        self.history = histories.empty(key_states, value_states, codecs, centred=options.adaptive)
        with plain_tensors(device):
            self.calibration = Calibration.start(key_states)

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if torch.compiler.is_compiling() or self.shared.compiles_attention:
            return _update_outside_graph(self, key_states, value_states)
        return self.update_lazily(key_states, value_states)

    def update_lazily(self, key_states: Tensor, value_states: Tensor) -> tuple[Tensor, Tensor]:
        self.shared.settle()
        history = self._history_for(key_states, value_states)
        live = None
        if key_states.requires_grad or value_states.requires_grad:
            live = (key_states, value_states)
            key_states, value_states = key_states.detach(), value_states.detach()
        backend = self.backend
        self.history = history = histories.appended(backend, history, key_states, value_states)
        self.shared.pending = weakref.ref(self)
        step = _Step(self, backend, history, key_states.shape[2], live)
        return lazy_pair(step, history.keys.tail, history.values.tail, history.length)

    def _history_for(self, keys: Tensor, values: Tensor) -> History:
        """The history these tokens may be appended to: the kernels trust every shape."""
        if keys.dim() != 4 or keys.shape[:-1] != values.shape[:-1] or keys.device != values.device:
            raise ValueError(
                f"Layer {self.index} needs keys and values of [batch, heads, tokens, dim] on one device that differ "
                f"in dim at most, not {tuple(keys.shape)} and {tuple(values.shape)}. Leave it out with skip_layers."
            )
        if self.history is None or not self.history.length:
            self.lazy_initialization(keys, values)
        assert self.history is not None
        batch, heads, _, key_dim = self.history.keys.tail.shape
        held = (batch, heads, key_dim, self.history.values.tail.shape[3])
        given = (keys.shape[0], keys.shape[1], keys.shape[3], values.shape[3])
        if held != given:
            names = ("batch size", "KV head count", "key size", "value size")
            name, was, now = next(field for field in zip(names, held, given, strict=True) if field[1] != field[2])
            expand = "To expand a prefix for beams or samples, call batch_repeat_interleave. " * (name == "batch size")
            raise ValueError(
                f"Layer {self.index} of this cache holds {name} {was}, but was given {name} {now}. "
                f"{expand}For other inputs or another model, use a new cache."
            )
        if keys.device != self.device:  # as after loading a cache for a model that is spread over devices
            self._map(lambda tensor: tensor.to(keys.device), keys.device)
        return self.history

    def settle(self, call: AttentionCall | None, new_tokens: int = 0) -> None:
        """Learn from the attention call, if it was seen, and pack what is due."""
        self.shared.pending = None
        history, options = self.history, self.shared.options
        assert history is not None
        due = options.packable(history.length) > history.packed
        learning = call is not None and self.calibration is not None and options.adaptive
        if not due and not learning:
            return
        with plain_tensors(self.device):
            real = real_tokens(call.mask, history, new_tokens) if call else None
            if call and self.calibration and learning:
                self.calibration = self.calibration.after(call, real, new_tokens)
            if due:
                self.history, self.calibration, error = pack(self.backend, history, self.calibration, options, real)
                if error > _LOGIT_ERROR_LIMIT and self.index not in self.shared.noisy_layers:
                    self._warn_noisy(error)

    def _warn_noisy(self, error: float) -> None:
        self.shared.noisy_layers.append(self.index)
        warnings.warn(
            f"TurboQuantCache cannot hold layer {self.index} at this size: its keys are so large that attention logits "
            f"will be off by about {error:.1f}. Add {tuple(self.shared.noisy_layers)} to skip_layers, or raise "
            "key_bits: each bit halves the error.",
            stacklevel=2,
        )

    def get_seq_length(self) -> int:
        return 0 if self.history is None else self.history.length

    def reset(self) -> None:
        self.shared.settle()
        self.history = self.calibration = None
        self.path = "unused"

    def crop(self, tokens_to_remove: int) -> None:
        self.shared.settle()
        length = cropped_length(self.get_seq_length(), tokens_to_remove)
        if self.history is not None and length < self.history.length:
            self.history = histories.cropped(self.history, length)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._map(lambda tensor: tensor.repeat_interleave(repeats, 0))

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.history is not None:
            rows = torch.arange(len(self.history.sink_positions), device=self.device)
            rows = rows[indices.to(self.device) if isinstance(indices, Tensor) else indices].reshape(-1)
            self._map(lambda tensor: tensor.index_select(0, rows))

    def _map(self, change: Any, device: torch.device | None = None) -> None:
        self.shared.settle()
        if self.history is None:
            return
        target = device or self.device
        self.history = histories.mapped(self.history, change, lambda old: self.shared.codec(old.segments, target, old))
        if self.calibration is not None:
            self.calibration = Calibration(*map(change, self.calibration))

    def offload(self) -> NoReturn:
        raise NotImplementedError("TurboQuantCache does not offload layers. Lower `bits` to make it smaller.")

    prefetch = offload


class _Step:
    """One update's view of a layer. It stays valid after the layer has moved on, as layers that share a cache need."""

    def __init__(
        self,
        layer: PackedLayer,
        backend: Backend,
        history: History,
        new_tokens: int,
        live: tuple[Tensor, Tensor] | None,
    ) -> None:
        self.layer = layer
        self.backend = backend
        self.history = history
        self.new_tokens = new_tokens
        self.live = live  # the new tokens with their autograd graph

    def dense(self, side: int) -> Tensor:
        self.layer.path = "dense"
        shared = self.layer.shared
        if self.history.packed and not shared.warned_dense:
            shared.warned_dense = True
            warnings.warn(
                "TurboQuantCache is decoding each layer for attention, which is right and stays small, but is slow. "
                "The fused kernel needs attn_implementation='sdpa', an uncompiled model, and one that hands its cached "
                "keys and values straight to attention.",
                stacklevel=2,
            )
        return self._decoded(side)

    def _decoded(self, side: int) -> Tensor:
        tokens = dense(self.backend, self.history, self.history[:2][side])
        if self.live is not None:
            tokens[:, :, self.history.length - self.new_tokens :] = self.live[side]
        return tokens

    def attend(self, call: AttentionCall) -> Tensor:
        history, layer = self.history, self.layer
        query, mask = call[:2]
        keys, values = history.keys.tail, history.values.tail
        differentiable = torch.is_grad_enabled() and (
            self.live is not None or query.requires_grad or (mask is not None and mask.requires_grad)
        )
        layer.path = "fused"
        if not differentiable and not history.packed:
            output = call.over(
                keys[:, :, : history.recent].to(query.dtype), values[:, :, : history.recent].to(query.dtype)
            )
        elif (
            differentiable
            or call.dropout
            or call.is_causal
            or query.shape[1] * query.shape[2] > _MOST_FUSED_QUERIES * keys.shape[1]
            or not (query.dtype in _FUSED_DTYPES and keys.dtype in _FUSED_DTYPES and values.dtype in _FUSED_DTYPES)
        ):
            layer.path = "dense"
            output = call.over(self._decoded(KEYS).to(query.dtype), self._decoded(VALUES).to(query.dtype))
        else:
            output = self.backend.attend(query, history, mask, call.scale)
        return output

    def observe(self, call: AttentionCall) -> None:
        layer, pending = self.layer, self.layer.shared.pending
        if layer.history is self.history and pending is not None and pending() is layer:
            layer.settle(call, self.new_tokens)


@torch.compiler.disable
def _update_outside_graph(layer: PackedLayer, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """A compiled graph cannot take lazy tensors, so it gets the decoded layer."""
    step = layer.update_lazily(keys, values)[0].step  # type: ignore[attr-defined]
    return step.dense(KEYS), step.dense(VALUES)
