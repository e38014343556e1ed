"""The operations on a store. Each checks its arguments, since the kernels check nothing.

A decode step has the same form as the one before it, so it skips the checks and the planning.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from . import self_check
from .backend import FEWEST_FUSED_TOKENS, Appender, Attender, Backend, Packer
from .calls import Attention, Observed, Part, Spans, most_pages
from .decoded_attention import attend_decoded
from .format import PAGE, page_count
from .store import EXACT_DTYPES, UNLIMITED, Count, Store
from .tensors import has_unit_stride, plain_tensors, with_unit_stride


def append(backend: Backend, store: Store, keys: Tensor, values: Tensor, spans: Spans | None = None) -> None:
    """Add new tokens to their rows' tails. A row without room for them takes none, and is marked as overflowed."""
    if keys.dtype != store.dtype or values.dtype != store.dtype:
        _check_tokens("keys", keys, store, store.key_dim, spans)
        keys, values = keys.to(store.dtype), values.to(store.dtype)
    spans_form = None if spans is None else _spans_form(spans, store)
    form = (backend, spans_form, keys.shape, keys.stride(), keys.device, values.shape, values.stride(), values.device)
    latest_form, run = store.latest_append
    if form != latest_form:
        run = _appender(backend, store, keys, values, spans)
        store.latest_append = (form, run)
    run(store, keys, values, spans)


def _spans_form(spans: Spans | None, store: Store) -> tuple[Any, ...] | None:
    if spans is None:
        return None
    if spans.last_row >= store.row_count:
        raise ValueError(f"The spans name row {spans.last_row}, but the store has {store.row_count} rows.")
    return spans.form


def _appender(backend: Backend, store: Store, keys: Tensor, values: Tensor, spans: Spans | None) -> Appender:
    _check_tokens("keys", keys, store, store.key_dim, spans)
    if keys.shape[1] != store.heads or values.shape != (*keys.shape[:3], store.value_dim):
        raise ValueError(
            f"This store has {store.heads} heads of {store.key_dim} and {store.value_dim} channels, "
            f"but the keys are {tuple(keys.shape)} and the values {tuple(values.shape)}."
        )
    _check_device("values", values, store)
    if not keys.numel():
        return lambda store, keys, values, spans: None
    if not has_unit_stride(keys) or not has_unit_stride(values):
        return lambda store, keys, values, spans: append(backend, store, keys.contiguous(), values.contiguous(), spans)
    return backend.appender(store, keys, values, spans)


def pack(backend: Backend, store: Store, observed: Observed, spans: Spans | None = None) -> None:
    """Pack the tokens that are due in each row. A row whose page table has no room is marked as overflowed."""
    query, real = observed.query, observed.real
    if query is not None and not has_unit_stride(query):
        observed = observed._replace(query=(query := query.contiguous()))
    if real is not None:
        if spans is not None or real.dtype != torch.bool or real.dim() != 2 or not real.shape[1]:
            raise ValueError(f"`real` is bool [batch, columns] with no spans, not {real.dtype} {tuple(real.shape)}.")
        _check_device("`real`", real, store)
        observed = observed._replace(real=with_unit_stride(real).expand(store.row_count, -1))
    query_form = None if query is None else (query.shape, query.stride(), query.dtype, query.device)
    form = (backend, _spans_form(spans, store), query_form, observed.scale)
    latest_form, run = store.latest_pack
    if form != latest_form:
        run = _packer(backend, store, observed, spans)
        store.latest_pack = (form, run)
    run(store, observed, spans)


def _packer(backend: Backend, store: Store, observed: Observed, spans: Spans | None) -> Packer:
    if observed.query is not None:
        _check_tokens("The query", observed.query, store, store.key_dim, spans)
    elif spans is not None:
        _check_device("The spans", spans.table, store)
    if not store.row_count:
        return lambda store, observed, spans: None
    run = backend.packer(store, observed, spans)
    if not store.policy.is_ring or page_count(store.tail_slots - store.policy.window) < store.table_width:
        return run

    def drop_and_run(store: Store, observed: Observed, spans: Spans | None) -> None:
        _drop_what_a_ring_cannot_hold(store)
        run(store, observed, spans)

    return drop_and_run


def _drop_what_a_ring_cannot_hold(store: Store) -> None:
    """The oldest tokens of a long step count as packed, and are never coded."""
    policy = store.policy
    with plain_tensors(store.device):
        due = (store.count(Count.LENGTH) - policy.window) // policy.granule * policy.granule
        store.count(Count.PACKED).clamp_(min=((due + PAGE - 1) // PAGE - store.table_width) * PAGE)


def attend(backend: Backend, store: Store, query: Tensor, attention: Attention, spans: Spans | None = None) -> Tensor:
    """Softmax attention [batch, query heads, queries, value dim] over each row's tokens, in the query's dtype."""
    scale, mask, mask_start, causal, lookback, softcap, sink_logits, _ = attention
    if mask is not None:
        attention = attention._replace(mask=_checked_mask(mask, mask_start, query, store, spans))
    if sink_logits is not None:
        if sink_logits.shape != query.shape[1:2]:
            raise ValueError(f"There are {query.shape[1]} query heads but {len(sink_logits)} sink logits.")
        _check_device("The sink logits", sink_logits, store)
        attention = attention._replace(sink_logits=sink_logits.detach().float().contiguous())
    mask_dtype, has_sinks = None if mask is None else mask.dtype, sink_logits is not None
    spans_form = None if spans is None else (_spans_form(spans, store), most_pages(store, attention, spans))
    query_form = (query.shape, query.stride(), query.dtype, query.device)
    form = (backend, spans_form, query_form, mask_dtype, has_sinks, scale, causal, lookback, softcap)
    latest_form, run = store.latest_attend
    if form != latest_form:
        run = _attender(backend, store, query, attention, spans)
        store.latest_attend = (form, run)
    return run(store, query, attention, spans)


def _attender(backend: Backend, store: Store, query: Tensor, attention: Attention, spans: Spans | None) -> Attender:
    _check_tokens("The query", query, store, store.key_dim, spans)
    if not 0 <= attention.lookback <= UNLIMITED or attention.softcap < 0:
        raise ValueError("lookback and softcap cannot be negative.")
    if not query.numel():
        return lambda store, query, attention, spans: query.new_empty((*query.shape[:3], store.value_dim))
    if not has_unit_stride(query):
        return lambda store, query, attention, spans: attend(backend, store, query.contiguous(), attention, spans)
    longest = None if spans is None else spans.longest
    if not is_long(backend, store, query, spans) and self_check.fuses(
        backend, store, query, attention, longest=longest
    ):
        return backend.attender(store, query, attention, spans)
    return functools.partial(attend_decoded, backend)


def is_long(backend: Backend, store: Store, query: Tensor, spans: Spans | None = None) -> bool:
    """Whether `attend` decodes pages for this query. One token's heads may come folded into the token axis."""
    tokens = query.shape[2] if spans is None else spans.longest
    if tokens <= FEWEST_FUSED_TOKENS:
        return False
    most = backend.most_fused_tokens()
    return tokens > most and query.shape[1] * tokens > 4 * most * store.heads


def read(backend: Backend, store: Store, side: int, start: int, stop: int) -> Tensor:
    """Positions start to stop - 1 as a new [rows, heads, tokens, dim] tensor, with zeros past a row's length."""
    with plain_tensors(store.device):
        return backend.decode(store, Part(side, range(store.row_count), range(store.heads), range(start, stop)))


def _checked_mask(mask: Tensor, start: int, query: Tensor, store: Store, spans: Spans | None) -> Tensor:
    """The mask as [batch, query heads, queries, columns], with its columns contiguous."""
    if start < 0:
        raise ValueError(f"A mask cannot start at position {start}.")
    if spans is not None and len(spans.rows) > 1:
        raise ValueError("A ragged batch of several rows takes no mask. Use `causal` and `lookback`.")
    if mask.dim() != 4 or not (mask.dtype == torch.bool or mask.dtype in EXACT_DTYPES):
        raise ValueError(f"A mask is boolean or additive, with four axes, not {mask.dtype} {tuple(mask.shape)}.")
    if mask.device != store.device or mask.stride(3) != 1:
        _check_device("The mask", mask, store)
        mask = with_unit_stride(mask)
    return mask.expand(*query.shape[:3], -1)


def _check_tokens(name: str, tokens: Tensor, store: Store, dim: int, spans: Spans | None) -> None:
    shape, batch = tokens.shape, store.row_count if spans is None else 1
    if len(shape) != 4 or shape[0] != batch or shape[1] % store.heads or not shape[1] or shape[3] != dim:
        raise ValueError(f"{name} must be [{batch}, a multiple of {store.heads}, tokens, {dim}], not {tuple(shape)}.")
    if tokens.dtype not in EXACT_DTYPES:
        raise ValueError(f"{name} must be float32, bfloat16, float16 or float64, not {tokens.dtype}.")
    _check_device(name, tokens, store)
    if spans is not None:
        _check_device("The spans", spans.table, store)
        if shape[2] != spans.total:
            raise ValueError(f"The spans have {spans.total} tokens, but {name.lower()} has {shape[2]}.")


def _check_device(name: str, tensor: Tensor, store: Store) -> None:
    if tensor.device != store.device:
        raise ValueError(f"{name} must be on the store's device, {store.device}, not on {tensor.device}.")
