"""Writing a cache's layers to a file. docs/file-format.md lists the fields."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin, LinearAttentionCacheLayerMixin

from tq_kernels.format import PAGE
from tq_kernels.pool import Pool
from tq_kernels.torch_backend.codes import erase_from

from ..cache.layer import PackedLayer
from ..identity.record import WeightsRecord
from ..profiles.profile import fields_of
from ..spec.cache import CacheSpec
from ..spec.model import tensor_parallel_rank
from .codecs import CodecWriter
from .container import FilePath, Format

FORMAT = Format("tq-hf cache", version=7, first_fully_checked=4)
_KINDS = {
    "packed": ("GrowingLayer", "FixedLayer"),
    "full": ("DynamicLayer", "SkippedLayer", "StaticLayer"),
    "sliding": ("DynamicSlidingWindowLayer", "StaticSlidingWindowLayer"),
    "recurrent": ("LinearAttentionLayer",),
    "recurrent+full": ("LinearAttentionAndFullAttentionLayer",),
    "recurrent+sliding": ("LinearAttentionAndSlidingWindowAttentionLayer",),
    "none": ("DummyLayer",),
}
_STORED = ("sinks", "tail", "sink_positions", "order", "stretch", "fitted", "query_squares", "query_counts")
Fields = tuple[dict[str, Any], dict[str, Tensor]]  # for the header, and tensors


def kind_of(layer: Any) -> str:
    for kind, classes in _KINDS.items():
        if type(layer).__name__ in classes:
            return kind
    raise ValueError(f"A cache with a {type(layer).__name__} cannot be saved or loaded. Prefill it again instead.")


def window_of(layer: Any) -> int | None:
    """Of an uncompressed layer that drops its oldest tokens."""
    return layer.max_cache_len if hasattr(layer, "cumulative_length_int") else getattr(layer, "sliding_window", None)


def write(
    path: FilePath, spec: CacheSpec, layers: list[Any], *, weights: WeightsRecord, metadata: Mapping[str, str]
) -> None:
    layer_header, tensors = layer_fields(spec, list(map(_without_traces, layers)))
    header = {
        "options": spec.options.arguments() | {"max_cache_len": spec.max_cache_len},
        "skip_layers": spec.skipped,
        "exact_windows": not any(layer.releases for layer in spec.layers),
        "model": spec.model_shape,
        "rotary": spec.rotary_settings,
        "weights": weights.to_json(),
        "shard": _shard(spec, layers),
        "metadata": checked_metadata(metadata),
    }
    profile_header, profile_tensors = ({}, {}) if spec.profile is None else fields_of(spec.profile)
    FORMAT.write(path, header | profile_header | layer_header, tensors | profile_tensors)


def _without_traces(layer: Any) -> Any:
    """The layer, or a copy of it whose basis was not fitted on tokens that have since been cropped."""
    if not isinstance(layer, PackedLayer):
        return layer
    layer.pack_unseen()
    layer.take_writes()
    if layer.fitted_at <= layer.lengths()[0]:
        return layer
    layer = copy.copy(layer)
    layer.unpack_cropped_page()
    layer.refit_to_what_is_held()
    return layer


def layer_fields(spec: CacheSpec, layers: list[Any]) -> Fields:
    """The tensors stay on their devices, and some are the layers' own."""
    text_layers = [layer for index, layer in enumerate(layers) if index not in spec.image_layers]
    _require_whole(text_layers, spec.model_shape["model_type"])
    codecs = CodecWriter()
    tensors: dict[str, Tensor] = {}
    entries: dict[str, dict[str, Any]] = {}
    for index, layer in enumerate(layers):
        kind, parts = kind_of(layer), []
        if isinstance(layer, PackedLayer):
            parts.append(_packed_fields(layer, codecs))
        elif isinstance(layer, CacheLayerMixin):
            parts.append(_exact_fields(layer))
        if isinstance(layer, LinearAttentionCacheLayerMixin):
            parts.append(_recurrent_fields(layer))
        for entry, own_tensors in parts:
            if entry:
                entries.setdefault(str(index), {"kind": kind}).update(entry)
                tensors |= {f"layers.{index}.{name}": tensor for name, tensor in own_tensors.items()}
    return {"layers": entries} | codecs.header(), tensors | codecs.tensors()


def checked_metadata(metadata: Any) -> dict[str, str]:
    if not isinstance(metadata, Mapping) or not all(
        isinstance(part, str) for item in metadata.items() for part in item
    ):
        raise ValueError("metadata must map strings to strings. For anything else, use json.dumps.")
    return dict(metadata)


def _shard(spec: CacheSpec, layers: list[Any]) -> dict[str, int] | None:
    """Under tensor parallelism, a rank holds a share of each layer's heads."""
    heads = max((layer.shape.heads for layer in layers if isinstance(layer, PackedLayer)), default=0)
    ranks = (spec.model_shape["num_key_value_heads"] or 0) // heads if heads else 0
    rank = tensor_parallel_rank(ranks) if ranks > 1 else None
    return None if rank is None else {"rank": rank, "ranks": ranks}


def _require_whole(layers: list[Any], model_type: str | None) -> None:
    """Raise unless these layers are all that a model needs to go on."""
    if model_type == "recurrent_gemma":
        raise ValueError("RecurrentGemma keeps its recurrent state in the model, so its cache alone cannot be saved.")
    # Recurrent layers count tokens only from transformers 5.27 on.
    counted = [layer for layer in layers if isinstance(layer, CacheLayerMixin) or _is_counting(layer)]
    lengths = sorted({int(layer.get_seq_length()) for layer in counted})
    if len(lengths) > 1:
        raise ValueError(
            f"This cache's layers hold different numbers of tokens ({', '.join(map(str, lengths))}), as after an "
            "interrupted forward, so it cannot be saved. Reset it, and prefill it again."
        )


def _is_counting(layer: Any) -> bool:
    return hasattr(layer, "cumulative_length_linear") and any(layer.is_conv_states_initialized.values())


def _packed_fields(layer: PackedLayer, codecs: CodecWriter) -> Fields:
    layer.pack_unseen()
    layer.take_writes()
    if layer.lengths()[1] % layer.spec.policy.granule:
        layer = copy.copy(layer)
        layer.unpack_cropped_page()
    if (snapshot := layer.snapshot()) is None:
        return {}, {}
    pool = Pool(snapshot.codebook, snapshot.pages)
    page_table = torch.from_numpy(snapshot.page_table)
    if snapshot.packed % PAGE and len(pool.pages):  # the slots after them may hold tokens that were cropped
        pool = Pool(snapshot.codebook, snapshot.pages.cpu())
        erase_from(pool, page_table[:, -1].unique().long(), snapshot.packed % PAGE)
    entry = {
        "oldest": snapshot.oldest,
        "packed": snapshot.packed,
        "recent": snapshot.length - snapshot.packed,
        "fitted_at": layer.fitted_at,
        "codecs": codecs.numbers(snapshot.codebook),
        "blocks": snapshot.codebook.plan.blocks,
    }
    return entry, {"pages": pool.pages, "page_table": page_table} | {name: getattr(snapshot, name) for name in _STORED}


def _exact_fields(layer: Any) -> Fields:
    if not layer.is_initialized or layer.keys.dim() != 4:
        return {}, {}
    length = int(layer.get_seq_length())
    return {"length": length, "window": window_of(layer)}, {
        "keys": layer.keys[:, :, :length],
        "values": layer.values[:, :, :length],
    }


def _recurrent_fields(layer: Any) -> Fields:
    states, tensors = range(layer.number_of_states), {}
    for state in states:
        if layer.is_conv_states_initialized[state]:
            tensors[f"conv.{state}"] = layer.conv_states[state][..., -layer.conv_kernel_size[state] :]
        if layer.is_recurrent_states_initialized[state]:
            tensors[f"recurrent.{state}"] = layer.recurrent_states[state]
    entry: dict[str, Any] = {"started": [bool(layer.has_previous_state[state]) for state in states]}
    if _is_counting(layer):
        entry["seen"] = int(layer.cumulative_length_linear)
    return entry, tensors
