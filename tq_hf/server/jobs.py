"""What passes between the server's API and the model's process."""

from typing import Any, NamedTuple

from .sampling import Sampling


class Job(NamedTuple):
    inputs: dict[str, Any]  # for `generate`, as arrays: a tensor would be sent through shared memory
    sampling: Sampling
    grammar: str | None
    lax_grammar: str | None  # takes over if the grammar turns out to be too hard to follow
    max_new_tokens: int
    end_tokens: tuple[int, ...]
    scope: str
    arrival: float  # by `time.time`

    @property
    def prompt(self) -> Any:
        return self.inputs["input_ids"][0]


class Started(NamedTuple):
    """The message that comes before a job's first token."""

    cached_tokens: int


class Capacity(NamedTuple):
    pool_tokens: int | None  # of one request, prompt and answer. None if requests are served in turn
    vocabulary: int
