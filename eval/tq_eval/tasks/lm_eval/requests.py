"""The harness's three kinds of request, answered through each method's cache as its own `hf` model would."""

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
from ...running.prefill import prefilled
from ...running.reading import Reading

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
    bits: float
    read_compressed: bool


@dataclass(frozen=True)
class Asker:
    model: Model
    seed: int
    add_bos_token: bool | None = None  # as in the harness: None leaves it to the tokenizer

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
        for method, reading, logits in prefilled(network, methods, self.seed, prompt):
            try:
                tokens = network.generate(
                    prompt,
                    attention_mask=torch.ones_like(prompt),
                    stopping_criteria=stop_sequences_criteria(tokenizer, until, prompt.shape[1], 1),
                    custom_generate=_greedy_loop(reading, logits),
                    **options,
                )[0, prompt.shape[1] :].tolist()
            except ValueError as error:
                raise UserError(f"This task's generation options are refused: {first_line(error)}") from None
            text = self.model.decode(tokens)
            for stop in filter(None, until):
                text = text.partition(stop)[0]
            has_read = reading.has_compressed() and len(tokens) > 1
            responses[method] = Response(text, reading.bits(), has_read)
        return responses

    def _continuation(self, context: str, continuation: str, methods: list[str]) -> dict[str, Response]:
        """As in the harness, trailing spaces belong to the continuation, and the two are tokenized as one."""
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
        network, responses = self.model.network, {}
        prefill = context[:-1] or context
        for method, reading, logits in prefilled(network, methods, self.seed, torch.tensor([prefill])):
            total, is_greedy, fed = 0.0, True, context[len(prefill) :]
            for token in tokens:
                if fed:
                    logits = reading.feed(torch.tensor([fed]))
                total += float(logits[0].log_softmax(0)[token])
                is_greedy, fed = is_greedy and int(logits.argmax()) == token, [token]
            responses[method] = Response((total, is_greedy), reading.bits(), reading.has_compressed())
        return responses


def _greedy_loop(reading: Reading, first_logits: Tensor) -> Any:
    """For `generate`, which gives it the rules from the task's options and the model's. The cache is already filled."""

    def loop(model: Any, input_ids: Tensor, logits_processor: Any, stopping_criteria: Any, **model_kwargs: Any) -> Any:
        logits = first_logits
        while True:
            token = logits_processor(input_ids, logits.to(input_ids.device, copy=True)).argmax(1, keepdim=True)
            input_ids = torch.cat([input_ids, token], 1)
            if stopping_criteria(input_ids, None).all():
                return input_ids
            logits = reading.feed(token)

    return loop
