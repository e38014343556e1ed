"""The operations as torch operators, which is how a compiled graph holds them.

Each function here has the signature of the plain one, less the spans. The dispatcher would double a short step's time,
so `append` and `attend` are only for a graph, and `pack` and `read` call the plain one outside a graph.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import operations
from .backend import Backend
from .calls import Attention, Observed
from .plan import plan_from_text
from .pool import Codebook, Pool
from .selection import select_backend
from .store import Count, Policy, Rows, Store
from .torch_private import mark_static_address

_LIBRARY = torch.library.Library("tq_hf", "DEF")
_STORE = "[] state, Tensor constants, Tensor entries, str plan, int[] policy, str backend"
_static_stores: weakref.WeakValueDictionary[tuple[int, ...], Store] = weakref.WeakValueDictionary()


def _flattened(backend: Backend, store: Store) -> tuple[Any, ...]:
    codebook, state = store.pool.codebook, [store.pool.pages, *store.rows]
    return state, codebook.constants, codebook.entries, store.plan.text, list(store.policy), backend.name


def mark_static(store: Store) -> None:
    """Graphs then work on this store in place, and their operators find the calls that it has prepared."""
    codebook, state = store.pool.codebook, [store.pool.pages, *store.rows]
    for tensor in (*state, codebook.constants, codebook.entries):
        mark_static_address(tensor)
    if store.device.type != "meta":
        _static_stores[tuple(map(Tensor.data_ptr, state))] = store


def _register(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any], *tags: torch.Tag) -> None:
    def implementation(
        state: list[Tensor], constants: Tensor, entries: Tensor, plan: str, policy: list[int], backend: str, *rest: Any
    ) -> Any:
        store = _static_stores.get(tuple(map(Tensor.data_ptr, state)))
        if store is None:
            pages, *rows = state
            store = Store(Pool(Codebook(plan_from_text(plan), constants, entries), pages), Rows(*rows), Policy(*policy))
        return run(select_backend(backend, store.device), store, *rest)

    def shapes(
        state: list[Tensor], constants: Any, entries: Any, plan: Any, policy: Any, backend: Any, *rest: Any
    ) -> Any:
        return fake(Rows(*state[1:]), *rest)

    _LIBRARY.define(name + schema, tags=tags)
    _LIBRARY.impl(name, implementation, "CompositeExplicitAutograd")
    torch.library.register_fake(f"tq_hf::{name}", shapes, lib=_LIBRARY)


def require_room(held: int, tokens: int, max_length: int) -> None:
    if held + tokens > max_length:
        raise ValueError(
            f"This cache was made with max_cache_len={max_length} and holds {held} tokens, so it has no room for "
            f"{tokens} more. Raise max_cache_len to cover the prompt and the answer, or call reset()."
        )


def _append(backend: Backend, store: Store, keys: Tensor, values: Tensor) -> None:
    if store.device.type == "cpu" and store.row_count:  # where looking costs no wait
        require_room(int(store.rows.counts.numpy()[0, Count.LENGTH]), keys.shape[2], store.policy.max_length)
    operations.append(backend, store, keys, values)


def append(backend: Backend, store: Store, keys: Tensor, values: Tensor) -> None:
    torch.ops.tq_hf.append(*_flattened(backend, store), keys, values)


def _pack(backend: Backend, store: Store, *observed: Any) -> None:
    operations.pack(backend, store, Observed(*observed))


def pack(backend: Backend, store: Store, observed: Observed) -> None:
    if not torch.compiler.is_compiling():
        return operations.pack(backend, store, observed)
    operator = torch.ops.tq_hf.pack if backend.is_compiled else torch.ops.tq_hf.pack_on_host
    operator(*_flattened(backend, store), *observed)


def _attend(backend: Backend, store: Store, query: Tensor, *attention: Any) -> Tensor:
    return operations.attend(backend, store, query, Attention(*attention))


def _attend_fake(rows: Rows, query: Tensor, *rest: Any) -> Tensor:
    return query.new_empty((*query.shape[:3], rows.exact.shape[3] - query.shape[3]))


def attend(backend: Backend, store: Store, query: Tensor, attention: Attention) -> Tensor:
    return torch.ops.tq_hf.attend(*_flattened(backend, store), query, *attention[:-1])  # a graph knows no lengths


def _read_fake(rows: Rows, side: int, start: int, stop: int) -> Tensor:
    count, _, heads, channels = rows.exact.shape
    key_dim = rows.query_squares.shape[2]
    return rows.exact.new_empty((count, heads, stop - start, channels - key_dim if side else key_dim))


def read(backend: Backend, store: Store, side: int, start: int, stop: int) -> Tensor:
    if not torch.compiler.is_compiling():
        return operations.read(backend, store, side, start, stop)
    return torch.ops.tq_hf.read(*_flattened(backend, store), side, start, stop)


_PACK = f"(Tensor(a!){_STORE}, Tensor? query, float scale, Tensor? real, SymInt real_start, Tensor[] after) -> ()"
_ATTENTION = "float scale, Tensor? mask, SymInt mask_start, bool causal, SymInt lookback, float softcap, Tensor? sinks"
_register("append", f"(Tensor(a!){_STORE}, Tensor keys, Tensor values) -> ()", _append, lambda *_: None)
_register("pack", _PACK, _pack, lambda *_: None)
_register("pack_on_host", _PACK, _pack, lambda *_: None, torch.Tag.cudagraph_unsafe)  # it waits for the device
_register("attend", f"(Tensor{_STORE}, Tensor query, {_ATTENTION}) -> Tensor", _attend, _attend_fake)
_register("read", f"(Tensor{_STORE}, int side, SymInt start, SymInt stop) -> Tensor", operations.read, _read_fake)
