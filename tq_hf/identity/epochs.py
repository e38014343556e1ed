"""The stretches of time over which a running engine's model stays as it is."""

import secrets
import threading
from collections.abc import Callable

from .state import ModelState


class Epochs:
    """An epoch never comes back, even if its state does: a request in flight across a change writes mixed pages."""

    def __init__(self, read_state: Callable[[], ModelState]) -> None:
        self._read_state = read_state
        self._lock = threading.Lock()
        self.state = read_state()
        self._name, self.is_first = self.state.digest, self.state.doubt is None  # so another process finds its files

    def check(self) -> bool:
        """Look at the model again, and say whether it may have changed."""
        with self._lock:
            earlier, self.state = self.state, self._read_state()
            if self.state != earlier:
                self._name, self.is_first = secrets.token_bytes(32), False
            return self.state != earlier

    def name_for_request(self) -> bytes:
        """Requests may share only what has the same name."""
        return self._name if self.state.doubt is None else secrets.token_bytes(32)
