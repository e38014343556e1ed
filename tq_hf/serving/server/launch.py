"""Starting transformers' server with our loader and our handlers."""

import logging
from typing import Any

import typer
from transformers import ContinuousBatchingConfig
from transformers.cli.serve import Serve
from transformers.cli.serving import chat_completion, completion, model_manager, response, server, utils

from ...cache.cache import TurboQuantCache
from ...spec.model import context_length
from . import handlers
from .clients import NotingClients
from .loader import CompressingLoader, configs_served_in_turn

_build_server = server.build_server


def _build_our_server(*arguments: Any, **options: Any) -> Any:
    app = _build_server(*arguments, **options)
    handlers.refuse_as_openai_does(app)
    app.add_middleware(NotingClients)
    return app


class _State(utils.GenerationState):
    def use_continuous_batching(self, config: Any, processor: Any) -> bool:
        """Only the model's process knows, and the handlers ask it."""
        is_in_turn = any(config is own for own in configs_served_in_turn)
        return not is_in_turn and super().use_continuous_batching(config, processor)

    def context_length(self, config: Any) -> int | None:
        """The stock server overlooks rotary scaling."""
        context = context_length(config)
        if context is not None and (self.max_model_len or 0) > context:
            raise ValueError(f"--max-model-len is {self.max_model_len}, but the model's context is {context}.")
        return self.max_model_len or context


class _Server(Serve):
    # Set by `serve`, as the constructor's signature is the command line.
    options: dict[str, Any]
    batches: bool
    shares_prefixes: bool

    def run(self, *args: Any, **kwargs: Any) -> None:
        """In each process that takes requests. `Serve.run` looks these names up when it is called."""
        self._compress()
        chat_completion.ChatCompletionHandler = handlers.Chat
        completion.CompletionHandler = handlers.Completion
        response.ResponseHandler = handlers.Response
        model_manager.EngineClient = handlers.Engine
        server.build_server = _build_our_server
        super().run(*args, **kwargs)

    def run_api_servers(self, count: int) -> None:
        self._compress()
        super().run_api_servers(count)

    def _compress(self) -> None:
        loader = vars(self)["loader"]
        if isinstance(loader, CompressingLoader):
            return
        if self.force_model is None:
            raise ValueError("name a model: a Hub name or a folder.")
        self.generation_state.__class__ = _State
        # Given this flag itself, the stock server would choose flash attention on a Mac, which we cannot fuse.
        self.generation_state._continuous_batching = self.batches
        self.generation_state.cb_config = self.generation_state.cb_config or ContinuousBatchingConfig()
        self.generation_state.cb_config.allow_block_sharing = self.shares_prefixes
        config, _ = loader.load_config(self.force_model)
        if not config.is_encoder_decoder:  # bad options fail before the weights are loaded
            profile = self.options.get("profile")
            if profile == "auto" and (self.options.get("key_bits") or self.options.get("value_bits")):
                raise ValueError(
                    "a profile divides --bits among heads and sides. Leave out --key-bits and --value-bits."
                )
            options: dict[str, Any] = self.options | {"profile": None if profile == "auto" else profile}
            TurboQuantCache(config, **options)
        self.generation_state.context_length(config)
        logging.getLogger("tq_hf").warning("tq-hf: starting the model's own process, which then loads the weights.")
        self.loader = CompressingLoader(
            loader, self.options, batches=self.batches, shares_prefixes=self.shares_prefixes
        )


def serve(arguments: list[str], options: dict[str, Any], *, batches: bool, shares_prefixes: bool) -> None:
    _Server.options, _Server.batches, _Server.shares_prefixes = options, batches, shares_prefixes
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command()(_Server)
    app(arguments, prog_name="tq-serve", standalone_mode=False)
