"""What `prefix_cache` does around each `generate` call."""

import contextvars
import dataclasses
import json
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ..cache.cache import TurboQuantCache
from ..host.config import stable_rotary_length
from ..identity.scopes import current_scope, owner_of
from ..identity.state import ModelState
from ..prefill.reader import Reader
from . import layers, reusable
from .kept import Found, KeptPrefixes
from .media import Media
from .resume_points import resume_points

reused_tokens: contextvars.ContextVar[int] = contextvars.ContextVar("reused tokens", default=0)  # by the latest call


@dataclasses.dataclass(frozen=True)
class Stats:
    """Counts over the `generate` calls that could have used a prefix."""

    prompt_tokens: int = 0
    reused_tokens: int = 0
    kept_bytes: int = 0  # in memory
    latest_miss: str | None = None  # why the latest call that reused nothing did not


@dataclasses.dataclass
class PrefixUse:
    """One call's use of the kept prefixes. Its cache is set if the call turns out to be a plain one."""

    prompt: np.ndarray  # in which the media's digests stand for their placeholders
    owner: bytes
    media: Media | None
    cache: TurboQuantCache | None = None
    found: Found = dataclasses.field(default_factory=Found)
    recodings: int = 0  # that the cache had been through when it was last kept


class Reuse:
    def __init__(self, model: Any, kept: KeptPrefixes) -> None:
        self.model, self.kept = model, kept
        self._stats, self._lock = Stats(), threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[Any, KeptPrefixes]]:
        return Reuse, (self.model, self.kept)

    @property
    def stats(self) -> Stats:
        return dataclasses.replace(self._stats, kept_bytes=self.kept.memory.nbytes)

    def _count(self, *, prompt: int = 0, reused: int = 0, miss: str | None = None) -> None:
        with self._lock:
            old = self._stats
            self._stats = Stats(old.prompt_tokens + prompt, old.reused_tokens + reused, 0, miss or old.latest_miss)

    def begin(self, arguments: dict[str, Any], read_state: Callable[[], ModelState]) -> PrefixUse | None:
        """The use that a call with these arguments will make. None if its cache depends on more than its prompt."""
        tokens = reusable.tokens_in(arguments)
        self._count(prompt=0 if tokens is None else tokens.numel())
        reused_tokens.set(0)
        media = None if tokens is None or len(tokens) != 1 else Media.of(self.model, tokens, arguments)
        doubt = reusable.why_not_by_tokens(self.model, arguments, media)
        if doubt is None and (doubt := (state := read_state()).doubt) is None:
            assert tokens is not None
            prompt = tokens[0].cpu().numpy() if media is None else media.named_tokens()
            return PrefixUse(prompt, owner_of(state.digest, scope=current_scope.get()), media)
        self._count(miss=doubt)
        return None

    def fill(self, use: PrefixUse, cache: TurboQuantCache, reader: Reader, *, is_plain: bool) -> None:
        """Give the call's empty cache what is known of its prompt, and tell its reader where to keep more."""
        if not is_plain:
            self._count(miss="the call has padding, beams, drafts, several answers or outputs for each token")
            return
        use.cache, use.owner = cache, use.owner + json.dumps(cache._spec.identity()).encode()
        fewest = 1 if use.media is None else use.media.fewest_found()
        use.found = self.kept.start_from(use.prompt, use.owner, cache, fewest=fewest)
        reused_tokens.set(use.found.tokens)
        miss = None if use.found.tokens else "nothing kept for this model, options and scope begins like the prompt"
        self._count(reused=use.found.tokens, miss=miss)
        if use.found.tokens and reader.setting is None:  # read whole, the rest would need a mask over all the tokens
            reader.setting = "auto"
        if not layers.can_go_back(cache):
            reader.resume_points = resume_points(start=use.found.tokens, length=len(use.prompt))
        if use.media is not None and use.found.tokens <= use.media.stop:  # for other questions about the same images
            reader.resume_points = [*reader.resume_points, use.media.stop]
            use.found = use.found._replace(superseded=None)
        reader.at_resume_point = lambda position: self._keep(use, use.prompt[:position])

    def finish(self, use: PrefixUse, output: Any) -> None:
        if use.cache is not None:
            sequence = (output if isinstance(output, torch.Tensor) else output.sequences)[0].cpu().numpy()
            length = int(use.cache.get_seq_length())
            if len(use.prompt) <= length <= len(sequence) <= stable_rotary_length(self.model.config):
                self._keep(use, np.concatenate([use.prompt, sequence[len(use.prompt) : length]]))

    def _keep(self, use: PrefixUse, tokens: np.ndarray) -> None:
        assert use.cache is not None
        if int(use.cache.get_seq_length()) != len(tokens):  # the model has dropped this cache for another
            return
        recodings = sum(layer.times_recoded for layer in use.cache._packed_layers())
        if recodings != use.recodings:  # its pages no longer belong with those that are kept
            use.found, use.recodings = use.found._replace(fit=None), recodings
        try:
            use.found = self.kept.keep(tokens, use.owner, use.cache, use.found)
        except ValueError as error:
            self._count(miss=f"this model's cache cannot be kept. {error}")
