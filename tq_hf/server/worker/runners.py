"""What answers jobs in the model's process. transformers calls the method that a request names."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.cli.serving.utils import CBGenerateRunner, GenerateRunner
from typing_extensions import override

from ...identity.scopes import current_scope
from ...prefixes.calls import reused_tokens
from ..jobs import Capacity, Job, Started
from ..matching import Matchers
from ..sampling import Sampler, prepare_scores
from .metrics import Metrics

# The sampler does all that these would.
_GREEDY: dict[str, Any] = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "repetition_penalty": 1.0}
_GREEDY |= dict.fromkeys(("temperature", "top_k", "top_p", "min_p", "max_length"))


class _Runner(GenerateRunner):
    """A method's last argument says whether its request streams."""

    pool_tokens: int | None = None

    def _set_up(self, cache_use: Callable[[], float]) -> None:
        self.matchers = Matchers(getattr(self.processor, "tokenizer", self.processor), self.model.generation_config)
        self.counts = Metrics(running=lambda: self.state()[0], waiting=lambda: self.state()[1], cache_use=cache_use)

    def capacity(self, request_id: int, streams: bool) -> None:
        capacity = Capacity(self.pool_tokens, self.model.config.get_text_config(decoder=True).vocab_size)
        self.send_results([], [], [(request_id, capacity)])

    def metrics(self, request_id: int, streams: bool) -> None:
        self.send_results([], [], [(request_id, self.counts.as_text())])

    def _sampler(self, job: Job) -> Sampler:
        matcher = None if job.grammar is None else self.matchers.of(job.grammar)
        self.count_tokens(prompt=len(job.prompt))
        lax_matcher = None if job.lax_grammar is None else functools.partial(self.matchers.of, job.lax_grammar)
        return Sampler(job.sampling, job.prompt.tolist(), job.end_tokens, matcher, lax_matcher)


def _grammar_error(failure: str) -> ValueError:
    """Some schemas show that they are impossible, or too hard, only partway through an answer."""
    return ValueError(f"The schema cannot be enforced: {failure.splitlines()[0]}")


class InTurn(_Runner):
    def __init__(
        self,
        model: Any,
        processor: Any,
        send_results: Callable[..., None],
        *,
        cache_use: Callable[[], float],
    ) -> None:
        super().__init__(model, processor, send_results)
        self._set_up(cache_use)
        self._options = _GREEDY | {"use_cache": True, "cache_implementation": None}  # the model may name another cache
        if hasattr(model, "has_talker"):  # it would speak too
            self._options |= {"generation_mode": "text"}

    def answer(self, request_id: int, job: Job, streams: bool) -> None:
        self.submit(request_id, self._generate, (request_id, job, self._sampler(job)), streams)

    def _generate(self, model: Any, processor: Any, request_id: int, job: Job, sampler: Sampler, streamer: Any) -> None:
        def prepared(tokens: Tensor, scores: Tensor) -> Tensor:
            if not sampler.has_begun:
                self.counts.note_first_token(job, cached_tokens=reused_tokens.get())
                self.send_results([request_id], [Started(reused_tokens.get())], [])
            self.counts.generated_tokens.inc()
            sampler.begin_token(int(tokens[0, -1]))
            scores = prepare_scores([sampler], scores)
            if sampler.logprobs:
                self.send_results([request_id], [sampler.logprobs.pop()], [])
            return scores

        current_scope.set(job.scope)
        inputs = {
            name: torch.as_tensor(value).to(model.device) if hasattr(value, "shape") else value
            for name, value in job.inputs.items()
        }
        model.generate(
            **inputs,
            **self._options,
            max_new_tokens=job.max_new_tokens,
            eos_token_id=list(job.end_tokens) or None,
            logits_processor=[prepared],
            streamer=streamer,
        )
        if sampler.failure is not None:
            raise _grammar_error(sampler.failure)


@dataclasses.dataclass
class _Progress:
    job: Job
    sampler: Sampler
    cached_tokens: int = 0


class Batched(_Runner, CBGenerateRunner):
    """`active_requests` has a request's progress where transformers notes that it streams, so that both go together."""

    def __init__(
        self, model: Any, processor: Any, send_results: Callable[..., None], *, batching: Any, context: int | None
    ) -> None:
        super().__init__(model, processor, send_results, batching, context)
        cache = self.manager.batch_processor.cache
        self._set_up(lambda: 1 - cache.compute_free_capacity())
        self.pool_tokens, cache.note_reuse = int(cache.max_single_request_tokens), self._note_reuse

    def answer(self, request_id: int, job: Job, streams: bool) -> None:
        if self._fail_if_worker_died(request_id):
            return
        sampler = self._sampler(job)
        with self.lock:
            self.active_requests[request_id] = [_Progress(job, sampler), 0]
        self.manager.add_request(
            job.prompt.tolist(),
            request_id=str(request_id),
            streaming=True,
            max_new_tokens=job.max_new_tokens,
            eos_token_id=list(job.end_tokens) or -1,
            prefix_scope=job.scope,
            sampler=sampler,
        )

    def _note_reuse(self, request_id: str, tokens: int) -> None:
        progress, _ = self.active_requests.get(int(request_id), (None, 0))
        if progress is not None and not progress.sampler.has_begun:  # after a preemption, it finds its own tokens
            progress.cached_tokens = tokens

    @override
    def _collect_output(self, output: Any, ids: list[int], tokens: list[Any], finished: list[tuple[int, Any]]) -> None:
        request_id = int(output.request_id)
        progress, sent = self.active_requests.get(request_id, (None, 0))
        if progress is None:  # it has been cancelled
            return
        if output.generated_tokens and not sent:
            self.counts.note_first_token(progress.job, cached_tokens=progress.cached_tokens)
            ids.append(request_id)
            tokens.append(Started(progress.cached_tokens))
        self.counts.generated_tokens.inc(max(0, len(output.generated_tokens) - sent))
        logprobs = progress.sampler.logprobs[sent : len(output.generated_tokens)]
        ids += [request_id] * len(logprobs)
        tokens += logprobs
        super()._collect_output(output, ids, tokens, finished)
        if output.is_finished() and progress.sampler.failure is not None and finished[-1:] == [(request_id, None)]:
            finished[-1] = (request_id, _grammar_error(progress.sampler.failure))
