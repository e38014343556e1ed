"""Reading a cache's file: whose it is, its options, and then each layer."""

import dataclasses
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedConfig

from tq_kernels.format import KEYS, PAGE, VALUES, Codec, Tables, page_count
from tq_kernels.plan import Plan, plan_of
from tq_kernels.pool import Codebook

from ..cache.layer import PackedLayer
from ..checks import require_integer
from ..pages.snapshot import Snapshot
from ..profiles.profile import profile_in
from ..spec.cache import CacheSpec
from ..spec.layers import Kind, LayerSpec
from ..spec.model import context_length, model_shape, require_same_model, rotary_settings, tensor_parallel_rank
from ..spec.options import MAX_TOKENS
from . import old_versions
from .cache_writing import kind_of, window_of
from .codecs import read_codec
from .container import OpenFile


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


def spec_in(file: OpenFile, fresh: CacheSpec) -> CacheSpec:
    """`fresh` is what this release makes of the file's options."""
    spec = old_versions.with_exact_windows(fresh) if file.header.get("exact_windows", True) else fresh
    kinds = {int(index): entry["kind"] for index, entry in file.header["layers"].items()}
    if any(layer.kind is Kind.SKIPPED and kinds.get(layer.index) == "sliding" for layer in spec.layers):
        return spec.uncompressed()  # as `memory=` chose
    stored = [layer for layer in spec.packed_layers if "packed" in file.header["layers"].get(str(layer.index), ())]
    plans = {layer.index: _plan_and_tables(file, layer)[0] for layer in stored}
    return old_versions.with_stored_tiers(spec, plans)


def restore(file: OpenFile, layers: list[Any], *, devices: dict[str, str] | None = None) -> None:
    """Each layer goes to the file's device, or to its own among `devices`."""
    entries = file.header["layers"]
    for key, entry in entries.items():
        if devices and key in devices:
            file = dataclasses.replace(file, device=torch.device(devices[key]))
        layer, name = layers[require_integer("A layer's index", int(key), 0, len(layers) - 1)], f"layers.{key}"
        if entry["kind"] != kind_of(layer):
            raise ValueError(f"its layer {key} is {entry['kind']}, but this config makes it {kind_of(layer)}.")
        if "packed" in entry:
            _restore_packed(file, name, entry, layer)
        if "length" in entry:
            _restore_exact(file, name, entry, layer)
        if "started" in entry:
            _restore_recurrent(file, name, entry, layer)
    _restore_recurrent_lengths(list(entries.values()), layers, length_in(file))


def length_in(file: OpenFile) -> int:
    """Transformers 5.17 does not count a recurrent layer's tokens, so a file may know them only from other layers."""
    length = 0
    for entry in file.header["layers"].values():
        length = max(
            length, entry.get("seen", 0), entry.get("length", 0), entry.get("packed", 0) + entry.get("recent", 0)
        )
    return length


def _restore_recurrent_lengths(entries: list[dict[str, Any]], layers: list[Any], length: int) -> None:
    counting = [layer for layer in layers if hasattr(layer, "cumulative_length_linear")]
    if counting and not length and any(any(entry.get("started", ())) for entry in entries):
        raise ValueError("it does not say how many tokens its recurrent layers have seen. Prefill the cache again.")
    for layer in counting:
        layer.cumulative_length_linear.fill_(require_integer("A layer's length", length, 0, MAX_TOKENS))


def _plan_and_tables(file: OpenFile, spec: LayerSpec) -> tuple[Plan, dict[Codec, Tables]]:
    """The plan knows the tiers of every layer with the same codecs, as in a cache that was never saved."""
    entries = file.header["layers"]
    entry = entries[str(spec.index)]
    stored = [read_codec(file, number, centred=spec.policy.granule == PAGE) for number in entry["codecs"]]
    codecs = [codec for codec, _ in stored]
    if file.version == 1:
        return old_versions.plan_of_version_1(file, f"layers.{spec.index}", codecs), dict(stored)

    def blocks_of(own: dict[str, Any]) -> list[Codec]:
        return [codecs[require_integer("A block's codec", number, 0)] for number in own["blocks"]]

    alike = [blocks_of(own) for own in entries.values() if own.get("codecs") == entry["codecs"]]
    tiers = {tier for blocks in alike for tier in zip(blocks[KEYS::2], blocks[VALUES::2], strict=True)}
    return plan_of(blocks_of(entry), codecs, tiers), dict(stored)


def _restore_packed(file: OpenFile, name: str, entry: dict[str, Any], layer: PackedLayer) -> None:
    spec, device = layer.spec, torch.empty(0, device=file.device).device
    packed = require_integer(f"{name}'s packed", entry["packed"], 0, MAX_TOKENS)
    recent = require_integer(f"{name}'s recent", entry["recent"], 0, MAX_TOKENS)
    most_released = 0 if spec.history is None else min(packed, spec.first_visible(packed + recent))
    oldest = require_integer(f"{name}'s oldest", entry.get("oldest", 0), 0, most_released) // PAGE * PAGE
    plan, tables = _plan_and_tables(file, spec)
    codebook = layer.codebooks.of(plan, device, tables)
    sizes = {"packed": packed, "recent": recent, "sink_slots": spec.options.recipe.sinks}
    if file.version == 1:
        snapshot = old_versions.snapshot_of_version_1(file, name, codebook, **sizes)
    else:
        snapshot = _snapshot(file, name, codebook, oldest=oldest, **sizes)
    _check(name, snapshot)
    if spec.policy.packable(snapshot.length) > packed or snapshot.length > spec.policy.max_length:
        raise ValueError(f"{name} holds {packed} packed and {recent} recent tokens, which contradicts its options.")
    layer.restore(snapshot)
    fitted_at = entry.get("fitted_at", snapshot.length if packed else 0)  # an older file does not say
    layer.fitted_at = require_integer(f"{name}'s fitted_at", fitted_at, 0)


def _snapshot(
    file: OpenFile, name: str, codebook: Codebook, *, oldest: int, packed: int, recent: int, sink_slots: int
) -> Snapshot:
    plan = codebook.plan
    heads, key_dim = len(plan.blocks) // 2, plan.codec(KEYS).dim
    channels = key_dim + plan.codec(VALUES).dim
    tail = file.tensor(f"{name}.tail", None, None, recent, heads, channels)
    rows, columns = len(tail), page_count(packed - oldest)
    if file.version < 4:
        pages, page_table = old_versions.unshared_pages(file, name, plan, rows=rows, columns=columns)
    else:
        pages = file.tensor(f"{name}.pages", torch.int16, None, plan.page_words)
        page_table = file.tensor(f"{name}.page_table", torch.int32, rows, columns).cpu().numpy()
    return Snapshot(
        codebook=codebook,
        oldest=oldest,
        packed=packed,
        logit_variance=torch.zeros(rows, heads),
        pages=pages,
        page_table=page_table,
        sinks=file.tensor(f"{name}.sinks", tail.dtype, rows, sink_slots, heads, channels),
        tail=tail,
        sink_positions=file.tensor(f"{name}.sink_positions", torch.int32, rows, sink_slots),
        order=file.tensor(f"{name}.order", torch.int16, rows, heads, channels),
        stretch=file.tensor(f"{name}.stretch", torch.float32, rows, heads, channels),
        fitted=file.tensor(f"{name}.fitted", torch.bool, rows),
        query_squares=file.tensor(f"{name}.query_squares", torch.float32, rows, heads, key_dim),
        query_counts=file.tensor(f"{name}.query_counts", torch.float32, rows, heads),
    )


def _check(name: str, snapshot: Snapshot) -> None:
    for order in snapshot.order.tensor_split([snapshot.query_squares.shape[2]], 2):
        if not (order.sort().values == torch.arange(order.shape[2], device=order.device)).all():
            raise ValueError(f"{name}.order is not a permutation of the channels.")
    if not (snapshot.stretch.isfinite() & (snapshot.stretch > 0)).all():
        raise ValueError(f"{name}.stretch is not positive and finite.")
    table = snapshot.page_table
    if ((table < 0) | (table >= len(snapshot.pages))).any():
        raise ValueError(f"{name}.page_table names a page that is not there.")
    repeats = (np.diff(np.sort(table, axis=0), axis=0) == 0).sum()  # of one position's page, by rows that share it
    if len(np.unique(table)) != table.size - repeats:
        raise ValueError(f"{name}.page_table has one page at two positions.")
    positions = snapshot.sink_positions
    has_gaps = (positions[:, :-1] < 0) & (positions[:, 1:] >= 0)
    if ((positions < -1) | (positions >= snapshot.packed)).any() or has_gaps.any():
        raise ValueError(f"{name}.sink_positions contradicts the number of sinks or of packed tokens.")


def _restore_exact(file: OpenFile, name: str, entry: dict[str, Any], layer: Any) -> None:
    length, window = require_integer(f"{name}'s length", entry["length"], 0, MAX_TOKENS), window_of(layer)
    if entry["window"] != window:
        raise ValueError(f"{name} has a sliding window of {entry['window']}, but this config has {window}.")
    keys = file.tensor(f"{name}.keys", None, None, None, None if window else length, None)
    if window and not min(length, window - 1) <= keys.shape[2] <= length:
        raise ValueError(f"{name} holds {keys.shape[2]} tokens, which contradicts its length and window.")
    if not length:
        return
    if not keys.numel() or (not window and 0 <= layer.get_max_length() < length):
        raise ValueError(f"{name} holds {tuple(keys.shape)} keys, which contradicts its length or its options.")
    layer.update(keys, file.tensor(f"{name}.values", None, *keys.shape[:3], None))
    if window:
        setattr(
            layer, "cumulative_length_int" if hasattr(layer, "cumulative_length_int") else "cumulative_length", length
        )


def _restore_recurrent(file: OpenFile, name: str, entry: dict[str, Any], layer: Any) -> None:
    for state, started in zip(range(layer.number_of_states), entry["started"], strict=True):
        for kind, update in (("conv", layer.update_conv_state), ("recurrent", layer.update_recurrent_state)):
            if (tensor := file.tensors.get(f"{name}.{kind}.{state}")) is not None:
                update(tensor.to(file.device, copy=True), state)
        layer.has_previous_state[state] = bool(started)
