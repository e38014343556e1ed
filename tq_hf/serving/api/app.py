"""transformers' application, behind our gate and with our three endpoints for text."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

from fastapi import FastAPI
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.middleware import Middleware
from starlette.responses import Response
from transformers.cli.serving.server import build_server
from transformers.cli.serving.systemone import SystemOneHandler
from transformers.cli.serving.transcription import TranscriptionHandler
from transformers.cli.serving.utils import EventStream, request_logger

from . import fields, responses_input
from .answers import Answer
from .completions import ChatReply, TextReply
from .errors import Refusal, json_response, refuse_as_openai_does
from .gate import Gate
from .preparing import Preparer
from .responses import ResponseReply

Prepared = tuple[fields.Request, Answer, TextReply | ResponseReply]


class _Endpoint:
    def __init__(self, models: Any, prepare: Callable[[dict[str, Any]], Prepared]) -> None:
        self.models, self.prepare = models, prepare

    async def handle_request(self, body: dict[str, Any], request_id: str) -> Response:
        self.models.get_engine(body.get("model"))  # it refuses another model
        request, answer, reply = await asyncio.to_thread(self.prepare, body)
        request_logger.info(f"Request {request_id}: {len(answer.job.prompt)} prompt tokens, {answer.job.sampling}")
        if request.stream:
            return EventStream(reply.events(), media_type="text/event-stream")
        return json_response(await reply.whole())


def build_app(server: Any, models: Any, *, keys: Sequence[str]) -> FastAPI:
    """`server` has the flags of `transformers serve`."""
    engine, name = models.get_engine(None), server.force_model
    capacity = asyncio.run(engine._send_request("capacity", ()))  # it fails unless the model's process has our runner
    max_model_len, variables = server.generation_state.max_model_len, server.chat_template_kwargs
    preparer = Preparer(engine, capacity, max_model_len=max_model_len, variables=variables)

    def chat(body: dict[str, Any]) -> Prepared:
        answer = preparer.chat(request := fields.parsed(body, fields.ChatRequest))
        return request, answer, ChatReply(answer, model=name, includes_usage=request.stream_options.include_usage)

    def completion(body: dict[str, Any]) -> Prepared:
        answer = preparer.completion(request := fields.parsed(body, fields.CompletionRequest))
        return request, answer, TextReply(answer, model=name, includes_usage=request.stream_options.include_usage)

    def response(body: dict[str, Any]) -> Prepared:
        try:
            answer = preparer.chat(request := responses_input.chat_request(body))
        except Refusal as refusal:
            raise (refusal if refusal.field in body else responses_input.renamed(refusal)) from None
        return request, answer, ResponseReply(answer, body, model=name)

    app = build_server(
        models,
        _Endpoint(models, chat),
        completion_handler=_Endpoint(models, completion),
        response_handler=_Endpoint(models, response),
        transcription_handler=TranscriptionHandler(models),
        systemone_handler=SystemOneHandler(
            model_manager=models,
            generation_state=server.generation_state,
            chat_template_kwargs=variables,
            decision_config=server.decision_config,
        ),
        enable_cors=server.enable_cors,
    )

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(await engine._send_request("metrics", ()), media_type=CONTENT_TYPE_LATEST)

    refuse_as_openai_does(app)
    app.user_middleware.append(Middleware(Gate, keys=keys))  # within CORS, whose first request has no key
    return app
