"""Errors in OpenAI's shape."""

import json
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response
from transformers.cli.serving.utils import EngineDeadError, ModelNotServedError


class Refusal(ValueError):
    """A client's mistake."""

    def __init__(self, field: str | None, problem: str, *, code: str | None = None, status: int = 400) -> None:
        super().__init__(problem if field is None else f"`{field}`: {problem}")
        self.field, self.code, self.status = field, code, status


def unsupported(field: str, what: str = "it") -> Refusal:
    return Refusal(field, f"this server does not support {what}. Leave it out.", code="unsupported_parameter")


def json_response(body: Any, status: int = 200) -> Response:
    """A JSON response in ASCII, since it may quote a client's broken text."""
    return Response(json.dumps(body), status, media_type="application/json")


def described(error: Exception) -> tuple[int, dict[str, Any]]:
    """An error's HTTP status, and the body's `error`."""
    status, message, field, code = 500, str(error), None, None
    if isinstance(error, Refusal):
        status, field, code = error.status, error.field, error.code
    elif isinstance(error, ModelNotServedError):
        status, field, code = 404, "model", "model_not_found"
    elif isinstance(error, RequestValidationError):
        status, message = 400, f"The body must be a JSON object: {error.errors()[0]['msg']}."
    elif isinstance(error, HTTPException):
        status, message = 400 if error.status_code == 422 else error.status_code, str(error.detail)
    elif isinstance(error, ValueError | EngineDeadError):
        status = 400 if isinstance(error, ValueError) else 503
    kind = "invalid_request_error" if status < 500 else "server_error"
    return status, {"message": message, "type": kind, "param": field, "code": code}


def error_response(error: Exception) -> Response:
    status, body = described(error)
    return json_response({"error": body}, status)


def refuse_as_openai_does(app: FastAPI) -> None:
    async def refuse(request: Request, error: Exception) -> Response:
        return error_response(error)

    for kind in (ValueError, RuntimeError, EngineDeadError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, refuse)
