"""The engine's schedulers, mended so that no request can stop or change another."""

import numbers
import sys
from typing import Any

from transformers.generation.continuous_batching.scheduler import SCHEDULER_MAPPING, Scheduler
from typing_extensions import override

# Whose pages a request may share. It rides among the sampling settings, which outlive a preemption and reach all ranks.
OWNER = "prefix_owner"


class CarefulScheduler(Scheduler):
    vocabulary: int

    def owner_of_waiting(self, request_id: str) -> bytes:
        return self.waiting_requests[request_id].logit_processor_kwargs[OWNER]

    @override
    def add_waiting_request(self, state: Any) -> None:
        """An error here fails this request alone. In a forward it would fail the whole batch."""
        tokens = state.initial_tokens
        if not tokens:
            raise ValueError("The prompt has no tokens.")
        for token in set(tokens):
            if not isinstance(token, numbers.Integral) or not 0 <= int(token) < self.vocabulary:
                raise ValueError(f"The prompt has the token {token!r}, but ids go from 0 to {self.vocabulary - 1}.")
        # An answer that reaches the end of the context is complete, as it is at `max_new_tokens`.
        room = max(1, self.cache.context - len(tokens))
        state._new_tokens_limit = min(state._new_tokens_limit, room)
        super().add_waiting_request(state)

    @override
    def schedule_batch(self, token_budget: int, cache_budget: int) -> Any:
        """The engine lets a batch read no more tokens than its pool has, but rows that share pages do."""
        return super().schedule_batch(token_budget, sys.maxsize)

    @override
    def clear_cancelled_requests(self) -> list[Any]:
        """Drop cancelled requests.

        After a preemption the engine admits nothing until a request finishes, which a cancelled one never does.
        """
        cancelled = super().clear_cancelled_requests()
        if cancelled or not self.active_requests:
            self.block_new_requests = False
        return list(cancelled)


def scheduler_class(name: str) -> Any:
    if name not in SCHEDULER_MAPPING:
        raise ValueError(f"Unknown scheduler {name!r}. Use one of {', '.join(map(repr, SCHEDULER_MAPPING))}.")
    return type(f"Careful{SCHEDULER_MAPPING[name].__name__}", (CarefulScheduler, SCHEDULER_MAPPING[name]), {})
