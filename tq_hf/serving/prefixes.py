"""`prefix_cache`: the caches of earlier `generate` calls, kept under their tokens."""

import copy
import threading
from dataclasses import dataclass
from typing import Any

import numpy as np
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer, StaticLayer, StaticSlidingWindowLayer

from tq_kernels.format import PAGE

from ..cache import uncompressed
from ..cache.cache import TurboQuantCache
from ..cache.layer import PackedLayer
from ..cache.layout import SkippedLayer

_PLAIN_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer, SkippedLayer, StaticLayer, StaticSlidingWindowLayer)


@dataclass(frozen=True, eq=False)
class _Entry:
    """Nothing changes its cache, so threads may copy it at once."""

    tokens: np.ndarray
    owner: bytes  # a digest of the model's state and the client's scope
    cache: TurboQuantCache
    nbytes: int
    fewest_tokens: int  # that a crop can leave

    def usable_tokens(self, prompt: np.ndarray, owner: bytes) -> int:
        """The prompt's last token is always left to read."""
        count = min(len(self.tokens), len(prompt) - 1)
        differences = np.flatnonzero(self.tokens[:count] != prompt[:count])
        common = int(differences[0]) if len(differences) else count
        if owner != self.owner or common < self.fewest_tokens:
            return 0
        # A crop makes no packed token exact again, so the newest `window` are read again with the rest of their page.
        policy = self.cache._settings.options.recipe.policy
        packed = policy.packable(common)
        return common if packed == policy.packable(len(self.tokens)) else max(self.fewest_tokens, packed // PAGE * PAGE)


class PrefixCache:
    """The least recently used entry goes first."""

    def __init__(self, most_bytes: int) -> None:
        self.most_bytes = most_bytes
        self._entries: list[_Entry] = []
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return PrefixCache, (self.most_bytes,)  # a copy of the model starts with none

    def start_from(self, prompt: np.ndarray, owner: bytes) -> TurboQuantCache | None:
        """A cache of its own that holds the longest known start of the prompt."""
        with self._lock:
            usable = {entry: entry.usable_tokens(prompt, owner) for entry in self._entries}
            best = max(usable, key=usable.__getitem__, default=None)
            if best is None or not usable[best]:
                return None
            self._entries.remove(best)
            self._entries.append(best)
        cache = copy.deepcopy(best.cache)
        if usable[best] < len(best.tokens):
            cache.crop(usable[best] - len(best.tokens))
        return cache

    def keep(self, tokens: np.ndarray, owner: bytes, cache: TurboQuantCache, *, is_held: bool) -> None:
        """`is_held` says that someone else may go on to change the cache."""
        if (nbytes := cache.nbytes + tokens.nbytes) > self.most_bytes:
            return
        fewest_tokens = max(_fewest_kept(layer, len(tokens)) for layer in cache.layers)
        if is_held:
            cache = copy.deepcopy(cache)
        new = _Entry(tokens, owner, cache, nbytes, fewest_tokens)
        with self._lock:
            self._entries = [*(entry for entry in self._entries if not _replaces(new, entry)), new]
            while sum(entry.nbytes for entry in self._entries) > self.most_bytes:
                del self._entries[0]


def _fewest_kept(layer: Any, length: int) -> int:
    if isinstance(layer, PackedLayer):
        return layer.fewest_kept()
    return 0 if type(layer) in _PLAIN_LAYERS and not uncompressed.may_refuse_a_crop(layer) else length


def _replaces(new: _Entry, old: _Entry) -> bool:
    """As a chat's next turn does the one before it."""
    is_continued = new.owner == old.owner and np.array_equal(new.tokens[: len(old.tokens)], old.tokens)
    return is_continued and new.fewest_tokens <= len(old.tokens)
