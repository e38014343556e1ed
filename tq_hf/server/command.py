"""`tq-serve`: `transformers serve` with continuous batching on packed pages."""

import argparse
import importlib.util
import os
import sys
from collections.abc import Sequence

from transformers.utils.import_utils import is_serve_available

from ..checks import require_size
from ..host.versions import require_continuous_batching
from .settings import Settings

_KEYS = "TQ_API_KEY"
_SERVER_PACKAGES = ("llguidance", "prometheus_client")  # beyond those of `transformers serve`
# The flags of `transformers serve` that work with a compressed cache. Each switch has a `--no-` form too.
_PASSED_ON = (
    *("host", "port", "api-server-count", "enable-cors", "log-level", "enable-log-requests"),
    *("device", "dtype", "quantization", "attn-implementation", "trust-remote-code", "max-model-len"),
    *("reasoning", "chat-template-kwargs", "default-seed"),
    *("cb-num-blocks", "cb-block-size", "cb-max-batch-tokens", "cb-max-memory-percent"),
)
_SELF_EXPLAINING = (OSError, ValueError, RuntimeError, argparse.ArgumentError)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tq-serve",
        description="An OpenAI-compatible server whose KV cache is compressed. It listens on localhost:8000.",
        usage="tq-serve MODEL [flags]",
        epilog="MODEL is a Hub name or a folder. These flags go to `transformers serve`: "
        + ", ".join(f"--{name}" for name in _PASSED_ON),
        allow_abbrev=False,
        exit_on_error=False,
    )
    parser.add_argument("--bits", type=float, default=4.0, help="bits a packed value, 2 to 8 (default: 4)")
    parser.add_argument("--profile", help="a file from `tq-eval profile`, or auto to measure one once and keep it")
    parser.add_argument("--key-bits", type=float, help="the ceiling for keys alone")
    parser.add_argument("--value-bits", type=float, help="the ceiling for values alone")
    parser.add_argument("--window", type=int, help="newest tokens kept exact (default: 64)")
    parser.add_argument("--sinks", type=int, help="first tokens kept exact (default: 4)")
    parser.add_argument("--skip-layers", nargs="+", default=[], help="layers left exact, such as 0 -1 or 0,-1")
    parser.add_argument(
        "--api-key",
        action="append",
        help=f"a key that clients must send; may be repeated (default: ${_KEYS}, with commas)",
    )
    parser.add_argument("--cache-memory", help="the pool's size, such as 8GB; in turn, that of the kept prefixes")
    parser.add_argument("--prefix-folder", help="keep prefixes in this folder too, across restarts")
    parser.add_argument("--prefix-folder-size", help="the most that it takes (default: 10GB)")
    parser.add_argument("--no-prefix-sharing", action="store_true", help="never give one request another's pages")
    parser.add_argument(
        "--continuous-batching", action=argparse.BooleanOptionalAction, default=True, help="or serve requests in turn"
    )
    return parser


def _settings(given: argparse.Namespace) -> Settings:
    if given.prefix_folder is None and given.prefix_folder_size is not None:
        raise ValueError("--prefix-folder-size needs a --prefix-folder.")
    if given.prefix_folder is not None and given.no_prefix_sharing:
        raise ValueError("--prefix-folder cannot be given with --no-prefix-sharing.")
    try:
        skipped = [int(index) for listed in given.skip_layers for index in listed.split(",")]
    except ValueError as error:
        raise ValueError(f"--skip-layers takes numbers, and comes after the model: {error}") from None
    options = {name: getattr(given, name) for name in ("bits", "profile", "key_bits", "value_bits", "window", "sinks")}
    return Settings(
        options=options | {"skip_layers": skipped},
        batches=given.continuous_batching,
        shares_prefixes=not given.no_prefix_sharing,
        cache_bytes=_size("--cache-memory", given.cache_memory),
        prefix_folder=given.prefix_folder,
        prefix_folder_size=_size("--prefix-folder-size", given.prefix_folder_size),
    )


def _require_honoured(passed_on: list[str]) -> None:
    for flag in (argument.partition("=")[0] for argument in passed_on if argument.startswith("--")):
        if flag.removeprefix("--").removeprefix("no-") not in _PASSED_ON:
            raise ValueError(f"{flag} is not a flag that works with a compressed cache. --help lists those that do.")


def _size(flag: str, text: str | None) -> int | None:
    if (size := None if text is None else require_size(flag, text)) == 0:
        raise ValueError(f"{flag} must be above zero.")
    return size


def _keys(given: argparse.Namespace) -> list[str]:
    keys = [key.strip() for key in given.api_key or (os.environ[_KEYS].split(",") if _KEYS in os.environ else [])]
    if not all(key and key.isascii() and key.isprintable() for key in keys):
        raise ValueError(f"each key in --api-key or {_KEYS} must be printable ASCII, and not empty.")
    return keys


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        given, passed_on = _parser().parse_known_args(arguments)  # the model is among the others, wherever it stands
        _require_honoured(passed_on)
        require_continuous_batching()
        if not is_serve_available() or not all(map(importlib.util.find_spec, _SERVER_PACKAGES)):
            raise NotImplementedError("the server's packages are missing. In the checkout, run: pip install '.[serve]'")
        from .launch import serve

        serve(passed_on, _settings(given), keys=_keys(given))
    except Exception as error:  # the model's own process reports every failure as a RuntimeError
        message = getattr(error, "format_message", error.__str__)()  # a bad flag's has its name
        named = message if isinstance(error, _SELF_EXPLAINING) else f"{type(error).__name__}: {message}"
        sys.exit(f"tq-serve: {' '.join(named.split())}")


if __name__ == "__main__":
    main()
