"""`tq-serve`: `transformers serve` with continuous batching on packed pages."""

import argparse
import sys
from collections.abc import Sequence

from transformers.utils.import_utils import is_serve_available

from ..compat import require_continuous_batching

_SELF_EXPLAINING = (OSError, ValueError, RuntimeError, argparse.ArgumentError)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tq-serve",
        description="An OpenAI-compatible server whose KV cache is compressed. It listens on localhost:8000.",
        usage="tq-serve MODEL [flags]",
        epilog="MODEL is a Hub name or a folder. Every other flag, such as --host, --port or --dtype, goes to "
        "`transformers serve`.",
        allow_abbrev=False,
        exit_on_error=False,
    )
    parser.add_argument("--bits", type=float, default=4.0, help="bits a packed value, 2 to 8 (default: 4)")
    parser.add_argument("--profile", help="a file from `tq-eval profile`, or auto to measure one once and keep it")
    parser.add_argument("--key-bits", type=float, help="the ceiling for keys alone")
    parser.add_argument("--value-bits", type=float, help="the ceiling for values alone")
    parser.add_argument("--window", type=int, help="newest tokens kept exact (default: 64)")
    parser.add_argument("--sinks", type=int, help="first tokens kept exact (default: 4)")
    parser.add_argument("--skip-layers", type=int, nargs="+", default=[], help="layers left exact, such as 0 -1")
    parser.add_argument("--no-prefix-sharing", action="store_true", help="never give one request another's pages")
    parser.add_argument(
        "--continuous-batching", action=argparse.BooleanOptionalAction, default=True, help="or serve requests in turn"
    )
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        own, passed_on = _parser().parse_known_args(arguments)  # the model is among the others, wherever it stands
        require_continuous_batching()
        if not is_serve_available():
            raise NotImplementedError("the server's packages are missing. In the checkout, run: pip install '.[serve]'")
        from .server.launch import serve

        options = vars(own)
        shares_prefixes = not options.pop("no_prefix_sharing")
        batches = options.pop("continuous_batching")
        serve(passed_on, options, batches=batches, shares_prefixes=shares_prefixes)
    except Exception as error:  # the model's own process reports every failure as a RuntimeError
        message = getattr(error, "format_message", error.__str__)()  # a bad flag's has its name
        named = message if isinstance(error, _SELF_EXPLAINING) else f"{type(error).__name__}: {message}"
        sys.exit(f"tq-serve: {' '.join(named.split())}")


if __name__ == "__main__":
    main()
