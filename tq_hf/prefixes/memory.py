"""Pieces in memory, within a number of bytes."""

import collections
from collections.abc import Mapping

from ..files.pieces import Piece


class Memory:
    """The least recently used piece goes first."""

    def __init__(self, most_bytes: int) -> None:
        self.most_bytes, self.nbytes = most_bytes, 0
        self._pieces: collections.OrderedDict[str, tuple[Piece, int]] = collections.OrderedDict()  # with their bytes

    def __contains__(self, name: str) -> bool:
        return name in self._pieces

    def get(self, name: str) -> Piece | None:
        return self._pieces.get(name, (None, 0))[0]

    def discard(self, name: str) -> None:
        self.nbytes -= self._pieces.pop(name, (None, 0))[1]

    def keep(self, pieces: Mapping[str, Piece]) -> None:
        """The most useful come first, and as many are kept as fit. One that is known already is not copied again."""
        sizes, room = {}, self.most_bytes
        for name, piece in pieces.items():
            size = self._pieces[name][1] if name in self._pieces else piece.nbytes
            if (room := room - size) < 0:
                break
            sizes[name] = size
        known = {name: self._pieces[name][0] for name in sizes if name in self._pieces}
        for name in known:
            self.discard(name)
        left_for_others = self.most_bytes - sum(sizes.values())
        while self.nbytes > left_for_others:
            self.discard(next(iter(self._pieces)))
        for name in reversed(sizes):
            self._pieces[name] = known.get(name) or pieces[name].copied(), sizes[name]
            self.nbytes += sizes[name]
