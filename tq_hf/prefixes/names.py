"""The names of kept pieces. Each is a digest of its owner, and of all the tokens that it depends on."""

import hashlib

import numpy as np

from tq_kernels.format import PAGE


class Names:
    """The names of one sequence's pieces.

    A page makes sense only with the basis that it was packed in, so its name has the random name of that fit.
    """

    def __init__(self, owner: bytes, tokens: np.ndarray) -> None:
        self._tokens, digest = tokens.astype("<i8"), hashlib.sha256(owner)
        self._starts = [digest.digest()]  # of the first 0, 1, 2 ... pages
        for page in range(len(tokens) // PAGE):
            digest.update(self._tokens[page * PAGE : (page + 1) * PAGE].tobytes())
            self._starts.append(digest.digest())

    def _name(self, pages: int, kind: str) -> str:
        return hashlib.sha256(self._starts[pages] + kind.encode()).hexdigest()

    def root(self) -> str:
        """The name of the basis and sinks of the latest fit that began with this first page."""
        return self._name(1, "root")

    def page(self, number: int, fit: str) -> str:
        return self._name(number + 1, f"page of {fit}")

    def label(self, pages: int) -> str:
        """The name of a list of the ends that have so many whole pages of tokens."""
        return self._name(pages, "label")

    def end(self, pages: int, more: list[int], fit: str) -> str:
        """The name of all but the pages of a cache that has seen so many whole pages, and then `more`."""
        return self._name(pages, f"end of {fit} after {more}")
