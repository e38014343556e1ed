"""An enabled model's handle, with the methods and hooks that it puts on the model."""

import dataclasses
import inspect
import warnings
from typing import Any

import torch
from transformers import Cache, DynamicCache

from ..attention import latent, softcap
from ..batching.basis import Calibration, calibrate
from ..budget.needs import Demand
from ..cache.cache import TurboQuantCache
from ..cache.spec import CacheSpec
from ..host import private
from ..host.private import CACHE_MAKER, EXPANDER, MASK_MAKER, MEDIA_ENCODER
from ..host.versions import CACHE_KEYWORD, require_continuous_batching
from ..identity.record import WeightsRecord
from ..identity.state import ModelState, state_of
from ..prefill.chunks import ChunkSetting
from ..prefill.prompt import rows_and_tokens
from ..prefixes.calls import Reuse, Stats
from ..prefixes.kept import KeptPrefixes
from ..prefixes.reusable import is_plain
from .calls import Call, recording_like, running_call
from .sources import CacheSource


def _wants_a_cache(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if any(kwargs.get(name) is not None for name in ("cache", "past_key_values")):
        return False
    use_cache = kwargs.get("use_cache")
    if use_cache is None:
        use_cache = getattr(model.config.get_text_config(decoder=True), "use_cache", False)
    return use_cache and not any(isinstance(argument, Cache) for argument in args)


class Enabled:
    """transformers lets no third party choose a cache, so some of the model's methods are shadowed on the instance."""

    _is_copy = False  # made by copying the model, so that nobody need hold this handle
    _last_stats = Stats(latest_miss="neither prefix_cache nor prefix_folder was given")
    _promised_state: ModelState | None = None
    _pool_bytes: int | None = None  # a server's, in place of the engine's own measure
    _calibrator: Any = None  # in place of `_calibration`

    def __init__(self, model: Any, caches: CacheSource, chunk: ChunkSetting, prefixes: KeptPrefixes | None) -> None:
        self._model, self._caches, self._chunk = model, caches, chunk
        self._reuse = None if prefixes is None else Reuse(model, prefixes)
        self._folder = None if prefixes is None else prefixes.folder
        ours = {
            "generate": self._generate,
            CACHE_MAKER: self._make_cache,
            "init_continuous_batching": self._start_batching,
        }
        if caches.is_fixed:
            ours[MASK_MAKER] = self._make_masks
        if prefixes is not None and hasattr(model, MEDIA_ENCODER):
            ours[MEDIA_ENCODER] = self._encode_media
        self._shadowed = {name: vars(model).get(name) for name in ours}  # with what the instance had of its own
        self._calibrated: tuple[tuple[ModelState, bool], Calibration] | None = None
        self._own_attention = private.attention_name(model.config)
        self._changed_attention = softcap.is_needed(model)
        if self._changed_attention:
            softcap.register()
            private.set_attention(model.config, softcap.NAME)
        self._hooks = [model.register_forward_pre_hook(self._before_forward, with_kwargs=True, prepend=True)]
        if caches.memory is not None:
            self._hooks.append(model.register_forward_hook(self._after_forward, with_kwargs=True, prepend=True))
        vars(model).update(ours)
        self._expanding = [pair for pair in latent.expanders(model) if EXPANDER not in vars(pair[0])]
        for module, expand in self._expanding:
            setattr(module, EXPANDER, expand)
        self._is_active = True

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_is_copy": True}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._changed_attention:  # another process does not know its name yet
            softcap.register()

    def remove(self) -> None:
        if not self._is_active:
            return
        self._is_active = False
        for hook in self._hooks:
            hook.remove()
        self._caches.release()
        self._last_stats = dataclasses.replace(self.stats, kept_bytes=0)
        self._reuse = self._calibrated = None
        for name, earlier in self._shadowed.items():
            delattr(self._model, name)
            if earlier is not None:
                setattr(self._model, name, earlier)
        for module, _ in self._expanding:
            delattr(module, EXPANDER)
        if self._changed_attention:
            private.set_attention(self._model.config, self._own_attention)
        if getattr(getattr(self._model, private.KEPT_MANAGER, None), "is_compressed", False):
            self._model.destroy_cached_continuous_batching_manager()
        self._flush()

    def _flush(self) -> None:
        if self._folder is not None:
            self._folder.flush()

    def __enter__(self) -> "Enabled":
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    @property
    def stats(self) -> Stats:
        """The prompt tokens that `generate` has seen and reused, the bytes kept, and why the latest miss missed."""
        return self._last_stats if self._reuse is None else self._reuse.stats

    def _promise_no_change(self) -> None:
        """Read the model's state once and for all. That suits a server, in which nothing can reach the model."""
        self._promised_state = state_of(self._model)

    def _model_state(self) -> ModelState:
        return self._promised_state or state_of(self._model)

    def _stock(self, name: str) -> Any:
        """The method that one of ours shadows."""
        return self._shadowed[name] or inspect.getattr_static(type(self._model), name).__get__(self._model)

    def _generate(self, *args: Any, **kwargs: Any) -> Any:
        call, reuse = Call(self._model, self._caches, args, kwargs), self._reuse
        if reuse is not None:
            call.prefixes = reuse.begin(call.arguments, self._model_state)
        with call.running():
            output = self._stock("generate")(*args, **kwargs)
        if not call.has_asked_for_a_cache:
            warnings.warn(
                "This model's `generate` makes its caches in its own way, so nothing was compressed.", stacklevel=2
            )
        if reuse is not None and call.prefixes is not None:
            reuse.finish(call.prefixes, output)
        return output

    def _encode_media(self, tokens: Any, model_kwargs: dict[str, Any], input_name: Any, generation_config: Any) -> Any:
        """Encode a call's images, or put that off.

        Images wait until the call has its cache, which may hold them already.
        """

        def encode(inputs: dict[str, Any]) -> dict[str, Any]:
            return self._stock(MEDIA_ENCODER)(tokens, inputs, input_name, generation_config)

        call = running_call(self._model)
        media = call and not call.has_asked_for_a_cache and call.prefixes and call.prefixes.media
        if not media or max(generation_config.num_beams, generation_config.num_return_sequences) > 1:
            return encode(model_kwargs)
        media.encode = encode
        return model_kwargs

    def _make_cache(self, config: Any, model_kwargs: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        is_users = model_kwargs.get(CACHE_KEYWORD) is not None
        self._stock(CACHE_MAKER)(config, model_kwargs, *args, **kwargs)
        if (call := running_call(self._model)) is not None:
            call.has_asked_for_a_cache = True
        if not is_users and model_kwargs.get(CACHE_KEYWORD) is not None:
            self._replace_cache(call, config, model_kwargs, *args, **kwargs)
        if call is not None and call.prefixes is not None and call.prefixes.media is not None:
            call.prefixes.media.leave_unread(model_kwargs, found=call.prefixes.found.tokens)

    def _replace_cache(
        self, call: Call | None, config: Any, model_kwargs: Any, mode: Any, batch_size: int, *args: Any, **kwargs: Any
    ) -> None:
        made = model_kwargs[CACHE_KEYWORD]
        if type(made) is not DynamicCache or made.offloading:
            warnings.warn(
                f"cache_implementation={config.cache_implementation!r} was asked for, so this call is not compressed. "
                "For a compilable compressed cache, pass max_cache_len to enable instead.",
                stacklevel=2,
            )
            return
        stock_length = args[0] if args else kwargs["max_cache_length"]  # it counts embeddings too
        drafts = max(config.num_assistant_tokens or 1, config.prompt_lookup_num_tokens or 1)
        main = Demand(
            rows=batch_size * max(config.num_beams or 1, config.num_return_sequences or 1),
            tokens=max(config.max_length, stock_length + 1),
            drafts=drafts if mode == "assisted_generation" or config.is_assistant else 0,
        )
        reuse = self._reuse
        if call is None:  # a `generate` that was looked up before `enable`
            model_kwargs[CACHE_KEYWORD] = self._sign(recording_like(made, self._caches.cache_for(main)))
            return
        kept_room = 0 if reuse is None else reuse.kept.memory.most_bytes - reuse.kept.memory.nbytes
        cache = call.first_cache(config, mode, model_kwargs, main, chunk=self._chunk, kept_room=kept_room)
        if cache is None:
            return
        if reuse is not None and call.prefixes is not None and call.reader is not None:
            can_reuse = is_plain(config, mode, model_kwargs, call.prefixes.prompt)
            reuse.fill(call.prefixes, cache, call.reader, is_plain=can_reuse)
        model_kwargs[CACHE_KEYWORD] = self._sign(cache) if config.return_dict_in_generate else cache

    def _make_masks(self, **arguments: Any) -> Any:
        """Leave the mask to each chunk's forward. For a fixed cache, `generate` would mask the whole prompt at once."""
        call = running_call(self._model)
        if call is not None and call.reader is not None and call.reader.may_cut(*rows_and_tokens(arguments)):
            return arguments["attention_mask"]
        if hasattr(type(self._model), MASK_MAKER):
            return self._stock(MASK_MAKER)(**arguments)
        return private.private_part("masking_utils", MASK_MAKER, "enable with max_cache_len")(**arguments)

    def _before_forward(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if len(args) > 3 or model.training or kwargs.get("labels") is not None:
            return None
        cache = kwargs.get(CACHE_KEYWORD)
        if cache is None:
            return self._with_a_cache(args, kwargs) if _wants_a_cache(model, args, kwargs) else None
        if args or rows_and_tokens(kwargs)[1] == 1 or (torch.compiler.is_compiling() and cache.is_compileable):
            return None
        return args, self._last_chunk(kwargs)

    @torch.compiler.disable
    def _with_a_cache(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The forward would make its own."""
        kwargs = {name: value for name, value in kwargs.items() if name not in ("cache", "past_key_values")}
        inputs = kwargs | dict(zip(["input_ids"], args, strict=False))
        if (call := running_call(self._model)) is not None:
            call.has_asked_for_a_cache = True
        if call is None or call.spec is None:
            cache = self._caches.cache_for(Demand(*rows_and_tokens(inputs)))
        else:
            cache = call.later_cache(inputs)
        with_cache = {CACHE_KEYWORD: self._sign(cache)}
        if call is not None and len(args) <= 1:
            return (), self._last_chunk(inputs | with_cache)
        return args, kwargs | with_cache

    @torch.compiler.disable
    def _last_chunk(self, inputs: dict[str, Any]) -> dict[str, Any]:
        call = running_call(self._model)
        return inputs if call is None or call.reader is None else call.reader.last_chunk(inputs)

    @torch.compiler.disable
    def _after_forward(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        call, cache = running_call(model), kwargs.get(CACHE_KEYWORD)
        if call is not None and isinstance(cache, TurboQuantCache):
            call.check_memory(cache)

    @torch.compiler.disable
    def _sign(self, cache: TurboQuantCache) -> TurboQuantCache:
        """The caller will get this cache, and may save it. A config does not show that a model was trained."""
        cache._weights = WeightsRecord.sampled(self._model)
        return cache

    def _start_batching(self, *args: Any, **kwargs: Any) -> Any:
        require_continuous_batching()
        if (call := running_call(self._model)) is not None:  # `generate` with cache_implementation="paged"
            call.has_asked_for_a_cache = True
        try:
            from ..batching.manager import Setup, start_manager
        except ImportError as error:
            raise NotImplementedError(private.lack_of(str(error), "Continuous batching")) from None
        if self._caches.memory is not None:
            raise NotImplementedError(
                "memory sizes the cache of one `generate` call. For a batching engine, give `bits`, and size its pool "
                "with ContinuousBatchingConfig."
            )
        setup = Setup(
            spec=CacheSpec.of(self._model.config, **self._caches.options),
            calibration_for=self._calibrator or self._calibration,
            read_state=self._model_state,
            folder=self._folder,
            pool_bytes=self._pool_bytes,
        )
        return start_manager(self._model, setup, *args, **kwargs)

    def _calibration(self, spec: CacheSpec, state: ModelState, *, needs_basis: bool) -> Calibration:
        if self._calibrated is None or self._calibrated[0] != (state, needs_basis):
            self._calibrated = (state, needs_basis), calibrate(self._model, spec, needs_basis=needs_basis)
        return self._calibrated[1]
