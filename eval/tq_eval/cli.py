"""The command's arguments. Nothing heavy is imported until they have been parsed."""

import argparse
import os
import sys
from collections.abc import Sequence

from . import registry
from .inputs.errors import UserError, first_line

_EXTRAS = {
    **dict.fromkeys(("accelerate", "datasets", "jinja2", "matplotlib", "rouge", "scipy"), "eval"),
    "faiss": "faiss",
    "lm_eval": "lm-eval",
}


def _parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser(prog="tq-eval", description="Try, evaluate and time TurboQuant.", allow_abbrev=False)
    parsers = root.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in registry.commands().items():
        parser = parsers.add_parser(name, help=command.ABOUT, description=command.ABOUT, allow_abbrev=False)
        command.add_arguments(parser)
        parser.set_defaults(run=command.run)
    return root


def main(arguments: Sequence[str] | None = None) -> None:
    parsed = _parser().parse_args(arguments)
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")  # its retries would bury the one line that names a failure
    try:
        parsed.run(parsed)
    except (UserError, OSError, NotImplementedError) as error:
        sys.exit(f"tq-eval: {first_line(error)}")
    except ModuleNotFoundError as error:
        if error.name not in _EXTRAS:
            raise
        sys.exit(f"tq-eval: this needs {error.name}. In the checkout, run: pip install '.[{_EXTRAS[error.name]}]'")
    except KeyboardInterrupt:
        print("tq-eval: interrupted. Finished samples are kept, and the same command resumes.", file=sys.stderr)
        sys.exit(130)
