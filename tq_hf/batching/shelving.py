"""A pool's shared blocks in a prefix folder."""

import hashlib
import json

import torch

from ..files.pieces import Piece
from ..identity.epochs import Epochs
from ..prefixes.disk import Folder
from .layers import ServedLayers


class BlockShelf:
    """A block's name has its model, scope and tokens. A file's also has all that gives those bytes their meaning."""

    def __init__(self, folder: Folder, served: ServedLayers, epochs: Epochs) -> None:
        self.folder, self.served, self.epochs = folder, served, epochs
        layout = served.layout
        plans = [
            (store.plan.strips, [codec.segments for codec in store.plan.codecs]) for store in served.stores.values()
        ]
        self._meaning = hashlib.sha256(json.dumps([layout.spec.identity(), plans, layout.block_bytes]).encode())
        for layer, store in served.stores.items():
            basis = (served.basis or {})[layer]
            for tensor in (store.pool.codebook.constants, basis["order"], basis["stretch"]):
                self._meaning.update(tensor.cpu().numpy().tobytes())

    def _file_name(self, name: bytes) -> str:
        return hashlib.sha256(self._meaning.digest() + name).hexdigest()

    def has(self, name: bytes) -> bool:
        return self._file_name(name) in self.folder

    def read(self, name: bytes, *, block: int, place: int) -> bool:
        """Whether the block, which is at this place among a request's, now has it."""
        piece = self.folder.get(self._file_name(name))
        targets = [self.served.blocks[block, part] for part in self.served.layout.filled_ranges(place)]
        sizes = [len(target) for target in targets]
        if piece is None or piece.tensors["slab"].shape != (sum(sizes),):
            return False
        for target, part in zip(targets, piece.tensors["slab"].to(self.served.device).split(sizes), strict=True):
            target.copy_(part)
        return True

    def write(self, names: list[bytes], blocks: list[int]) -> None:
        """A request's first blocks."""
        files, new = list(map(self._file_name, names)), {}
        for place, (file, block) in enumerate(zip(files, blocks, strict=False)):
            if file not in self.folder:
                parts = [self.served.blocks[block, part] for part in self.served.layout.filled_ranges(place)]
                new[file] = Piece({}, {"slab": torch.cat(parts)})
        if new:
            self.epochs.check()
        if self.epochs.is_first:  # otherwise they may come from two states of the model
            self.folder.keep(files, new)
