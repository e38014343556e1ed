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
from ..compat import CACHE_KEYWORD
from ..identity.scopes import current_scope, owner_of
from ..identity.state import ModelState
from ..spec.model import stable_rotary_length
from . import layers, reusable
from .checkpoints import checkpoints
from .kept import Found, KeptPrefixes

reused_tokens: contextvars.ContextVar[int] = contextvars.ContextVar("reused tokens", default=0)  # by the latest call


@dataclasses.dataclass(frozen=True)
class Stats:
    """Of the `generate` calls that could have used a prefix."""

    prompt_tokens: int = 0
    reused_tokens: int = 0
    kept_bytes: int = 0  # in memory
    latest_miss: str | None = None  # why the latest call that reused nothing did not


@dataclasses.dataclass
class _Call:
    """Its cache is set if it turns out to be a plain one."""

    reuse: "Reuse"
    prompt: np.ndarray
    owner: bytes
    cache: TurboQuantCache | None = None
    found: Found = dataclasses.field(default_factory=Found)


_current_call: contextvars.ContextVar[_Call | None] = contextvars.ContextVar("call", default=None)


class Reuse:
    def __init__(self, model: Any, kept: KeptPrefixes) -> None:
        self.model, self.kept = model, kept
        self._stats, self._lock = Stats(), threading.Lock()
        self._can_continue: dict[frozenset[str], bool] = {}  # by the token types that a call gives

    def __reduce__(self) -> tuple[type, tuple[Any, KeptPrefixes]]:
        return Reuse, (self.model, self.kept)

    @property
    def stats(self) -> Stats:
        return dataclasses.replace(self._stats, kept_bytes=self.kept.memory.nbytes)

    def _count(self, *, prompt: int = 0, reused: int = 0, miss: str | None = None) -> None:
        with self._lock:
            old = self._stats
            self._stats = Stats(old.prompt_tokens + prompt, old.reused_tokens + reused, 0, miss or old.latest_miss)

    def generate(self, args: tuple[Any, ...], kwargs: dict[str, Any], read_state: Callable[[], ModelState]) -> Any:
        arguments = dict(zip(reusable.POSITIONAL, args, strict=False)) | kwargs
        call, tokens = self._call_for(arguments, read_state), reusable.tokens_in(arguments)
        self._count(prompt=0 if tokens is None else tokens.numel())
        reused_tokens.set(0)
        outer = _current_call.set(call)
        try:
            output = type(self.model).generate(self.model, *args, **kwargs)
        finally:
            _current_call.reset(outer)
        if call is not None and call.cache is not None:
            sequence = (output if isinstance(output, torch.Tensor) else output.sequences)[0].cpu().numpy()
            length = int(call.cache.get_seq_length())
            if len(call.prompt) <= length <= len(sequence) <= stable_rotary_length(self.model.config):
                self._keep(call, call.cache, sequence[:length])
        return output

    def _call_for(self, arguments: dict[str, Any], read_state: Callable[[], ModelState]) -> _Call | None:
        doubt = reusable.why_not_by_tokens(self.model, arguments) or self._why_no_continuing(arguments)
        if doubt is None and (doubt := (state := read_state()).doubt) is None:
            prompt = arguments["inputs"] if arguments.get("inputs") is not None else arguments["input_ids"]
            return _Call(self, prompt[0].cpu().numpy(), owner_of(state.digest, scope=current_scope.get()))
        self._count(miss=doubt)
        return None

    def _why_no_continuing(self, arguments: dict[str, Any]) -> str | None:
        token_types = frozenset(name for name in reusable.TOKEN_TYPES if arguments.get(name) is not None)
        if token_types not in self._can_continue:
            self._can_continue[token_types] = reusable.can_continue(self.model, token_types)
        return None if self._can_continue[token_types] else "the model reads a prompt differently in parts"

    def fill(self, cache: TurboQuantCache, config: Any, mode: Any, model_kwargs: dict[str, Any]) -> None:
        """Give the running call's empty cache what is known of its prompt."""
        if (call := _current_call.get()) is None or call.reuse is not self:
            return
        if not reusable.is_plain(config, mode, model_kwargs, call.prompt):
            self._count(miss="the call has padding, beams, drafts, several answers, chunks or outputs for each token")
            return
        call.cache, call.owner = cache, call.owner + json.dumps(cache._spec.identity()).encode()
        call.found = self.kept.start_from(call.prompt, call.owner, cache)
        reused_tokens.set(call.found.tokens)
        miss = None if call.found.tokens else "nothing kept for this model, options and scope begins like the prompt"
        self._count(reused=call.found.tokens, miss=miss)
        if not layers.can_go_back(cache):
            for place in checkpoints(start=call.found.tokens, length=len(call.prompt)):
                self._read(call.prompt, range(int(cache.get_seq_length()), place), cache, model_kwargs)
                self._keep(call, cache, call.prompt[:place])

    def _read(self, prompt: np.ndarray, part: range, cache: TurboQuantCache, model_kwargs: dict[str, Any]) -> None:
        inputs = {"input_ids": torch.tensor(prompt[None, part.start : part.stop], device=self.model.device)}
        if (positions := model_kwargs.get("position_ids")) is not None:
            inputs["position_ids"] = positions[..., part.start : part.stop]
        self.model.base_model(**inputs, use_cache=True, **{CACHE_KEYWORD: cache})

    def _keep(self, call: _Call, cache: TurboQuantCache, tokens: np.ndarray) -> None:
        try:
            call.found = self.kept.keep(tokens, call.owner, cache, call.found)
        except ValueError as error:
            self._count(miss=f"this model's cache cannot be kept. {error}")
