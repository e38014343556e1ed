"""Finding the longest kept start of a prompt, and keeping a cache for later ones."""

import contextlib
import secrets
import threading
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tq_kernels.format import PAGE
from tq_kernels.store import Policy

from ..cache.cache import TurboQuantCache
from . import layers, pieces
from .disk import Folder
from .memory import Memory
from .names import Names
from .pieces import Piece

_MOST_ENDS = 4  # in a label


class End(NamedTuple):
    """Where a kept cache ends."""

    more: list[int]  # its tokens after the label's
    pages: int  # that are pieces of their own
    fewest: int  # tokens that a crop can leave
    family: str


class Found(NamedTuple):
    tokens: int = 0
    family: str | None = None  # if it has any page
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
        return [] if piece is None else [End(*own) for own in piece.header["ends"]]

    def start_from(self, prompt: np.ndarray, owner: bytes, cache: TurboQuantCache) -> Found:
        """Fill an empty cache. The prompt's last token is left to read, and its newest `window` are never in pages."""
        known, policy = prompt[:-1], cache._spec.options.recipe.policy
        names, most_pages = Names(owner, known), policy.packable(len(known)) // PAGE
        root = self._get(names.root()) if most_pages else None
        pages = [] if root is None else self._first_pages(names, root.header["family"], most_pages)
        for end, name, length, usable in self._usable_ends(names, known, policy, fewest=len(pages) * PAGE + 1):
            is_same_family = root is not None and root.header["family"] == end.family
            own_pages = pages[: end.pages] if is_same_family else self._first_pages(names, end.family, end.pages)
            rest = self._get(name) if len(own_pages) == end.pages else None
            if rest is not None and _restores(pieces.joined(own_pages, rest), cache):
                if usable < length:
                    cache.crop(usable - length)
                if not layers.can_go_back(cache):
                    self._note_use(names.label(length // PAGE), {name: rest})
                return Found(usable, end.family if end.pages else None, name if usable == length else None)
        if root is not None and pages and _restores(pieces.joined(pages, root), cache):
            return Found(len(pages) * PAGE, root.header["family"])
        return Found()

    def _note_use(self, label: str, end: dict[str, Piece]) -> None:
        """A checkpoint is not among what the call will keep, and would grow old."""
        with self._lock:
            if (piece := self._get(label)) is not None:
                self._put({label: piece, **end}, stale=[], discarded=[])

    def _first_pages(self, names: Names, family: str, most: int) -> list[Piece]:
        pages: list[Piece] = []
        while len(pages) < most and (page := self._get(names.page(len(pages), family))) is not None:
            pages.append(page)
        return pages

    def _usable_ends(
        self, names: Names, known: np.ndarray, policy: Policy, *, fewest: int
    ) -> Iterator[tuple[End, str, int, int]]:
        """Each with its name, its length and how much of that the prompt shares, the longest first."""
        for label in range(len(known) // PAGE, fewest // PAGE - 1, -1):
            start = label * PAGE
            more = known[start : start + PAGE].tolist()
            shared = [(start + _common_length(more, end.more), end) for end in self._ends(names.label(label))]
            for usable, end in sorted(shared, key=lambda pair: -pair[0]):
                name = names.end(label, end.more, end.family)
                if (
                    usable >= max(fewest, end.fewest)
                    and end.pages * PAGE <= policy.packable(len(known))
                    and self._has(name)
                ):
                    yield end, name, start + len(end.more), usable

    def keep(self, tokens: np.ndarray, owner: bytes, cache: TurboQuantCache, found: Found) -> Found:
        """`found` is what the cache started from. Returns the same for a later `keep` of this cache."""
        names, label = Names(owner, tokens), len(tokens) // PAGE
        end = End(
            more=tokens[label * PAGE :].tolist(),
            pages=cache._spec.options.recipe.policy.packable(len(tokens)) // PAGE,
            fewest=layers.fewest_kept(cache, len(tokens)),
            family=found.family or secrets.token_hex(16),
        )
        pages, rest = pieces.cut(layers.piece_of(cache), end.pages)
        kept, stale = {}, [names.label(label)]  # the most useful first, and those to be replaced
        can_go_back = layers.can_go_back(cache)
        if can_go_back and end.pages:
            kept[names.root()] = pieces.without_tokens(rest._replace(header=rest.header | {"family": end.family}))
            stale += [] if found.family else [names.root()]
        kept |= {names.page(number, end.family): page for number, page in enumerate(pages)}
        name = names.end(label, end.more, end.family)
        with self._lock:
            others = [own for own in self._ends(names.label(label)) if own.more != end.more]
            others = [own for own in others if self._has(names.end(label, own.more, own.family))]
            # A checkpoint has no more tokens than its label, and is the last to go.
            others.sort(key=lambda own: can_go_back or bool(own.more))
            kept |= {names.label(label): Piece({"ends": [end, *others[: _MOST_ENDS - 1]]}, {}), name: rest}
            discarded = [names.end(label, own.more, own.family) for own in others[_MOST_ENDS - 1 :]]
            if can_go_back and found.superseded not in (None, name):
                discarded.append(str(found.superseded))
            self._put(kept, stale=stale, discarded=discarded)
        return Found(len(tokens), end.family if end.pages else None)

    def _put(self, kept: dict[str, Piece], *, stale: list[str], discarded: list[str]) -> None:
        for name in (*stale, *discarded):
            self.memory.discard(name)
        self.memory.keep(kept)
        if self.folder is not None:
            new = {name: piece for name, piece in kept.items() if name in stale or name not in self.folder}
            self.folder.keep(kept, new, discarded)


def _restores(piece: Piece, cache: TurboQuantCache) -> bool:
    with contextlib.suppress(ValueError):  # a file whose fields contradict each other
        layers.restore(piece, cache)
        return True
    cache.reset()
    return False


def _common_length(one: list[int], other: list[int]) -> int:
    shorter = min(len(one), len(other))
    return next((place for place in range(shorter) if one[place] != other[place]), shorter)
