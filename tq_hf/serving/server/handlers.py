"""transformers' request handlers, with checked requests, stop strings and a clean end at the context."""

import contextvars
import json
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from jinja2 import TemplateError
from starlette.exceptions import HTTPException
from transformers.cli.serving.chat_completion import ChatCompletionHandler
from transformers.cli.serving.completion import CompletionHandler
from transformers.cli.serving.model_manager import EngineClient
from transformers.cli.serving.response import ResponseHandler
from transformers.cli.serving.utils import BaseHandler, _StreamError, prompt_length

from . import fields
from .clients import client_scope
from .loader import pool_limit
from .stopping import StopFilter, cut_at_stop

_MALFORMED = (TypeError, KeyError, AttributeError, IndexError, TemplateError)  # from reading a client's messages
_request_scope: contextvars.ContextVar[str] = contextvars.ContextVar("request scope")


class Engine(EngineClient):
    """Handlers read `max_new_tokens` back from the options that they pass, to tell "length" from "stop"."""

    pool_limit: int | None = None
    _has_asked = False

    async def ask_how_it_serves(self) -> None:
        if not self._has_asked:
            self.pool_limit = await self.submit(pool_limit)
            self.use_cb, self._has_asked = self.pool_limit is not None, True

    def _fit(self, inputs: Any, options: dict[str, Any]) -> None:
        tokens, longest = prompt_length(inputs), self.pool_limit
        if not tokens:
            raise ValueError("The prompt has no tokens.")
        if longest is not None and tokens >= longest:
            raise ValueError(
                f"The prompt has {tokens} tokens, but the KV cache holds at most {longest} for one request, prompt "
                "and answer."
            )
        limits = (longest, self.generation_state.context_length(self.model_config))
        room = [limit - tokens for limit in limits if limit is not None]
        options["max_new_tokens"] = min(filter(None, [options["max_new_tokens"], *room]), default=None)

    def generate_streaming(self, inputs: Any, options: dict[str, Any], response_parser: Any = None) -> Any:
        self._fit(inputs, options)
        stops = options.get("stop_strings")
        queue, streamer = super().generate_streaming(inputs, options | {"stop_strings": None}, response_parser)

        def on_stop() -> None:
            options["max_new_tokens"] = None
            streamer.cancel()

        if stops:
            streamer._queue = StopFilter(stops, queue.put_nowait, on_stop)
        return queue, streamer

    async def generate_non_streaming(self, inputs: Any, options: dict[str, Any]) -> Any:
        if not options.get("stop_strings"):
            self._fit(inputs, options)
            return await super().generate_non_streaming(inputs, options)
        queue, streamer = self.generate_streaming(inputs, options)
        pieces, tokens, put_token = [], [], streamer.put_token

        def noting(token: int) -> None:
            tokens.append(token)
            put_token(token)

        streamer.put_token = noting
        try:
            while (piece := await queue.get()) is not None:
                if isinstance(piece, _StreamError):
                    raise RuntimeError(piece.msg)
                pieces.append(piece)
        finally:
            streamer.cancel()
        return "".join(pieces), prompt_length(inputs), tokens


class _Checking(BaseHandler):
    kind: Any

    async def handle_request(self, body: dict[str, Any], request_id: str) -> Any:
        engine = self.model_manager.get_engine(body.get("model"))
        await engine.ask_how_it_serves()
        fields.require_valid(body, self.kind, is_batched=engine.use_cb)
        _request_scope.set(client_scope(salt=body.pop("cache_salt", None)))
        return await super().handle_request(body, request_id)

    async def run_in_thread(self, function: Any, *arguments: Any, **options: Any) -> Any:
        try:
            return await super().run_in_thread(function, *arguments, **options)
        except _MALFORMED as error:
            raise ValueError(f"The prompt cannot be read ({type(error).__name__}: {error}).") from error

    def _build_generation_kwargs(self, body: dict[str, Any], model_generation_config: Any) -> dict[str, Any]:
        options = super()._build_generation_kwargs(body, model_generation_config)
        if body.get("temperature") or (body.get("temperature") is None and body.get("top_p") is not None):
            options["do_sample"] = True
        if isinstance(options.get("stop_strings"), str):
            options["stop_strings"] = [options["stop_strings"]]
        options["prefix_scope"] = _request_scope.get()
        return options


class Chat(_Checking, ChatCompletionHandler):
    kind = fields.ChatRequest

    async def _non_streaming(self, request_id: str, engine: Any, inputs: Any, options: Any, tools: Any = None) -> Any:
        """For a model with a response template, the message is parsed from the tokens, which hold the stop string."""
        response = await super()._non_streaming(request_id, engine, inputs, options, tools=tools)
        if not options.get("stop_strings"):
            return response
        completion = json.loads(response.body)
        message = completion["choices"][0]["message"]
        for part in {"content", "reasoning_content"} & message.keys():
            message[part] = cut_at_stop(message[part], options["stop_strings"])
        return JSONResponse(completion)


class Completion(_Checking, CompletionHandler):
    kind = fields.CompletionRequest


class Response(_Checking, ResponseHandler):
    kind = fields.ResponseRequest

    def _normalize_input(self, body: dict[str, Any]) -> Any:
        try:
            return super()._normalize_input(body)
        except _MALFORMED as error:
            raise fields.FieldError("input", f"it cannot be read ({type(error).__name__}: {error}).") from error


def refuse_as_openai_does(app: FastAPI) -> None:
    async def refuse(request: Request, error: Exception) -> JSONResponse:
        status, message = 400, str(error)
        if isinstance(error, RequestValidationError):
            message = f"The body must be a JSON object: {error.errors()[0]['msg']}."
        elif isinstance(error, HTTPException):
            status, message = 400 if error.status_code == 422 else error.status_code, str(error.detail)
        message = message.encode(errors="backslashreplace").decode()  # it may quote a client's broken text
        described = {"message": message, "type": "invalid_request_error", "param": getattr(error, "field", None)}
        return JSONResponse({"error": described | {"code": None}}, status)

    for kind in (ValueError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, refuse)
