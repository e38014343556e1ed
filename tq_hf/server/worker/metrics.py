"""What /metrics shows. It is counted in the model's process, which all API servers share."""

import time
from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from ..jobs import Job

_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250)


class Metrics:
    def __init__(
        self, *, running: Callable[[], int], waiting: Callable[[], int], cache_use: Callable[[], float]
    ) -> None:
        self.registry = registry = CollectorRegistry()
        self._prompt_tokens = Counter("tq_prompt_tokens", "Tokens of prompts.", registry=registry)
        self._cached_tokens = Counter("tq_cached_tokens", "Tokens of prompts that were reused.", registry=registry)
        self.generated_tokens = Counter("tq_generated_tokens", "Tokens of answers.", registry=registry)
        self._first_token = Histogram(
            "tq_time_to_first_token_seconds", "From a request's arrival.", buckets=_SECONDS, registry=registry
        )
        Gauge("tq_requests_running", "Requests that the model is working on.", registry=registry).set_function(running)
        Gauge("tq_requests_waiting", "The length of the queue.", registry=registry).set_function(waiting)
        about = "The share of the pool that requests hold; in turn, of the memory for prefixes."
        Gauge("tq_pool_usage_ratio", about, registry=registry).set_function(cache_use)

    def note_first_token(self, job: Job, *, cached_tokens: int) -> None:
        self._prompt_tokens.inc(len(job.prompt))
        self._cached_tokens.inc(cached_tokens)
        self._first_token.observe(time.time() - job.arrival)

    def as_text(self) -> bytes:
        return generate_latest(self.registry)
