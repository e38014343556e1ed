"""A cache's layers in a file. docs/file-format.md lists the fields."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

import torch
from transformers.cache_utils import DynamicLayer, LinearAttentionCacheLayerMixin

from tq_kernels.format import History, Side

from . import storage
from .calibration import Calibration
from .checks import require_integer
from .layer import PackedLayer
from .options import Options

_FORMAT = "tq-hf cache"
_SIDES = ("keys", "values")
_KINDS = {
    "PackedLayer": "packed",
    "DynamicLayer": "full",
    "DynamicSlidingWindowLayer": "sliding",
    "LinearAttentionLayer": "recurrent",
    "LinearAttentionAndFullAttentionLayer": "recurrent+full",
    "LinearAttentionAndSlidingWindowAttentionLayer": "recurrent+sliding",
    "DummyLayer": "none",
}


def _kind(layer: Any) -> str:
    if type(layer).__name__ not in _KINDS:
        raise ValueError(f"A cache with a {type(layer).__name__} cannot be saved or loaded. Prefill it again instead.")
    return _KINDS[type(layer).__name__]


def save(
    path: storage.FilePath, layers: list[Any], options: Options, skipped: list[int], model: dict[str, Any]
) -> None:
    writer, entries = storage.Writer(), {}
    for index, layer in enumerate(layers):
        name, kind = f"layers.{index}", _kind(layer)
        entry: dict[str, Any] = {}
        if isinstance(layer, PackedLayer):
            entry |= _save_packed(writer, name, layer)
        elif isinstance(layer, DynamicLayer) and layer.is_initialized and layer.keys.dim() == 4:
            writer.add(f"{name}.keys", layer.keys)
            writer.add(f"{name}.values", layer.values)
            entry |= {"length": int(DynamicLayer.get_seq_length(layer)), "window": None}
            if hasattr(layer, "sliding_window"):
                entry |= {"length": layer.cumulative_length, "window": layer.sliding_window}
        if isinstance(layer, LinearAttentionCacheLayerMixin):
            entry |= _save_recurrent(writer, name, layer)
        if entry:
            entries[str(index)] = {"kind": kind, **entry}
    writer.write(path, _FORMAT, {"options": asdict(options), "skip_layers": skipped, "model": model, "layers": entries})


def _save_packed(writer: storage.Writer, name: str, layer: PackedLayer) -> dict[str, Any]:
    history = layer.history
    if history is None:
        return {}
    codecs = []
    for side_name, side in zip(_SIDES, history[:2], strict=True):
        codecs.append(writer.add_pages(f"{name}.{side_name}", side.pages, history.packed))
        writer.add(f"{name}.{side_name}.sinks", side.sinks)
        writer.add(f"{name}.{side_name}.tail", side.tail[:, :, : history.recent])
    writer.add(f"{name}.sink_positions", history.sink_positions)
    if layer.calibration is not None:
        for field, tensor in layer.calibration._asdict().items():
            writer.add(f"{name}.{field}", tensor)
    return {
        "packed": history.packed,
        "recent": history.recent,
        "codecs": codecs,
        "calibrating": bool(layer.calibration),
    }


def _save_recurrent(writer: storage.Writer, name: str, layer: Any) -> dict[str, Any]:
    states = range(layer.number_of_states)
    for state in states:
        if layer.is_conv_states_initialized[state]:
            writer.add(f"{name}.conv.{state}", layer.conv_states[state][..., -layer.conv_kernel_size[state] :])
        if layer.is_recurrent_states_initialized[state]:
            writer.add(f"{name}.recurrent.{state}", layer.recurrent_states[state])
    return {"started": [bool(layer.has_previous_state[state]) for state in states]}


@dataclass(frozen=True)
class StoredCache:
    file: storage.Reader

    def arguments(self, model: dict[str, Any]) -> dict[str, Any]:
        """The constructor's arguments, once the model is known to have the stored shape."""
        for field, stored in self.file.header["model"].items():
            if model[field] != stored:
                raise ValueError(f"it was saved for a model with {field}={stored}, but this config has {model[field]}.")
        return {**self.file.header["options"], "skip_layers": self.file.header["skip_layers"]}

    def restore(self, layers: list[Any]) -> None:
        entries = self.file.header["layers"]
        for key, entry in entries.items():
            layer, name = layers[require_integer("A layer's index", int(key), 0, len(layers) - 1)], f"layers.{key}"
            if entry["kind"] != _kind(layer):
                raise ValueError(f"its layer {key} is {entry['kind']}, but this config makes it {_kind(layer)}.")
            if "packed" in entry:
                self._restore_packed(name, entry, layer)
            if "length" in entry:
                self._restore_exact(name, entry, layer)
            if "started" in entry:
                self._restore_recurrent(name, entry, layer)
        length = max(
            (entry.get("length", 0) + entry.get("packed", 0) + entry.get("recent", 0) for entry in entries.values()),
            default=0,
        )
        for layer in layers:
            if hasattr(layer, "cumulative_length_linear"):  # absent in transformers 5.17, so files do not hold it
                layer.cumulative_length_linear.fill_(length)

    def _restore_packed(self, name: str, entry: dict[str, Any], layer: PackedLayer) -> None:
        file, options = self.file, layer.shared.options
        packed, recent = (require_integer(f"{name}'s {field}", entry[field], 0) for field in ("packed", "recent"))
        batch, heads, _, key_dim = file.tensor(f"{name}.keys.tail", None, None, None, recent, None).shape
        positions = file.tensor(f"{name}.sink_positions", torch.int32, batch, None)
        slots = positions.shape[1]
        if slots not in (0, options.sinks) or ((positions < -1) | (positions >= packed)).any():
            raise ValueError(f"{name}.sink_positions contradicts the number of sinks or of packed tokens.")

        def side(prefix: str, codec: int) -> Side:
            pages = file.pages(prefix, codec, batch, heads, packed, options.adaptive)
            # Layers that start later, or move, must use the stored codec too.
            pages = pages._replace(codec=layer.shared.codec(pages.codec.segments, pages.order.device, pages.codec))
            dim = pages.order.shape[2]
            if pages.codec.rotation.shape[1] != dim:
                raise ValueError(f"{prefix} has a codec for another head size.")
            tail = file.tensor(f"{prefix}.tail", None, batch, heads, recent, dim)
            return Side(pages, file.tensor(f"{prefix}.sinks", tail.dtype, batch, heads, slots, dim), tail)

        keys, values = (
            side(f"{name}.{side_name}", codec) for side_name, codec in zip(_SIDES, entry["codecs"], strict=True)
        )
        layer.history = History(keys, values, positions, packed, recent)
        if entry["calibrating"]:
            layer.calibration = Calibration(
                file.tensor(f"{name}.fitted", torch.bool, batch),
                file.tensor(f"{name}.query_squares", torch.float32, batch, heads, key_dim),
                file.tensor(f"{name}.query_count", torch.float32, batch),
            )

    def _restore_exact(self, name: str, entry: dict[str, Any], layer: Any) -> None:
        length, window = require_integer(f"{name}'s length", entry["length"], 0), getattr(layer, "sliding_window", None)
        if entry["window"] != window:
            raise ValueError(f"{name} has a sliding window of {entry['window']}, but this config has {window}.")
        keys = self.file.tensor(f"{name}.keys", None, None, None, None if window else length, None)
        if window and not min(length, window - 1) <= keys.shape[2] <= length:
            raise ValueError(f"{name} holds {keys.shape[2]} tokens, which contradicts its length and window.")
        layer.update(keys, self.file.tensor(f"{name}.values", None, *keys.shape[:3], None))
        if window:
            layer.cumulative_length = length

    def _restore_recurrent(self, name: str, entry: dict[str, Any], layer: Any) -> None:
        for state, started in zip(range(layer.number_of_states), entry["started"], strict=True):
            for kind, update in (("conv", layer.update_conv_state), ("recurrent", layer.update_recurrent_state)):
                if (tensor := self.file.tensors.get(f"{name}.{kind}.{state}")) is not None:
                    update(tensor.to(self.file.device), state)
            layer.has_previous_state[state] = bool(started)


@contextmanager
def reading(path: storage.FilePath, device: torch.device) -> Iterator[StoredCache]:
    with storage.reading(path, _FORMAT, device) as file:
        yield StoredCache(file)
