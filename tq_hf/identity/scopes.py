"""Which clients may share what is kept. A hit is faster than a miss, so sharing tells one what another has sent."""

import contextvars
import hashlib
import json

# Of the request being served. A program that calls the model itself is one client, and leaves it empty.
current_scope: contextvars.ContextVar[str] = contextvars.ContextVar("scope", default="")


def scope_of(*, token: str | None, salt: str | None, peer: str | None) -> str:
    """A digest, so that no client's token is kept or sent on."""
    return hashlib.sha256(json.dumps([token, salt, peer]).encode()).hexdigest()


def owner_of(model_digest: bytes, *, scope: str) -> bytes:
    """What is kept under one owner is never found under another."""
    return hashlib.sha256(model_digest + scope.encode()).digest()
