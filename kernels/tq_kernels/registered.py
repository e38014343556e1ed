"""The operations as torch operators, which is how a compiled graph holds them.

Each function here has the signature of the plain one, and calls that directly outside a graph: the dispatcher
would double a short step's time.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import operations, reading
from .backend import Backend
from .calls import Attention, Observed, Spans
from .plan import plan_from_text
from .pool import Codebook, Pool
from .selection import select_backend
from .store import Count, Policy, Rows, Store

_LIBRARY = torch.library.Library("tq_hf", "DEF")
_STORE = "[] state, Tensor constants, Tensor entries, str plan, int[] policy, str backend"
_SPANS = "int[] span_rows, int[] span_tokens"


def _flattened(backend: Backend, store: Store) -> tuple[Any, ...]:
    codebook, state = store.pool.codebook, [store.pool.pages, *store.rows]
    return state, codebook.constants, codebook.entries, store.plan.text, list(store.policy), backend.name


def _register(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> None:
    """As `name`, and as `name_on_host` for calls that wait for the device, which a CUDA graph must leave out."""

    def implementation(
        state: list[Tensor], constants: Tensor, entries: Tensor, plan: str, policy: list[int], backend: str, *rest: Any
    ) -> Any:
        pages, *rows = state
        store = Store(Pool(Codebook(plan_from_text(plan), constants, entries), pages), Rows(*rows), Policy(*policy))
        return run(select_backend(backend, store.device), store, *rest)

    def shapes(
        state: list[Tensor], constants: Any, entries: Any, plan: Any, policy: Any, backend: Any, *rest: Any
    ) -> Any:
        return fake(Rows(*state[1:]), *rest)

    for own_name, tags in ((name, ()), (f"{name}_on_host", (torch.Tag.cudagraph_unsafe,))):
        _LIBRARY.define(own_name + schema, tags=tags)
        _LIBRARY.impl(own_name, implementation, "CompositeExplicitAutograd")
        torch.library.register_fake(f"tq_hf::{own_name}", shapes, lib=_LIBRARY)


def _listed(spans: Spans | None) -> tuple[list[int], list[int]]:
    return (spans.rows, spans.tokens) if spans else ([], [])


def _spans(rows: list[int], tokens: list[int], store: Store) -> Spans | None:
    return Spans(rows, tokens, store.device) if rows else None


def require_room(store: Store, tokens: int) -> None:
    """Raise if some row cannot take this many more. It waits for the device."""
    counts, limit = store.rows.counts.tolist(), store.policy.max_length
    held = max((own[Count.LENGTH] for own in counts), default=0)
    if held + tokens > limit or any(own[Count.OVERFLOWED] for own in counts):
        raise ValueError(
            f"This cache was made with max_cache_len={limit} and holds {held} tokens, so it has no room for "
            f"{tokens} more. Raise max_cache_len to cover the prompt and the answer, or call reset()."
        )


def _append(backend: Backend, store: Store, keys: Tensor, values: Tensor, rows: list[int], tokens: list[int]) -> None:
    if store.device.type == "cpu" and not rows:
        require_room(store, keys.shape[2])
    operations.append(backend, store, keys, values, _spans(rows, tokens, store))


def append(backend: Backend, store: Store, keys: Tensor, values: Tensor, spans: Spans | None = None) -> None:
    if not torch.compiler.is_compiling():
        return operations.append(backend, store, keys, values, spans)
    operator = torch.ops.tq_hf.append if backend.fuses(store) and spans is None else torch.ops.tq_hf.append_on_host
    operator(*_flattened(backend, store), keys, values, *_listed(spans))


def _pack(backend: Backend, store: Store, rows: list[int], tokens: list[int], *observed: Any) -> None:
    operations.pack(backend, store, Observed(*observed), _spans(rows, tokens, store))


def pack(backend: Backend, store: Store, observed: Observed, spans: Spans | None = None) -> None:
    if not torch.compiler.is_compiling():
        return operations.pack(backend, store, observed, spans)
    operator = torch.ops.tq_hf.pack if backend.fuses(store) and spans is None else torch.ops.tq_hf.pack_on_host
    operator(*_flattened(backend, store), *_listed(spans), *observed)


def _attend(
    backend: Backend, store: Store, query: Tensor, rows: list[int], tokens: list[int], *attention: Any
) -> Tensor:
    return operations.attend(backend, store, query, Attention(*attention), _spans(rows, tokens, store))


def _attend_fake(rows: Rows, query: Tensor, *rest: Any) -> Tensor:
    return query.new_empty((*query.shape[:3], rows.exact.shape[3] - query.shape[3]))


def attend(backend: Backend, store: Store, query: Tensor, attention: Attention, spans: Spans | None = None) -> Tensor:
    if not torch.compiler.is_compiling():
        return operations.attend(backend, store, query, attention, spans)
    on_device = backend.fuses(store) and spans is None and not operations.is_long(store, query)
    operator = torch.ops.tq_hf.attend if on_device else torch.ops.tq_hf.attend_on_host
    return operator(*_flattened(backend, store), query, *_listed(spans), *attention)


def _read_fake(rows: Rows, side: int, start: int, stop: int) -> Tensor:
    count, _, heads, channels = rows.exact.shape
    key_dim = rows.query_squares.shape[2]
    return rows.exact.new_empty((count, heads, stop - start, channels - key_dim if side else key_dim))


def read(backend: Backend, store: Store, side: int, start: int, stop: int) -> Tensor:
    if not torch.compiler.is_compiling():
        return reading.read(backend, store, side, start, stop)
    return torch.ops.tq_hf.read_on_host(*_flattened(backend, store), side, start, stop)


_OBSERVED = "Tensor? query, float scale, Tensor? real, SymInt real_start"
_ATTENTION = "float scale, Tensor? mask, SymInt mask_start, bool causal, SymInt lookback, float softcap, Tensor? sinks"
_register("append", f"(Tensor(a!){_STORE}, Tensor keys, Tensor values, {_SPANS}) -> ()", _append, lambda *_: None)
_register("pack", f"(Tensor(a!){_STORE}, {_SPANS}, {_OBSERVED}) -> ()", _pack, lambda *_: None)
_register("attend", f"(Tensor{_STORE}, Tensor query, {_SPANS}, {_ATTENTION}) -> Tensor", _attend, _attend_fake)
_register("read", f"(Tensor{_STORE}, int side, SymInt start, SymInt stop) -> Tensor", reading.read, _read_fake)
