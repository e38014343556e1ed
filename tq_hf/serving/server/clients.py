"""Who sent the request that is being handled."""

import contextvars

from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Receive, Scope, Send

from ...identity.scopes import scope_of

_connection: contextvars.ContextVar[HTTPConnection] = contextvars.ContextVar("connection")


class NotingClients:
    """Middleware. transformers gives its handlers a request's body alone."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            _connection.set(HTTPConnection(scope))
        await self.app(scope, receive, send)


def client_scope(*, salt: str | None) -> str:
    """Tokens are not checked, and many clients send the same placeholder, so the peer's address counts too."""
    connection = _connection.get()
    peer = connection.client.host if connection.client else None
    return scope_of(token=connection.headers.get("authorization"), salt=salt, peer=peer)
