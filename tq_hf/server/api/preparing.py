"""From a checked request to an answer that is ready to run. It is slow, so it runs beside the event loop."""

import time
from collections.abc import Callable
from typing import Any

from ...host.config import longest_request
from ..jobs import Capacity, Job
from ..matching import Matchers
from ..sampling import Sampling, Spread
from . import fields, grammars
from .answers import Answer
from .dialects import END_THINK, HERMES, THINK, XML, Dialect
from .errors import Refusal, unsupported
from .gate import client_scope
from .grammars import Constraint
from .parsing import MarkerParser, Parser, TemplateParser
from .prompts import Prompter

_MARKERS = (THINK, END_THINK, HERMES.opening, HERMES.closing)


class Preparer:
    def __init__(
        self, engine: Any, capacity: Capacity, *, max_model_len: int | None, variables: dict[str, Any]
    ) -> None:
        self.engine, self.vocabulary = engine, capacity.vocabulary
        self.dialect = Dialect.of(engine.processor, engine.model_config, engine.modality)
        longest, limit = max_model_len or longest_request(engine.model_config), "the model takes"
        if capacity.pool_tokens is not None and capacity.pool_tokens < longest:
            longest, limit = capacity.pool_tokens, "the KV cache holds"
        self.prompter = Prompter(engine, self.dialect, variables, longest=longest, limit=limit)
        tokenizer = self.prompter.tokenizer
        self.matchers = Matchers(tokenizer, engine.generation_config)
        added = tokenizer.added_tokens_decoder
        self._special_tokens = frozenset(token for token, added_token in added.items() if added_token.special)
        self._markers = frozenset(token for token, added_token in added.items() if added_token.content in _MARKERS)

    def completions(self, request: fields.CompletionRequest) -> list[Answer]:
        """One for each prompt."""
        arrival, answers = time.time(), []
        constraint = None if request.response_format.type == "text" else grammars.of_format(request.response_format)
        enforced, new_parser = self._grammars(request, constraint), lambda: MarkerParser(None, {}, state="content")
        for prompt in request.prompts:
            if not isinstance(prompt, str):
                self._require_tokens("prompt", prompt)
            job = self._job(request, self.prompter.of_text(prompt), enforced, arrival=arrival)
            answers.append(self._answer(request, job, new_parser, self._special_tokens, continues_prompt=True))
        return answers

    def chat(self, request: fields.ChatRequest) -> Answer:
        arrival, dialect = time.time(), self.dialect
        shown = [] if request.tool_choice == "none" else request.tools
        if shown and not dialect.parses_calls:
            raise unsupported("tools", "it with this model, whose tool calls it cannot parse")
        tools = [tool.model_dump(exclude_defaults=True) for tool in shown]
        constraint = self._constraint(request, [tool.function for tool in shown])
        inputs, text = self.prompter.of_chat(request, tools)
        is_thinking, opening = text.rstrip().endswith(THINK), "" if constraint is None else constraint.opening
        if constraint is not None:  # a grammar has no place for reasoning
            inputs = self.prompter.continued(inputs, f"\n{END_THINK}\n\n" * is_thinking + opening)
            is_thinking = False
        self.prompter.require_room("messages", inputs["input_ids"].shape[1])
        job = self._job(request, inputs, self._grammars(request, constraint), arrival=arrival)
        markup = dialect.other_markup if constraint is None else None

        def new_parser() -> Parser:
            if markup is not None:
                return TemplateParser(markup, prompt=text, tools=tools)
            state = "reasoning" if is_thinking else "start" if dialect.thinks else "lead" if shown else "content"
            schemas = {tool.function.name: tool.function.parameters or {} for tool in shown}
            parser = MarkerParser(dialect.calls if shown else None, schemas, state=state)
            list(parser.feed(opening))
            return parser

        hidden = self._special_tokens - self._markers if markup is None else frozenset()
        answer = self._answer(request, job, new_parser, hidden, continues_prompt=bool(opening))
        answer.has_one_call_at_most = not request.parallel_tool_calls
        return answer

    def _constraint(self, request: fields.ChatRequest, functions: list[fields.Function]) -> Constraint | None:
        choice, has_format = request.tool_choice, request.response_format.type != "text"
        calls = None if self.dialect.calls is XML else self.dialect.calls  # grammars describe only calls in JSON
        if choice not in ("none", "auto"):
            functions = [tool for tool in functions if isinstance(choice, str) or tool.name == choice.function.name]
            if not functions:
                raise Refusal("tool_choice", "it asks for a function that `tools` does not have.")
            if calls is None:
                raise unsupported("tool_choice", "forcing a call with this model")
            return grammars.of_forced_call(calls, functions, self._spelling)
        if not functions or not (has_format or any(function.strict for function in functions)):
            return grammars.of_format(request.response_format) if has_format else None
        if calls is None:
            raise unsupported("tools", "strict tools, or tools beside a response format, with this model")
        return grammars.of_optional_calls(calls, functions, request.response_format, self._spelling)

    def _spelling(self, marker: str) -> str | None:
        try:
            return self.matchers.spelling(marker)
        except ValueError as error:
            raise Refusal("tools", f"it cannot be enforced: {error}") from None

    def _grammars(self, request: fields.Request, constraint: Constraint | None) -> list[str]:
        """The strictest that compiles, and any laxer one that can take over from it."""
        if constraint is None:
            return []
        if request.min_tokens or request.ignore_eos or request.generation_config.eos_token_id is not None:
            raise unsupported(constraint.field, "it beside min_tokens, ignore_eos or another eos_token_id")
        for place, grammar in enumerate(constraint.grammars):
            try:
                self.matchers.of(grammar)
                return constraint.grammars[place:]
            except ValueError as error:
                failure = error
        raise Refusal(constraint.field, f"it cannot be enforced: {failure}")

    def _job(self, request: fields.Request, inputs: dict[str, Any], enforced: list[str], *, arrival: float) -> Job:
        asked = request.generation_config
        ends = self.matchers.end_tokens if asked.eos_token_id is None else asked.eos_token_id
        ends = [*([] if request.ignore_eos else [ends] if isinstance(ends, int) else ends), *request.stop_token_ids]
        self._require_tokens("stop_token_ids", request.stop_token_ids)
        self._require_tokens("generation_config", [] if asked.eos_token_id is None else ends)
        room = self.prompter.longest - inputs["input_ids"].shape[1]
        limits = (request.max_completion_tokens, request.max_output_tokens, request.max_tokens, asked.max_new_tokens)
        return Job(
            inputs={
                name: value.numpy() if name.endswith(("_ids", "_mask")) else value for name, value in inputs.items()
            },
            sampling=self._sampling(request),
            grammar=next(iter(enforced), None),
            lax_grammar=next(iter(enforced[1:]), None),
            max_new_tokens=min(room, next(filter(None, limits), room)),
            end_tokens=tuple(token for token in ends if 0 <= token < self.vocabulary),
            scope=client_scope(salt=request.cache_salt),
            arrival=arrival,
        )

    def _sampling(self, request: fields.Request) -> Sampling:
        """A request's own fields come first, then its `generation_config`, then the model's."""
        sources = (request, request.generation_config, self.engine.generation_config)

        def setting(name: str, default: Any) -> Any:
            return next((value for source in sources if (value := getattr(source, name, None)) is not None), default)

        asks_to_sample = request.temperature or request.top_p is not None or request.min_p or (request.top_k or 0) > 0
        temperature = setting("temperature", 1.0) if asks_to_sample or setting("do_sample", False) else 0.0
        bias = {int(token): amount for token, amount in request.logit_bias.items()}
        self._require_tokens("logit_bias", list(bias))
        return Sampling(
            spread=Spread(temperature, setting("top_k", 0), setting("top_p", 1.0), setting("min_p", 0.0)),
            seed=request.seed,
            repetition_penalty=setting("repetition_penalty", 1.0),
            frequency_penalty=request.frequency_penalty,
            presence_penalty=request.presence_penalty,
            logit_bias=tuple(bias.items()),
            min_tokens=request.min_tokens,
            top_logprobs=request.wanted_logprobs,
        )

    def _require_tokens(self, field: str, tokens: list[Any]) -> None:
        if max(tokens, default=0) >= self.vocabulary:
            raise Refusal(field, f"it has the token {max(tokens)}, but ids go from 0 to {self.vocabulary - 1}.")

    def _answer(
        self,
        request: fields.Request,
        job: Job,
        new_parser: Callable[[], Parser],
        hidden: frozenset[int],
        *,
        continues_prompt: bool,
    ) -> Answer:
        tokenizer = self.prompter.tokenizer.backend_tokenizer
        return Answer(self.engine, job, new_parser, tokenizer, hidden, request.stop, continues_prompt)
