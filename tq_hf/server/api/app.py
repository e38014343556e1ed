"""The application. It has these routes and no others, whatever transformers' own server has."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

from fastapi import FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from transformers.cli.serving.utils import CancelOnDisconnect, EventStream, RequestIdMiddleware, request_logger

from . import fields, responses_input
from .answers import Answer
from .completions import ChatReply, TextReply
from .errors import Refusal, json_response, refuse_as_openai_does
from .gate import Gate
from .preparing import Preparer
from .responses import ResponseReply

Prepared = tuple[fields.Request, list[Answer], TextReply | ResponseReply]


def build_app(server: Any, models: Any, *, keys: Sequence[str]) -> FastAPI:
    """The web application. `server` has the flags of `transformers serve`."""
    engine, name = models.get_engine(None), server.force_model
    capacity = asyncio.run(engine._send_request("capacity", ()))  # it fails unless the model's process has our runner
    max_model_len, variables = server.generation_state.max_model_len, server.chat_template_kwargs
    preparer = Preparer(engine, capacity, max_model_len=max_model_len, variables=variables)

    def chat(body: dict[str, Any]) -> Prepared:
        request = fields.parsed(body, fields.ChatRequest)
        answers = preparer.chat(request).repeated(request.n)
        return request, answers, ChatReply(*answers, model=name, includes_usage=request.stream_options.include_usage)

    def completion(body: dict[str, Any]) -> Prepared:
        request = fields.parsed(body, fields.CompletionRequest)
        answers = [answer for first in preparer.completions(request) for answer in first.repeated(request.n)]
        return request, answers, TextReply(*answers, model=name, includes_usage=request.stream_options.include_usage)

    def response(body: dict[str, Any]) -> Prepared:
        try:
            answer = preparer.chat(request := responses_input.chat_request(body))
        except Refusal as refusal:
            raise (refusal if refusal.field in body else responses_input.renamed(refusal)) from None
        return request, [answer], ResponseReply(answer, body, model=name)

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        yield
        models.shutdown()

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    for path, prepare in {"chat/completions": chat, "completions": completion, "responses": response}.items():
        app.post(f"/v1/{path}")(_endpoint(models, prepare))

    @app.get("/v1/models")
    def list_models() -> Response:
        return json_response({"object": "list", "data": models.list_models()})

    @app.get("/health")
    def health() -> Response:
        if models.is_dead:
            return json_response({"status": "unhealthy", "reason": "engine_dead"}, 503)
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(await engine._send_request("metrics", ()), media_type=CONTENT_TYPE_LATEST)

    refuse_as_openai_does(app)
    app.add_middleware(Gate, keys=keys)  # first, and so within CORS, whose first request has no key
    if server.enable_cors:
        everything = ["*"]
        options = {"allow_origins": everything, "allow_methods": everything, "allow_headers": everything}
        app.add_middleware(CORSMiddleware, allow_credentials=True, **options)  # type: ignore[arg-type]
    app.add_middleware(RequestIdMiddleware)
    app.add_middleware(CancelOnDisconnect)
    return app


def _endpoint(models: Any, prepare: Callable[[dict[str, Any]], Prepared]) -> Callable[..., Any]:
    async def handle(connection: Request, body: dict[str, Any]) -> Response:
        models.get_engine(body.get("model"))  # it refuses another model
        request, answers, reply = await asyncio.to_thread(prepare, body)
        job, request_id = answers[0].job, connection.state.request_id
        request_logger.info(f"Request {request_id}: {len(job.prompt)} prompt tokens, {job.sampling}")
        if request.stream:
            return EventStream(reply.events(), media_type="text/event-stream")
        return json_response(await reply.whole())

    return handle
