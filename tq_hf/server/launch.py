"""Starting transformers' server with our loader and our application."""

import logging
from typing import Any

import typer
import uvicorn
from transformers.cli.serve import Serve
from transformers.cli.serving.model_manager import ModelManager
from transformers.cli.serving.utils import GenerationState, freeze_garbage_collector, set_serve_log_level
from typing_extensions import override

from ..cache.cache import TurboQuantCache
from ..host.config import context_length
from ..host.private import require_overrides
from ..prefixes.disk import Folder
from .api.app import build_app
from .settings import Settings
from .worker.loader import CompressingLoader

_SECONDS_TO_FINISH = 5  # that running answers get once the server is told to stop


class _State(GenerationState):
    @override
    def context_length(self, config: Any) -> int | None:
        """The stock server overlooks rotary scaling."""
        context = context_length(config)
        if context is not None and (self.max_model_len or 0) > context:
            raise ValueError(f"--max-model-len is {self.max_model_len}, but the model's context is {context}.")
        return self.max_model_len or context


class _Server(Serve):
    """The stock server is never told to batch. It would choose flash attention on a Mac, which we cannot fuse."""

    # Set by `serve`, as the constructor's signature is the command line.
    settings: Settings
    keys: list[str]

    @override
    def run(self, socket: Any = None, engine_connection: Any = None) -> None:
        """Serve the API. This runs in each process that takes requests."""
        self._compress()
        set_serve_log_level(self.log_level, self.enable_log_requests)
        models = ModelManager(
            self.loader, self.generation_state, force_model=self.force_model, engine_connection=engine_connection
        )

        async def stop_if_the_model_has() -> None:
            server.should_exit = server.should_exit or models.is_dead

        app = build_app(self, models, keys=self.keys)
        config = uvicorn.Config(
            app,
            host=self.host,
            port=self.port,
            callback_notify=stop_if_the_model_has,
            timeout_notify=5,
            timeout_graceful_shutdown=_SECONDS_TO_FINISH,
        )
        server = uvicorn.Server(config)
        freeze_garbage_collector()
        server.run(sockets=None if socket is None else [socket])
        if models.is_dead:
            raise RuntimeError("the model's process has stopped; see the error above.")

    @override
    def run_api_servers(self, count: int) -> None:
        self._compress()
        super().run_api_servers(count)

    def _compress(self) -> None:
        loader = vars(self)["loader"]
        if isinstance(loader, CompressingLoader):
            return
        if self.force_model is None:
            raise ValueError("name a model: a Hub name or a folder.")
        self.keys = list(self.keys)  # on the instance, which other API servers are copies of
        self.generation_state.__class__ = _State
        self._require_sound_settings(loader.load_config(self.force_model)[0])
        logging.getLogger("tq_hf").warning("tq-hf: starting the model's own process, which then loads the weights.")
        self.loader = CompressingLoader(loader, self.settings, self.generation_state)

    def _require_sound_settings(self, config: Any) -> None:
        """Refuse bad settings before the weights are loaded."""
        options, batching = self.settings.options, self.generation_state.cb_config
        if options["profile"] == "auto" and (options["key_bits"] or options["value_bits"]):
            raise ValueError("a profile divides --bits among heads and sides. Leave out --key-bits and --value-bits.")
        if not config.is_encoder_decoder:
            TurboQuantCache(config, **{name: value for name, value in options.items() if value != "auto"})
        if self.settings.cache_bytes and batching and (batching.num_blocks or batching.max_memory_percent):
            raise ValueError("--cache-memory sizes the pool. Leave out --cb-num-blocks and --cb-max-memory-percent.")
        if batching and not self.settings.batches:
            raise ValueError("the --cb-* flags set up a pool, so they cannot be given with --no-continuous-batching.")
        if self.settings.prefix_folder is not None:
            Folder(self.settings.prefix_folder)
        self.generation_state.context_length(config)


def serve(arguments: list[str], settings: Settings, *, keys: list[str]) -> None:
    require_overrides("tq-serve", _Server, _State)
    _Server.settings, _Server.keys = settings, keys
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command()(_Server)
    app(arguments, prog_name="tq-serve", standalone_mode=False)
