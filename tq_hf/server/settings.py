"""The flags that tq-serve adds to `transformers serve`."""

from typing import Any, NamedTuple


class Settings(NamedTuple):
    options: dict[str, Any]  # of the cache
    batches: bool
    shares_prefixes: bool
    cache_bytes: int | None
    prefix_folder: str | None
    prefix_folder_size: int | None
