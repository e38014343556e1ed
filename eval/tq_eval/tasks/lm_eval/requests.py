"""The harness's three kinds of request, answered through each method's cache as its own `hf` model would."""

import copy
import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from lm_eval.models.utils import handle_stop_sequences, normalize_gen_kwargs, resolve_max_length
from lm_eval.models.utils_hf import stop_sequences_criteria
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from torch import Tensor

from ...inputs.errors import UserError, first_line
from ...running.models import Model
from ...running.prefill import Prefilled, prefilled
from ...running.together import feed_together

_SEVERAL_SEQUENCES = ("num_beams", "num_return_sequences")


def require_supported(task: str, request: Any) -> None:
    """Methods are compared on one greedy answer."""
    if request.repeats > 1:
        raise UserError(f"The task {task} repeats each request {request.repeats} times, which tq-eval does not do.")
    if request.request_type == "generate_until":
        options = normalize_gen_kwargs(request.args[1])
        if options["do_sample"]:
            raise UserError(f"The task {task} samples its answers, and tq-eval decodes greedily.")
        for name in _SEVERAL_SEQUENCES:
            if (options.get(name) or 1) > 1:
                raise UserError(f"The task {task} sets {name}, and tq-eval decodes one greedy answer.")


class Response(NamedTuple):
    value: Any  # as the harness expects it
    size: dict[str, Any]  # a sample's fields for what the cache held
    read_compressed: bool


@dataclass(frozen=True)
class Asker:
    model: Model
    seed: int
    add_bos_token: bool | None = None  # as in the harness: None leaves it to the tokenizer
    ratio: float | None = None

    def responses(self, request: Any, methods: list[str]) -> dict[str, Response]:
        if request.request_type == "loglikelihood_rolling":
            return self._rolling(request.args[0], methods)
        if request.request_type == "loglikelihood":
            context, continuation = request.args
            return self._continuation(context, continuation, methods)
        context, options = request.args
        return self._generate(context, options, methods)

    @functools.cached_property
    def _context(self) -> int:
        return resolve_max_length(self.model.config, self.model.tokenizer)

    @property
    def _start(self) -> int:
        """What an empty context stands on."""
        tokenizer = self.model.tokenizer
        return tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id

    def _encode(self, text: str, start: int | None) -> list[int]:
        """A text that begins with the start token gets no second one."""
        has_start = start is not None and text.startswith(self.model.tokenizer.decode(start))
        return self.model.encode(text, special=not has_start and self.add_bos_token is not False)

    def _generate(self, context: str, given: dict[str, Any], methods: list[str]) -> dict[str, Response]:
        network, tokenizer, options = self.model.network, self.model.tokenizer, dict(normalize_gen_kwargs(given))
        end = None if tokenizer.eos_token_id is None else tokenizer.decode(tokenizer.eos_token_id)
        until, most = handle_stop_sequences(options.pop("until"), eos=end), options.pop("max_gen_toks")
        if most >= self._context:
            raise UserError(f"This task asks for {most} new tokens, and the model's context is {self._context}.")
        encoded = self._encode(context, tokenizer.bos_token_id) or [self._start]
        prompt = torch.tensor([encoded[most - self._context :]], device=network.device)
        options.pop("temperature", None)
        options.setdefault("max_length", prompt.shape[1] + most)
        responses = {}
        for filled in prefilled(network, methods, self.seed, prompt, ratio=self.ratio):
            sizes = self._sizes(filled)
            try:
                rows = network.generate(
                    prompt,
                    attention_mask=torch.ones_like(prompt),
                    stopping_criteria=stop_sequences_criteria(tokenizer, until, prompt.shape[1], 1),
                    custom_generate=_greedy_loop(filled),
                    **options,
                )
            except ValueError as error:
                raise UserError(f"This task's generation options are refused: {first_line(error)}") from None
            for method, reading in filled.readings.items():
                tokens = rows[method][0, prompt.shape[1] :].tolist()
                text = self.model.decode(tokens)
                for stop in filter(None, until):
                    text = text.partition(stop)[0]
                has_read = reading.has_compressed() and len(tokens) > 1
                responses[method] = Response(text, {"bits": reading.bits(), **sizes[method]}, has_read)
        return responses

    def _sizes(self, filled: Prefilled) -> dict[str, dict[str, Any]]:
        return {method: reading.size() if self.ratio else {} for method, reading in filled.readings.items()}

    def _continuation(self, context: str, continuation: str, methods: list[str]) -> dict[str, Response]:
        """A context's tokens and its continuation's.

        As in the harness, trailing spaces belong to the continuation, and the two are tokenized as one.
        """
        if context:
            prefix = self._encode(context.rstrip(), self._start)
            tokens = self._encode(context + continuation, self._start)[len(prefix) :]
        else:
            prefix, tokens = [], self.model.encode(continuation, special=False)
            tokens = tokens[1:] if tokens[:1] == [self._start] else tokens
        if len(tokens) > self._context:
            raise UserError(f"A continuation has {len(tokens)} tokens, and the model's context is {self._context}.")
        return self._score((prefix or [self._start])[-(self._context + 1 - len(tokens)) :], tokens, methods)

    def _rolling(self, text: str, methods: list[str]) -> dict[str, Response]:
        overlapping = get_rolling_token_windows(self._encode(text, self._start), self._start, self._context, 1)
        parts = list(map(make_disjoint_window, overlapping)) or [([self._start], [])]
        windows = [self._score(context, tokens, methods) for context, tokens in parts]
        return {
            method: windows[0][method]._replace(value=sum(window[method].value[0] for window in windows))
            for method in methods
        }

    def _score(self, context: list[int], tokens: list[int], methods: list[str]) -> dict[str, Response]:
        """A token at a time, from the context's last one on: a single forward never reads a compressed token."""
        responses, prefill = {}, context[:-1] or context
        for filled in prefilled(self.model.network, methods, self.seed, torch.tensor([prefill]), ratio=self.ratio):
            (readings, logits), sizes, fed = filled, self._sizes(filled), context[len(prefill) :]
            totals, are_greedy = dict.fromkeys(readings, 0.0), dict.fromkeys(readings, True)
            for token in tokens:
                if fed:
                    logits = feed_together(readings, dict.fromkeys(readings, torch.tensor([fed])))
                for method in readings:
                    totals[method] += float(logits[method][0].log_softmax(0)[token])
                    are_greedy[method] &= int(logits[method].argmax()) == token
                fed = [token]
            for method, reading in readings.items():
                size = {"bits": reading.bits(), **sizes[method]}
                responses[method] = Response((totals[method], are_greedy[method]), size, reading.has_compressed())
        return responses


def _greedy_loop(filled: Prefilled) -> Any:
    """A decoding loop for `generate`, which gives it the rules from the task's options and the model's.

    The caches are filled.
    """

    def loop(model: Any, input_ids: Tensor, logits_processor: Any, stopping_criteria: Any, **model_kwargs: Any) -> Any:
        rows, logits = dict.fromkeys(filled.readings, input_ids), filled.logits
        criteria = {method: _with_fresh_state(stopping_criteria) for method in rows}
        while logits:
            going_on = {}
            for method, scores in logits.items():
                token = logits_processor(rows[method], scores.to(input_ids.device, copy=True)).argmax(1, keepdim=True)
                rows[method] = torch.cat([rows[method], token], 1)
                if not criteria[method](rows[method], None).all():
                    going_on[method] = token
            logits = feed_together(filled.readings, going_on)
        return rows

    return loop


def _with_fresh_state(criteria: Any) -> Any:
    """The harness's criteria remember in a list that a row has ended."""
    copies = type(criteria)(map(copy.copy, criteria))
    for criterion in copies:
        vars(criterion).update({name: list(value) for name, value in vars(criterion).items() if type(value) is list})
    return copies
