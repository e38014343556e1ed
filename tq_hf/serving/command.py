"""`tq-serve`: `transformers serve` with continuous batching on packed pages."""

import argparse
import sys
from collections.abc import Sequence

from transformers.utils.import_utils import is_serve_available

from ..cache.compat import require_continuous_batching


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tq-serve",
        description="An OpenAI-compatible server whose KV cache is compressed. It listens on localhost:8000.",
        epilog="Every other flag, such as --host, --port or --dtype, goes to `transformers serve`.",
        allow_abbrev=False,
    )
    parser.add_argument("model", help="a Hub name or a folder")
    parser.add_argument("--bits", type=float, default=4.0, help="bits a packed value, 2 to 8 (default: 4)")
    parser.add_argument("--profile", help="a file from `tq-eval profile`")
    parser.add_argument("--key-bits", type=float, help="the ceiling for keys alone")
    parser.add_argument("--value-bits", type=float, help="the ceiling for values alone")
    parser.add_argument("--window", type=int, help="newest tokens kept exact (default: 64)")
    parser.add_argument("--sinks", type=int, help="first tokens kept exact (default: 4)")
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    own, passed_on = _parser().parse_known_args(arguments)
    options = vars(own)
    model = options.pop("model")
    try:
        require_continuous_batching()
        if not is_serve_available():
            raise NotImplementedError("the server's packages are missing. In the checkout, run: pip install '.[serve]'")
        from .server import serve

        serve([model, "--continuous-batching", *passed_on], options)
    except (OSError, ValueError, NotImplementedError) as error:
        sys.exit(f"tq-serve: {' '.join(str(error).split())}")


if __name__ == "__main__":
    main()
