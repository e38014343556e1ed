"""A cache's layers as one piece, and back."""

from typing import Any

import torch
from transformers.cache_utils import LinearAttentionCacheLayerMixin

from ..cache import exact
from ..cache.before_graphs import lengthen_rings
from ..cache.cache import TurboQuantCache
from ..cache.layer import PackedLayer
from ..files import cache_reading, cache_writing
from ..files.container import OpenFile
from .pieces import Piece

_FIELDS_VERSION = 7  # of the cache files whose fields a piece has


def _keeps_whole_history(layer: Any) -> bool:
    if isinstance(layer, PackedLayer):
        return layer.spec.history is None
    return hasattr(layer, "keys") and cache_writing.window_of(layer) is None


def can_go_back(cache: TurboQuantCache) -> bool:
    """To any of its pages. A model that cannot needs checkpoints."""
    return all(
        _keeps_whole_history(layer) and not isinstance(layer, LinearAttentionCacheLayerMixin) for layer in cache.layers
    )


def fewest_kept(cache: TurboQuantCache, length: int) -> int:
    """That a crop can leave."""
    if any(map(exact.may_refuse_a_crop, cache.layers)):
        return length
    return max((layer.fewest_kept() for layer in cache._packed_layers()), default=0)


def piece_of(cache: TurboQuantCache) -> Piece:
    """It raises ValueError for a cache that could not be saved."""
    header, tensors = cache_writing.layer_fields(cache._spec, cache.layers)
    devices = {name.split(".")[1]: str(own.device) for name, own in tensors.items() if _is_a_state(name, own)}
    paged = [
        layer
        for layer, entry in header["layers"].items()
        if _keeps_whole_history(cache.layers[int(layer)]) and entry.keys() & {"packed", "length"}
    ]
    return Piece(header | {"paged": paged, "devices": devices}, tensors)


def _is_a_state(name: str, tensor: torch.Tensor) -> bool:
    return name.startswith("layers.") and tensor.is_floating_point()


def restore(piece: Piece, cache: TurboQuantCache) -> None:
    file = OpenFile(_FIELDS_VERSION, piece.header, piece.tensors, torch.device("cpu"))
    lengthen_rings(cache.layers, cache_reading.length_in(file))
    cache_reading.restore(file, cache.layers, devices=piece.header["devices"])
