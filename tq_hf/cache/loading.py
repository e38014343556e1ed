"""Filling a new cache's layers from a file."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tq_kernels.format import KEYS, PAGE, VALUES, Codec, page_count
from tq_kernels.plan import Plan, plan_of
from tq_kernels.pool import Codebook, Pool
from tq_kernels.store import Count, Rows, Store

from ..checks import require_integer
from ..files.codecs import read_blocks, read_codec
from ..files.container import OpenFile
from ..recipes.options import MAX_TOKENS
from .layer import PackedLayer
from .saving import kind_of, window_of

_SIDE_NAMES = {KEYS: "keys", VALUES: "values"}


class _Contents(NamedTuple):
    """A packed layer's tensors, as the newest format version has them."""

    pages: Tensor
    page_table: Tensor
    sinks: Tensor
    tail: Tensor
    sink_positions: Tensor
    order: Tensor
    stretch: Tensor
    fitted: Tensor
    query_squares: Tensor
    query_counts: Tensor


def restore(file: OpenFile, layers: list[Any]) -> None:
    entries = file.header["layers"]
    for key, entry in entries.items():
        layer, name = layers[require_integer("A layer's index", int(key), 0, len(layers) - 1)], f"layers.{key}"
        if entry["kind"] != kind_of(layer):
            raise ValueError(f"its layer {key} is {entry['kind']}, but this config makes it {kind_of(layer)}.")
        if "packed" in entry:
            _restore_packed(file, name, entry, layer, siblings=list(entries.values()))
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


def _restore_packed(
    file: OpenFile, name: str, entry: dict[str, Any], layer: PackedLayer, siblings: list[dict[str, Any]]
) -> None:
    packed, recent = (
        require_integer(f"{name}'s {field}", entry[field], 0, MAX_TOKENS) for field in ("packed", "recent")
    )
    most_released = 0 if layer.history is None else min(packed, layer.first_visible(packed + recent))
    oldest = require_integer(f"{name}'s oldest", entry.get("oldest", 0), 0, most_released) // PAGE * PAGE
    policy, sink_slots = layer.policy, layer.settings.options.recipe.sinks
    stored = [read_codec(file, number, centred=policy.granule == PAGE) for number in entry["codecs"]]
    codecs = [codec for codec, _ in stored]
    if file.version == 1:
        plan = plan_of(codecs * file.tensor(f"{name}.keys.order", torch.int16, None, None, None).shape[1])
    else:
        plan = _plan(entry, codecs, siblings)
    codebook = layer.settings.codebook(plan, torch.empty(0, device=file.device).device, dict(stored))
    read = _read_version_1 if file.version == 1 else _read_contents
    contents = read(file, name, codebook, packed=packed - oldest, recent=recent, sink_slots=sink_slots)
    _check(name, contents, key_dim=plan.codec(KEYS).dim, packed=packed)
    if policy.packable(packed + recent) > packed or packed + recent > policy.max_length:
        raise ValueError(f"{name} holds {packed} packed and {recent} recent tokens, which contradicts its options.")

    tail_slots, dtype = max(1, recent), contents.tail.dtype
    table = contents.page_table.roll(oldest // PAGE, 1)
    rows = Rows.empty(plan, table, sink_slots=sink_slots, tail_slots=tail_slots, dtype=dtype)
    store = Store(Pool(codebook, contents.pages), rows, policy)
    rows.exact[:, :sink_slots] = contents.sinks
    rows.exact[:, store.tail_slot(torch.arange(packed, packed + recent, device=file.device))] = contents.tail
    for field in ("sink_positions", "order", "stretch", "query_squares", "query_counts"):
        getattr(rows, field).copy_(getattr(contents, field))
    store.count(Count.LENGTH).fill_(packed + recent)
    store.count(Count.PACKED).fill_(packed)
    store.count(Count.SINKS).copy_((contents.sink_positions >= 0).sum(1))
    store.count(Count.FITTED).copy_(contents.fitted)
    layer.adopt(store, length=packed + recent, packed=packed, oldest=oldest)


def _plan(entry: dict[str, Any], codecs: list[Codec], siblings: list[dict[str, Any]]) -> Plan:
    """It knows the tiers of every layer with the same codecs, as in a cache that was never saved."""

    def blocks_of(own: dict[str, Any]) -> list[Codec]:
        return [codecs[require_integer("A block's codec", number, 0)] for number in own["blocks"]]

    alike = [blocks_of(own) for own in siblings if own.get("codecs") == entry["codecs"]]
    tiers = {tier for blocks in alike for tier in zip(blocks[KEYS::2], blocks[VALUES::2], strict=True)}
    return plan_of(blocks_of(entry), codecs, tiers)


def _check(name: str, contents: _Contents, *, key_dim: int, packed: int) -> None:
    for order in contents.order.tensor_split([key_dim], 2):
        if not (order.sort().values == torch.arange(order.shape[2], device=order.device)).all():
            raise ValueError(f"{name}.order is not a permutation of the channels.")
    if not (contents.stretch.isfinite() & (contents.stretch > 0)).all():
        raise ValueError(f"{name}.stretch is not positive and finite.")
    table = contents.page_table
    if ((table < 0) | (table >= len(contents.pages))).any():
        raise ValueError(f"{name}.page_table names a page that is not there.")
    repeats = int((table.sort(0).values.diff(dim=0) == 0).sum())  # of one position's page, by rows that share it
    if len(table.unique()) != table.numel() - repeats:
        raise ValueError(f"{name}.page_table has one page at two positions.")
    positions = contents.sink_positions
    has_gaps = (positions[:, :-1] < 0) & (positions[:, 1:] >= 0)
    if ((positions < -1) | (positions >= packed)).any() or has_gaps.any():
        raise ValueError(f"{name}.sink_positions contradicts the number of sinks or of packed tokens.")


def _unshared_table(rows: int, pages: int, device: torch.device) -> Tensor:
    return torch.arange(rows * pages, dtype=torch.int32, device=device).view(rows, pages)


def _read_contents(
    file: OpenFile, name: str, codebook: Codebook, *, packed: int, recent: int, sink_slots: int
) -> _Contents:
    plan = codebook.plan
    heads, key_dim = len(plan.blocks) // 2, plan.codec(KEYS).dim
    channels = key_dim + plan.codec(VALUES).dim
    tail = file.tensor(f"{name}.tail", None, None, recent, heads, channels)
    rows = len(tail)
    if file.version < 4:  # every row had pages of its own
        pages = file.tensor(f"{name}.pages", torch.int16, rows, page_count(packed), plan.page_words).flatten(0, 1)
        page_table = _unshared_table(rows, page_count(packed), file.device)
    else:
        pages = file.tensor(f"{name}.pages", torch.int16, None, plan.page_words)
        page_table = file.tensor(f"{name}.page_table", torch.int32, rows, page_count(packed))
    return _Contents(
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


def _read_version_1(
    file: OpenFile, name: str, codebook: Codebook, *, packed: int, recent: int, sink_slots: int
) -> _Contents:
    """Keys and values were apart, with heads before tokens. Sink slots came with the first page."""
    plan, pages = codebook.plan, page_count(packed)
    positions = file.tensor(f"{name}.sink_positions", torch.int32, None, None)
    (rows, held_slots), heads, key_dim = positions.shape, len(plan.blocks) // 2, plan.codec(KEYS).dim
    if held_slots not in (0, sink_slots):
        raise ValueError(f"{name}.sink_positions contradicts the number of sinks or of packed tokens.")

    def joined(field: str, dtype: torch.dtype | None, *lead: int) -> Tensor:
        sides = [
            file.tensor(f"{name}.{own}.{field}", dtype, *lead, plan.codec(side).dim)
            for side, own in _SIDE_NAMES.items()
        ]
        return torch.cat(sides, -1)

    sides = {
        side: read_blocks(file, f"{name}.{own}", plan.codec(side), rows, heads, pages)
        for side, own in _SIDE_NAMES.items()
    }
    pool = Pool.empty(codebook, rows * pages)
    for block in range(len(plan.blocks)):
        head, side = divmod(block, 2)
        for target, source in zip(pool.block(block), sides[side], strict=True):
            target.copy_(source[:, head].flatten(0, 1))
    fitted, squares = torch.ones(rows, dtype=torch.bool), torch.zeros(rows, heads, key_dim)
    counts = torch.zeros(rows)
    if f"{name}.fitted" in file.tensors:
        fitted = file.tensor(f"{name}.fitted", torch.bool, rows)
        squares = file.tensor(f"{name}.query_squares", torch.float32, rows, heads, key_dim)
        counts = file.tensor(f"{name}.query_count", torch.float32, rows)
    sinks = joined("sinks", None, rows, heads, held_slots)
    return _Contents(
        pages=pool.pages,
        page_table=_unshared_table(rows, pages, file.device),
        sinks=torch.nn.functional.pad(sinks, (0, 0, 0, sink_slots - held_slots)).transpose(1, 2),
        tail=joined("tail", None, rows, heads, recent).transpose(1, 2),
        sink_positions=torch.nn.functional.pad(positions, (0, sink_slots - held_slots), value=-1),
        order=joined("order", torch.int16, rows, heads),
        stretch=joined("stretch", torch.float32, rows, heads),
        fitted=fitted,
        query_squares=squares,
        query_counts=counts[:, None].expand(rows, heads),
    )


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
                update(tensor.to(file.device), state)
        layer.has_previous_state[state] = bool(started)
