"""One `generate` call on an enabled model: its caches, its share of memory, and how its prompt is read."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import torch
from transformers import DynamicCache

from ..budget.needs import Demand, is_guided, needs_of
from ..budget.working import Forward
from ..cache.cache import TurboQuantCache
from ..cache.spec import CacheSpec
from ..host.private import compiles_steps, is_compiled_by_user, ranks_keep_in_step
from ..host.versions import CACHE_KEYWORD
from ..prefill.chunks import ChunkSetting, checked_setting
from ..prefill.prompt import Prompt, rows_and_tokens
from ..prefill.reader import Reader
from ..prefixes.calls import PrefixUse
from .sources import CacheSource

_POSITIONAL = (
    *("inputs", "generation_config", "logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn"),
    *("synced_gpus", "assistant_model", "streamer", "negative_prompt_ids", "negative_prompt_attention_mask"),
)
_MODES_THAT_USE_ONE_LOGIT = ("greedy_search", "sample", "beam_search", "beam_sample")
_running: contextvars.ContextVar["Call | None"] = contextvars.ContextVar("generate call", default=None)


def running_call(model: Any) -> "Call | None":
    """This thread's innermost call, if it is on this model."""
    call = _running.get()
    return call if call is not None and call.model is model else None


class Call:
    """One running `generate` call.

    Its spec and its reader are None until it has a cache of ours. A call with the user's cache never does.
    """

    spec: CacheSpec | None = None
    reader: Reader | None = None
    prefixes: PrefixUse | None = None
    has_asked_for_a_cache = False  # in any of the ways that `enable` sees
    _main = Demand(1, 1)
    _new_tokens = 0  # of the answer, at most
    _spare_bytes = 0
    _awaits_guidance = _awaits_check = False

    def __init__(self, model: Any, source: CacheSource, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.model, self.source, self.outer = model, source, running_call(model)
        self.arguments = dict(zip(_POSITIONAL, args, strict=False)) | kwargs
        self._at_end = contextlib.ExitStack()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with self._at_end:
            self._at_end.callback(_running.reset, _running.set(self))
            yield

    def first_cache(
        self, generation: Any, mode: Any, inputs: dict[str, Any], main: Demand, *, chunk: ChunkSetting, kept_room: int
    ) -> TurboQuantCache | None:
        """The cache to use in place of the stock one in `inputs`. None leaves that one.

        kept_room: the bytes that kept prefixes may yet take
        """
        stock, outer = inputs[CACHE_KEYWORD], self.outer if generation.is_assistant else None
        if outer is not None:  # the model drafts for itself, perhaps with a config that hides its later layers
            if outer.spec is None or outer.reader is None:
                return None
            self.spec = outer.spec.first_layers(len(stock.layers))
            self.reader = Reader(self.model, outer.reader.setting)
            return recording_like(stock, TurboQuantCache._of(self.spec, self.model.config))
        self.source.follow_weights()
        self.reader = self._reader(generation, inputs, chunk)
        self._allot(generation, inputs, main, kept_room)
        assert self.spec is not None
        cache = recording_like(stock, self.source.cache_of(self.spec))
        if mode in _MODES_THAT_USE_ONE_LOGIT and self.arguments.get("custom_generate") is None:
            self.reader.need_one_logit.append(cache)
        self._awaits_guidance = is_guided(generation)
        self._chunk_the_assistants_prompt()
        return cache

    def _reader(self, generation: Any, inputs: dict[str, Any], default: ChunkSetting) -> Reader:
        """A call's own chunk size wins. If we cannot cut its prompt, that size is left to transformers."""
        # Ranks whose prompts had unequal numbers of chunks would wait for each other.
        is_in_step = ranks_keep_in_step(self.model, self.arguments.get("synced_gpus"))
        if self.model.training or is_in_step or self._compiles_prefill(generation, inputs):
            return Reader(self.model, None, can_cut=False)
        is_own = generation.prefill_chunk_size is not None or "prefill_chunk_size" in self.arguments
        setting = checked_setting(generation.prefill_chunk_size) if is_own else default
        generation.prefill_chunk_size = None
        return Reader(self.model, setting)

    def _compiles_prefill(self, generation: Any, inputs: dict[str, Any]) -> bool:
        """Whether the prompt is read in a graph, which needs the masks that `generate` makes beforehand."""
        if not self.source.is_fixed:
            return False
        if generation.prefill_chunk_size is None or is_compiled_by_user(self.model):
            return is_compiled_by_user(self.model)
        fixed = inputs | {CACHE_KEYWORD: TurboQuantCache._of(self.source.spec(), self.model.config)}
        return compiles_steps(self.model, fixed, generation)

    def _allot(self, generation: Any, inputs: dict[str, Any], main: Demand, kept_room: int) -> None:
        if self.source.memory is None:
            self.spec = self.source.spec()
            return
        tokens = self.arguments.get("inputs")
        inputs = {"input_ids": self.arguments.get("input_ids") if tokens is None else tokens} | inputs
        prompt = Prompt(self.model, inputs, start=0)
        self._new_tokens = max(1, main.tokens - len(prompt.new))
        needs = needs_of(self.model, generation, self.arguments, main, new_tokens=self._new_tokens)
        forward = Forward(main.rows, len(prompt.new), main.tokens)
        if self.source.memory == "auto" and not getattr(generation, "use_mtp", False):  # that needs every token's state
            assert self.reader is not None
            forward = forward._replace(new_tokens=self.reader.longest_chunk(prompt, rows=main.rows))
        budget = self.source.budget()
        self.spec, self._spare_bytes = budget.allot(self.source.memory, needs, forward, host_bytes=kept_room)
        self._main, self._awaits_check = needs.caches[0], not main.drafts

    def _chunk_the_assistants_prompt(self) -> None:
        """Have a drafting model read in chunks too. One that is enabled itself does so in a call of its own."""
        assistant = self.arguments.get("assistant_model")
        if not isinstance(assistant, torch.nn.Module) or assistant is self.model or self.reader is None:
            return
        reader = Reader(assistant, self.reader.setting)

        def before_forward(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            is_ours = not args and not torch.compiler.is_compiling() and _running.get() is self
            return (args, reader.last_chunk(kwargs)) if is_ours else None

        self._at_end.enter_context(assistant.register_forward_pre_hook(before_forward, with_kwargs=True, prepend=True))

    def later_cache(self, inputs: dict[str, Any]) -> TurboQuantCache:
        """A cache for a forward that comes without one."""
        assert self.spec is not None and self.reader is not None
        if inputs.get("return_dict") and "logits_to_keep" in inputs:  # Phi-3 has dropped the first
            return self.source.cache_of(self.spec)
        if self._awaits_guidance:
            self._awaits_guidance = False
            self.reader.need_one_logit.append(cache := self.source.cache_of(self.spec))
            return cache
        # A logits processor of the user's runs the model, and may go on with this cache until the answer ends.
        rows, tokens = rows_and_tokens(inputs)
        return self.source.cache_for(Demand(rows, tokens + self._new_tokens), most_bytes=self._spare_bytes)

    def check_memory(self, cache: TurboQuantCache) -> None:
        """Refuse a prompt that has cached more than `memory` allows, as an image or a learned prompt may."""
        if not self._awaits_check or self.spec is None or self.reader is None or self.reader.is_reading:
            return
        self._awaits_check, budget, main = False, self.source.budget(), self._main
        planned = budget.held_bytes(self.spec, main)
        found = budget.held_bytes(self.spec, main._replace(tokens=int(cache.get_seq_length()) + self._new_tokens))
        found = max(found, cache.nbytes)
        if (excess := found - planned - self._spare_bytes) > 0:
            raise ValueError(
                f"This model caches more than its prompt's tokens, and would need {excess:,} bytes beyond `memory`. "
                "Give it `bits` instead."
            )


def recording_like(stock: DynamicCache, cache: TurboQuantCache) -> TurboQuantCache:
    """A drafting model's stock cache has been told to record its past."""
    for index, layer in enumerate(stock.layers):
        if type(cache.layers[index]) is type(layer):
            cache.layers[index] = layer
        elif getattr(layer, "record_past", False):
            cache.layers[index].record_past = True
    return cache
