"""transformers' server, with a model loader that enables compression."""

import logging
from typing import Any

import typer
from transformers.cli.serve import Serve

from ..cache.cache import TurboQuantCache
from .enable import enable


class _CompressingLoader:
    """It is pickled into the process that runs the model."""

    def __init__(self, loader: Any, options: dict[str, Any]) -> None:
        self.loader = loader
        self.options = options

    def __getattr__(self, name: str) -> Any:
        if name == "loader":  # while it is being unpickled
            raise AttributeError(name)
        return getattr(self.loader, name)

    def load_model_and_processor(self, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        logger = logging.getLogger("tq_hf")
        logger.setLevel(logging.INFO)
        logger.addHandler(logging.StreamHandler())
        logger.propagate = False
        model, processor = self.loader.load_model_and_processor(*args, **kwargs)
        enable(model, **self.options)
        return model, processor


class _Server(Serve):
    options: dict[str, Any]  # set by `serve`, as the constructor's signature is the command line

    def run(self, *args: Any, **kwargs: Any) -> None:
        self._compress()
        super().run(*args, **kwargs)

    def run_api_servers(self, count: int) -> None:
        self._compress()
        super().run_api_servers(count)

    def _compress(self) -> None:
        loader = vars(self)["loader"]
        if not isinstance(loader, _CompressingLoader):
            config, _ = loader.load_config(self.force_model)
            TurboQuantCache(config, **self.options)  # bad options fail before the weights are loaded
            self.loader = _CompressingLoader(loader, self.options)


def serve(arguments: list[str], options: dict[str, Any]) -> None:
    _Server.options = options
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command()(_Server)
    app(arguments, prog_name="tq-serve")
