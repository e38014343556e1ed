"""Writing a cache's layers to a file. docs/file-format.md lists the fields."""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin, LinearAttentionCacheLayerMixin

from tq_kernels.format import PAGE
from tq_kernels.pool import Pool
from tq_kernels.store import Count
from tq_kernels.torch_backend.codes import erase_from

from ..files.codecs import CodecWriter
from ..files.container import FilePath, Format
from .layer import PackedLayer
from .paging import pages_of

FORMAT = Format("tq-hf cache", version=6, first_fully_checked=4)
_KINDS = {
    "packed": ("GrowingLayer", "FixedLayer"),
    "full": ("DynamicLayer", "SkippedLayer", "StaticLayer"),
    "sliding": ("DynamicSlidingWindowLayer", "StaticSlidingWindowLayer"),
    "recurrent": ("LinearAttentionLayer",),
    "recurrent+full": ("LinearAttentionAndFullAttentionLayer",),
    "recurrent+sliding": ("LinearAttentionAndSlidingWindowAttentionLayer",),
    "none": ("DummyLayer",),
}
Fields = tuple[dict[str, Any], dict[str, Tensor]]  # for the header, and tensors


def kind_of(layer: Any) -> str:
    for kind, classes in _KINDS.items():
        if type(layer).__name__ in classes:
            return kind
    raise ValueError(f"A cache with a {type(layer).__name__} cannot be saved or loaded. Prefill it again instead.")


def window_of(layer: Any) -> int | None:
    """Of an uncompressed layer that drops its oldest tokens."""
    return layer.max_cache_len if hasattr(layer, "cumulative_length_int") else getattr(layer, "sliding_window", None)


def save(path: FilePath, layers: list[Any], header: dict[str, Any], more_tensors: dict[str, Tensor]) -> None:
    codecs = CodecWriter()
    entries: dict[str, dict[str, Any]] = {}
    tensors = dict(more_tensors)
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
    FORMAT.write(path, header | {"layers": entries} | codecs.header(), tensors | codecs.tensors())


def require_whole(layers: list[Any], model_type: str | None) -> None:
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
    if layer.lengths()[1] % layer.policy.granule:
        layer = copy.copy(layer)
        layer.unpack_cropped_page()
    if layer.store is None:
        return {}, {}
    store, rows, (length, packed) = layer.store, layer.store.rows, layer.lengths()
    entry = {"oldest": layer.oldest(), "packed": packed, "recent": length - packed}
    entry_codecs = {"codecs": codecs.numbers(store.pool.codebook), "blocks": store.plan.blocks}
    held, page_table = torch.from_numpy(pages_of(store, range(layer.oldest(), packed))).unique(return_inverse=True)
    # Slots that are not in use may still hold tokens that were cropped, or that came before a reset.
    pool = Pool(store.pool.codebook, store.pool.pages[held.long()].cpu())
    if packed % PAGE and len(held):
        erase_from(pool, page_table[:, -1].unique(), packed % PAGE)
    is_free = (rows.sink_positions < 0)[..., None, None]
    return entry | entry_codecs, {
        "pages": pool.pages,
        "page_table": page_table.int(),
        "sinks": rows.exact[:, : store.sink_slots].masked_fill(is_free, 0),
        "tail": rows.exact[:, store.tail_slot(torch.arange(packed, length, device=store.device))],
        "sink_positions": rows.sink_positions,
        "order": rows.order,
        "stretch": rows.stretch,
        "fitted": store.count(Count.FITTED) != 0,
        "query_squares": rows.query_squares,
        "query_counts": rows.query_counts,
    }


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
