"""What every request passes first: its key, and the size of its body."""

import asyncio
import contextvars
import hashlib
import hmac
from collections.abc import Sequence

import numpy as np
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...identity.scopes import scope_of
from .errors import Refusal, error_response

MOST_BYTES, MOST_DEPTH, MOST_VALUES = 32 << 20, 64, 2_000_000
_PATHS_WITHOUT_A_KEY = ("/health",)
_client: contextvars.ContextVar[tuple[str, str | None]] = contextvars.ContextVar("token and peer")


def client_scope(*, salt: str | None) -> str:
    token, peer = _client.get()
    return scope_of(token=token, salt=salt, peer=peer)


class Gate:
    """ASGI middleware."""

    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self.app, self._key_digests = app, list(map(_digest, keys))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        connection = HTTPConnection(scope)
        try:
            self._admit(connection)
            body = await _read_body(connection, receive)
            if body.count(b"[") + body.count(b"{") > MOST_DEPTH or len(body) > MOST_VALUES:
                await asyncio.to_thread(_require_modest, body)
        except Refusal as refusal:
            return await error_response(refusal)(scope, receive, send)
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        await self.app(scope, receive_again, send)

    def _admit(self, connection: HTTPConnection) -> None:
        scheme, _, token = connection.headers.get("authorization", "").partition(" ")
        token, path = token.strip(), connection.scope["path"].rstrip("/")
        if self._key_digests and path not in _PATHS_WITHOUT_A_KEY:
            matches = [hmac.compare_digest(_digest(token), digest) for digest in self._key_digests]
            if not any(matches) or scheme.lower() != "bearer":
                problem = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
                raise Refusal(None, problem, code="invalid_api_key", status=401)
        # Where tokens are not checked, many clients send the same placeholder, so the peer's address counts too.
        peer = connection.client.host if connection.client and not self._key_digests else None
        _client.set((token or scheme, peer))


def _digest(key: str) -> bytes:
    """A key's digest. All have one length, so comparing two shows nothing of either."""
    return hashlib.sha256(key.encode()).digest()


async def _read_body(connection: HTTPConnection, receive: Receive) -> bytes:
    parts, size, has_more = [], 0, True
    declared = int(connection.headers.get("content-length", 0))
    while has_more and max(size, declared) <= MOST_BYTES:
        message = await receive()
        parts.append(message.get("body", b""))
        size, has_more = size + len(parts[-1]), message.get("more_body", False)
    if max(size, declared) > MOST_BYTES:
        raise Refusal(
            None, f"The body is over the limit of {MOST_BYTES:,} bytes.", code="request_too_large", status=413
        )
    return b"".join(parts)


def _require_modest(body: bytes) -> None:
    """Refuse a deeply nested or crowded body. Parsing one that is all brackets would take seconds and gigabytes."""
    marks = body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_MARKS)
    codes = np.frombuffer(marks, np.uint8)
    outside_strings = codes[~np.logical_xor.accumulate(codes == ord('"')) & (codes != ord('"'))]
    if len(outside_strings) > MOST_VALUES:
        problem = f"The body is over the limit of {MOST_VALUES:,} commas and brackets."
        raise Refusal(None, problem, code="request_too_large", status=413)
    opens, closes = (np.isin(outside_strings, list(brackets)).cumsum() for brackets in (b"[{", b"]}"))
    if (opens - closes).max(initial=0) > MOST_DEPTH:
        raise Refusal(None, f"The body's depth is over the limit of {MOST_DEPTH} levels.")


_NOT_MARKS = bytes(set(range(256)) - set(b'",[]{}'))
