"""Reaching a library's private parts. Each library has one module that does, so an upgrade has one place to mend."""

import pkgutil
import sys
from typing import Any


def private_part(path: str) -> Any:
    """The object at this path, which is "module" or "module:attribute"."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError) as error:
        library = path.partition(":")[0].partition(".")[0]
        if library not in sys.modules:  # the library itself does not load
            raise
        raise ImportError(
            f"tq-hf uses {path}, which {library} {sys.modules[library].__version__} does not have. "
            f"Install the version of {library} that tq-hf's constraints.txt names."
        ) from error
