"""Finding the longest kept start of a prompt, and keeping a cache for later ones."""

import secrets
import threading
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tq_kernels.format import PAGE
from tq_kernels.store import Policy

from ..cache.cache import TurboQuantCache
from ..files.pieces import Piece
from . import layers
from .disk import Folder
from .memory import Memory
from .names import Names

_MOST_ENDS = 4  # in a label


class End(NamedTuple):
    """Where a kept cache ends."""

    more: list[int]  # its tokens after the label's
    pages: int  # that are pieces of their own
    fewest: int  # tokens that a crop can leave
    fit: str  # the name of the basis that its pages were packed in


class Found(NamedTuple):
    """What a cache has started from."""

    tokens: int = 0
    fit: str | None = None  # if it has any page
    superseded: str | None = None  # an end that the prompt continues


class KeptPrefixes:
    def __init__(self, most_bytes: int, folder: Folder | None) -> None:
        self.memory, self.folder = Memory(most_bytes), folder
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[type, tuple[int, Folder | None]]:
        return KeptPrefixes, (self.memory.most_bytes, self.folder)  # a copy of the model starts with none in memory

    def _get(self, name: str) -> Piece | None:
        with self._lock:
            piece = self.memory.get(name)
        return piece or (None if self.folder is None else self.folder.get(name))

    def _has(self, name: str) -> bool:
        return name in self.memory or (self.folder is not None and name in self.folder)

    def _ends(self, label: str) -> list[End]:
        piece = self._get(label)
        return [] if piece is None else [End(*fields) for fields in piece.header["ends"]]

    def start_from(self, prompt: np.ndarray, owner: bytes, cache: TurboQuantCache, *, fewest: int = 1) -> Found:
        """Fill an empty cache with the prompt's first tokens: at least `fewest`, or none.

        Its last token is left to read, and its newest `window` are never in pages.
        """
        known, policy = prompt[:-1], cache._spec.options.recipe.policy
        names, most_pages = Names(owner, known), policy.packable(len(known)) // PAGE
        root = self._get(names.root()) if most_pages else None
        pages = [] if root is None else self._first_pages(names, root.header["family"], most_pages)
        ends = self._usable_ends(names, known, policy, fewest=max(fewest, len(pages) * PAGE + 1))
        for end, name, length, usable in ends:
            is_same_fit = root is not None and root.header["family"] == end.fit
            own_pages = pages[: end.pages] if is_same_fit else self._first_pages(names, end.fit, end.pages)
            rest = self._get(name) if len(own_pages) == end.pages else None
            if rest is not None and layers.fill(cache, own_pages, rest):
                if usable < length:
                    cache.crop(usable - length)
                if not layers.can_go_back(cache):
                    self._note_use(names.label(length // PAGE), {name: rest})
                return Found(usable, end.fit if end.pages else None, name if usable == length else None)
        if root is not None and len(pages) * PAGE >= fewest and layers.fill(cache, pages, root):
            return Found(len(pages) * PAGE, root.header["family"])
        return Found()

    def _note_use(self, label: str, end: dict[str, Piece]) -> None:
        """Renew a resume point, which is not among what the call will keep."""
        with self._lock:
            if (piece := self._get(label)) is not None:
                self._put({label: piece, **end}, stale=[], discarded=[])

    def _first_pages(self, names: Names, fit: str, most: int) -> list[Piece]:
        pages: list[Piece] = []
        while len(pages) < most and (page := self._get(names.page(len(pages), fit))) is not None:
            pages.append(page)
        return pages

    def _usable_ends(
        self, names: Names, known: np.ndarray, policy: Policy, *, fewest: int
    ) -> Iterator[tuple[End, str, int, int]]:
        """The kept ends, longest first, each with its name, its length and how much of that the prompt shares."""
        for label in range(len(known) // PAGE, fewest // PAGE - 1, -1):
            start = label * PAGE
            more = known[start : start + PAGE].tolist()
            shared = [(start + _common_length(more, end.more), end) for end in self._ends(names.label(label))]
            for usable, end in sorted(shared, key=lambda pair: -pair[0]):
                name = names.end(label, end.more, end.fit)
                if (
                    usable >= max(fewest, end.fewest)
                    and end.pages * PAGE <= policy.packable(len(known))
                    and self._has(name)
                ):
                    yield end, name, start + len(end.more), usable

    def keep(self, tokens: np.ndarray, owner: bytes, cache: TurboQuantCache, found: Found) -> Found:
        """Keep a cache that has read these tokens, having started from `found`. Returns that for its next `keep`."""
        names, label = Names(owner, tokens), len(tokens) // PAGE
        end = End(
            more=tokens[label * PAGE :].tolist(),
            pages=cache._spec.options.recipe.policy.packable(len(tokens)) // PAGE,
            fewest=min(len(tokens), max(layer.fewest_kept() for layer in cache._every_layer())),
            fit=found.fit or secrets.token_hex(16),
        )
        pages, rest, root = layers.cut(cache, end.pages)
        kept, stale = {}, [names.label(label)]  # the most useful first, and those to be replaced
        can_go_back = layers.can_go_back(cache)
        if can_go_back and end.pages:
            kept[names.root()] = root._replace(header=root.header | {"family": end.fit})
            stale += [] if found.fit else [names.root()]
        kept |= {names.page(number, end.fit): page for number, page in enumerate(pages)}
        name = names.end(label, end.more, end.fit)
        with self._lock:
            others = [other for other in self._ends(names.label(label)) if other.more != end.more]
            others = [other for other in others if self._has(names.end(label, other.more, other.fit))]
            # A resume point has no more tokens than its label, and is the last to go.
            others.sort(key=lambda other: can_go_back or bool(other.more))
            kept |= {names.label(label): Piece({"ends": [end, *others[: _MOST_ENDS - 1]]}, {}), name: rest}
            discarded = [names.end(label, other.more, other.fit) for other in others[_MOST_ENDS - 1 :]]
            if can_go_back and found.superseded not in (None, name):
                discarded.append(str(found.superseded))
            self._put(kept, stale=stale, discarded=discarded)
        return Found(len(tokens), end.fit if end.pages else None)

    def _put(self, kept: dict[str, Piece], *, stale: list[str], discarded: list[str]) -> None:
        for name in (*stale, *discarded):
            self.memory.discard(name)
        self.memory.keep(kept)
        if self.folder is not None:
            new = {name: piece for name, piece in kept.items() if name in stale or name not in self.folder}
            self.folder.keep(kept, new, discarded)


def _common_length(one: list[int], other: list[int]) -> int:
    shorter = min(len(one), len(other))
    return next((place for place in range(shorter) if one[place] != other[place]), shorter)
