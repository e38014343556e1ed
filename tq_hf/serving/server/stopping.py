"""Stop strings, which the batching engine does not know."""

from collections.abc import Callable, Sequence
from typing import Any


class StopFilter:
    """Passes a stream's items on until a stop string. It holds back text that may turn out to begin one.

    It takes the place of a queue. Text is `str` or a subclass, and None ends the stream.
    """

    def __init__(self, stops: Sequence[str], put: Callable[[Any], None], on_stop: Callable[[], None]) -> None:
        self.stops, self.put, self.on_stop = stops, put, on_stop
        self.held, self.has_stopped = "", False

    def put_nowait(self, item: Any) -> None:
        if self.has_stopped:
            return
        if type(item) is not type(self.held):
            self._pass_on(len(self.held))
        if not isinstance(item, str):
            self.put(item)
            return
        self.held = type(item)(self.held + item)
        if found := [place for stop in self.stops if (place := self.held.find(stop)) >= 0]:
            self._pass_on(min(found))
            self.has_stopped = True
            self.on_stop()
            self.put(None)
        else:
            self._pass_on(next(start for start in range(len(self.held) + 1) if self._may_begin_a_stop(start)))

    def _may_begin_a_stop(self, start: int) -> bool:
        return any(stop.startswith(self.held[start:]) for stop in self.stops)

    def _pass_on(self, count: int) -> None:
        kind = type(self.held)
        if count:
            self.put(kind(self.held[:count]))
        self.held = kind(self.held[count:])


def cut_at_stop(text: str, stops: Sequence[str]) -> str:
    return text[: min((place for stop in stops if (place := text.find(stop)) >= 0), default=len(text))]
