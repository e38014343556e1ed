"""A cache's layers as snapshots and back, and what a cache's file says of its options and its model."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedConfig

from tq_kernels.format import KEYS, VALUES

from ..checks import require_integer
from ..files.container import FilePath, Format, OpenFile
from ..files.layer_reading import plan_and_tables, require_sound
from ..files.layer_writing import Snapshots, layer_fields
from ..host.config import context_length, model_shape, require_same_model, rotary_settings, tensor_parallel_rank
from ..host.layers import ExactLayer
from ..identity.record import WeightsRecord
from ..layers.packed import PackedLayer
from ..profiles.profile import fields_of, profile_in
from ..spec.layers import Kind
from ..spec.options import Allocation
from .before_graphs import lengthen_rings
from .spec import CacheSpec

FORMAT = Format("tq-hf cache", version=7, first_fully_checked=4)
Layer = PackedLayer | ExactLayer


def snapshots_of(spec: CacheSpec, layers: list[Layer], *, refits: bool) -> Snapshots:
    """The state of the layers that have any. It raises ValueError unless a model can go on from that alone."""
    if spec.model_shape["model_type"] == "recurrent_gemma":
        raise ValueError("RecurrentGemma keeps its recurrent state in the model, so its cache alone cannot be saved.")
    counted = [layer.counted_length() for index, layer in enumerate(layers) if index not in spec.image_layers]
    if len(lengths := sorted({length for length in counted if length is not None})) > 1:
        raise ValueError(
            f"This cache's layers hold different numbers of tokens ({', '.join(map(str, lengths))}), as after an "
            "interrupted forward, so it cannot be saved. Reset it, and prefill it again."
        )
    cleaned = (
        layer.without_cropped_text(refits=refits) if isinstance(layer, PackedLayer) else layer for layer in layers
    )
    return {index: snapshot for index, layer in enumerate(cleaned) if (snapshot := layer.snapshot()) is not None}


def restore(snapshots: Snapshots, layers: list[Layer]) -> None:
    """Fill empty layers with snapshots that were stored, and so are checked."""
    length = max((snapshot.length for snapshot in snapshots.values()), default=0)
    lengthen_rings(layers, length)
    for index, snapshot in snapshots.items():
        layer = layers[index]
        if snapshot.kind != layer.kind:
            raise ValueError(f"its layer {index} is {snapshot.kind}, but this config makes it {layer.kind}.")
        if isinstance(layer, PackedLayer):
            require_sound(snapshot, layer.spec)
        # Under transformers 5.17, only the other layers know how many tokens a recurrent one has seen.
        layer.restore(snapshot._replace(length=length) if snapshot.kind == "recurrent" else snapshot)


def write(
    path: FilePath, spec: CacheSpec, layers: list[Layer], *, weights: WeightsRecord, metadata: Mapping[str, str]
) -> None:
    layer_header, tensors = layer_fields(snapshots_of(spec, layers, refits=True))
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


def checked_metadata(metadata: Any) -> dict[str, str]:
    if not isinstance(metadata, Mapping) or not all(isinstance(text, str) for text in (*metadata, *metadata.values())):
        raise ValueError("metadata must map strings to strings. For anything else, use json.dumps.")
    return dict(metadata)


def _shard(spec: CacheSpec, layers: list[Layer]) -> dict[str, int] | None:
    """Which share of each layer's heads this process holds under tensor parallelism."""
    heads = max((layer.shape.heads for layer in layers if isinstance(layer, PackedLayer)), default=0)
    ranks = (spec.model_shape["num_key_value_heads"] or 0) // heads if heads else 0
    rank = tensor_parallel_rank(ranks) if ranks > 1 else None
    return None if rank is None else {"rank": rank, "ranks": ranks}


def options_in(file: OpenFile, config: PreTrainedConfig) -> dict[str, Any]:
    """The cache's arguments. It refuses a file that is for a model of another shape."""
    header = file.header
    require_same_model(header["model"], model_shape(config))
    if "rotary" in header:
        require_same_model({"rope_parameters": header["rotary"]}, {"rope_parameters": rotary_settings(config)})
    if (shard := header.get("shard")) and tensor_parallel_rank(shard["ranks"]) != shard["rank"]:
        raise ValueError(
            "it holds the heads of tensor-parallel rank {rank} of {ranks}, which this process is not. "
            "Give each rank a file of its own.".format(**shard)
        )
    if (size := header["options"].get("max_cache_len")) is not None:  # it is allocated at once, however small the file
        require_integer("Its max_cache_len", size, 1, max(1 << 20, 8 * (context_length(config) or 0)))
    profile = profile_in(file, check_model=False) if "profile" in header else None
    return header["options"] | {"skip_layers": header["skip_layers"], "profile": profile}


def spec_in(file: OpenFile, spec: CacheSpec) -> CacheSpec:
    """The spec of the saved cache, given what this release makes of the file's options."""
    kinds = {int(index): entry["kind"] for index, entry in file.header["layers"].items()}
    if file.header.get("exact_windows", True):  # before version 5, no layer that drops tokens was compressed
        spec = spec.with_layers(
            dataclasses.replace(layer, kind=Kind.SLIDING, releases=False) if layer.releases else layer
            for layer in spec.layers
        )
    if any(layer.kind is Kind.SKIPPED and kinds.get(layer.index) == "sliding" for layer in spec.layers):
        return spec.uncompressed()  # as `memory=` chose
    if (allocation := spec.options.allocation) is None:
        return spec
    # The release that saved these layers may have divided a profile's bits differently.
    tiers = {index: [allocation.tiers[tier] for tier in heads] for index, heads in allocation.heads_by_layer.items()}
    for index in tiers:
        if kinds.get(index) == "packed":
            plan, _ = plan_and_tables(file, spec.layers[index])
            tiers[index] = list(zip(plan.head_codecs(KEYS), plan.head_codecs(VALUES), strict=True))
    return spec.with_allocation(Allocation.of(tiers))
