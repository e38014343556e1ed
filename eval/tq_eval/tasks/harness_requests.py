"""The harness's three kinds of request, answered through each method's cache."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..errors import UserError
from ..footprint import bits_per_value, has_compressed
from ..models import Model, next_logits
from ..prefill import prefilled
from .answering import Stopping, answers

_NEW_TOKENS = 256  # the harness's default


class Response(NamedTuple):
    value: Any  # as the harness expects it
    bits: float
    read_compressed: bool


@dataclass(frozen=True)
class Asker:
    model: Model
    seed: int
    has_special_tokens: bool  # as a chat template's text does

    def responses(self, request: Any, methods: list[str]) -> dict[str, Response]:
        if request.request_type == "loglikelihood_rolling":
            return self._rolling(request.args[0], methods)
        if request.request_type == "loglikelihood":
            context, continuation = request.args
            return self._continuation(context, continuation, methods)
        context, options = request.args
        return self._generate(context, options, methods)

    def _encode(self, text: str) -> list[int]:
        return self.model.encode(text, special=not self.has_special_tokens)

    def _start(self) -> list[int]:
        """What an empty context stands on."""
        return self.model.encode("") or [self.model.tokenizer.eos_token_id]

    def _generate(self, context: str, options: dict[str, Any], methods: list[str]) -> dict[str, Response]:
        until, most = options.get("until") or [], options.get("max_gen_toks", _NEW_TOKENS)
        until = [until] if isinstance(until, str) else list(filter(None, until))
        if most >= self.model.context:
            raise UserError(f"This task asks for {most} new tokens, and the model's context is {self.model.context}.")

        def cut(text: str) -> str:
            for end in until:
                text = text.partition(end)[0]
            return text

        prompt = (self._encode(context) or self._start())[-(self.model.context - most) :]
        stopping = Stopping(most, self.model.end_tokens, is_finished=lambda text: cut(text) != text)
        return {
            answer.method: Response(cut(answer.text), answer.bits, answer.read_compressed)
            for answer in answers(self.model, methods, self.seed, prompt, stopping)
        }

    def _continuation(self, context: str, continuation: str, methods: list[str]) -> dict[str, Response]:
        """As in the harness, trailing spaces belong to the continuation, and the two are tokenized as one."""
        prefix = self._encode(context.rstrip())
        tokens = self._encode(context + continuation)[len(prefix) :]
        if len(tokens) >= self.model.context:
            raise UserError(
                f"A continuation has {len(tokens)} tokens, and the model's context is {self.model.context}."
            )
        return self._score((prefix or self._start())[-(self.model.context + 1 - len(tokens)) :], tokens, methods)

    def _rolling(self, text: str, methods: list[str]) -> dict[str, Response]:
        tokens, size = self._start() + self.model.encode(text, special=False), self.model.context
        starts = range(0, max(1, len(tokens) - 1), size)
        windows = [self._score([tokens[at]], tokens[at + 1 : at + 1 + size], methods) for at in starts]
        return {
            method: Response(
                value=sum(window[method].value[0] for window in windows),
                bits=windows[0][method].bits,
                read_compressed=windows[0][method].read_compressed,
            )
            for method in methods
        }

    def _score(self, context: list[int], tokens: list[int], methods: list[str]) -> dict[str, Response]:
        """A token at a time, from the context's last one on: a single forward never reads a compressed token."""
        network, responses = self.model.network, {}
        prefill = context[:-1] or context
        for method, cache, logits in prefilled(network, methods, self.seed, torch.tensor([prefill])):
            total, is_greedy, fed = 0.0, True, context[len(prefill) :]
            for token in tokens:
                if fed:
                    logits = next_logits(network, torch.tensor([fed]), cache)
                total += float(logits[0].log_softmax(0)[token])
                is_greedy, fed = is_greedy and int(logits.argmax()) == token, [token]
            responses[method] = Response(
                (total, is_greedy), bits_per_value(network, cache), has_compressed(cache, network)
            )
        return responses
