"""`prefix_cache`: the caches of earlier `generate` calls, kept under their tokens."""

import threading
from dataclasses import dataclass
from typing import Any

import numpy as np
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer, StaticLayer, StaticSlidingWindowLayer

from tq_kernels.format import PAGE
from tq_kernels.store import Policy

from ..cache import exact
from ..cache.cache import TurboQuantCache
from ..cache.exact import SkippedLayer
from ..cache.layer import PackedLayer
from ..memory import held_bytes

_PLAIN_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer, SkippedLayer, StaticLayer, StaticSlidingWindowLayer)


@dataclass(frozen=True, eq=False)
class _Entry:
    """Nothing changes its snapshots, so threads may restore them at once."""

    tokens: np.ndarray
    owner: bytes  # a digest of the model's state and the client's scope
    snapshots: list[Any]
    policy: Policy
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
        policy = self.policy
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

    def start_from(self, prompt: np.ndarray, owner: bytes, cache: TurboQuantCache) -> bool:
        """Fill an empty cache with the longest known start of the prompt, if there is one."""
        with self._lock:
            usable = {entry: entry.usable_tokens(prompt, owner) for entry in self._entries}
            best = max(usable, key=usable.__getitem__, default=None)
            if best is None or not usable[best]:
                return False
            self._entries.remove(best)
            self._entries.append(best)
        cache._restore(best.snapshots)
        if usable[best] < len(best.tokens):
            cache.crop(usable[best] - len(best.tokens))
        return True

    def keep(self, tokens: np.ndarray, owner: bytes, cache: TurboQuantCache) -> None:
        snapshots = cache._snapshots()
        if (nbytes := held_bytes(snapshots) + tokens.nbytes) > self.most_bytes:
            return
        fewest_tokens = max(_fewest_kept(layer, len(tokens)) for layer in cache.layers)
        new = _Entry(tokens, owner, snapshots, cache._spec.options.recipe.policy, nbytes, fewest_tokens)
        with self._lock:
            self._entries = [*(entry for entry in self._entries if not _replaces(new, entry)), new]
            while sum(entry.nbytes for entry in self._entries) > self.most_bytes:
                del self._entries[0]


def _fewest_kept(layer: Any, length: int) -> int:
    if isinstance(layer, PackedLayer):
        return layer.fewest_kept()
    return 0 if type(layer) in _PLAIN_LAYERS and not exact.may_refuse_a_crop(layer) else length


def _replaces(new: _Entry, old: _Entry) -> bool:
    """As a chat's next turn does the one before it."""
    is_continued = new.owner == old.owner and np.array_equal(new.tokens[: len(old.tokens)], old.tokens)
    return is_continued and new.fewest_tokens <= len(old.tokens)
