"""How large a layer's keys and queries are, before any of its tokens is packed."""

import torch
from torch import Tensor

from tq_kernels.calls import Observed
from tq_kernels.format import KEYS, PAGE
from tq_kernels.store import Store
from tq_kernels.tensors import plain_tensors
from tq_kernels.torch_backend.fit import predicted_logit_variance

from ..spec.widths import judged_codec

_MOST_TOKENS = 4 * PAGE  # of each row's newest


def logit_error(store: Store, observed: Observed, *, length: int) -> float:
    """What 4 bits would cause in the worst row. It is zero if no query was seen. It waits for the device."""
    start, codec = max(0, length - _MOST_TOKENS) // PAGE * PAGE, judged_codec(store.key_dim)
    with plain_tensors(store.device):
        real = _real_tokens(store, observed, range(start, length))
        errors = []
        for row, counted in enumerate(real):
            key_energy = _energy_about_page_means(store.tail_sides[KEYS][row, :, start:length].float(), counted)
            variances = predicted_logit_variance(codec, key_energy, _query_energy(store, observed, row, counted))
            errors.append(variances.mean().sqrt().nan_to_num(0.0, 0.0))
        return float(torch.stack(errors).max())


def _real_tokens(store: Store, observed: Observed, positions: range) -> Tensor:
    """Bool [rows, positions]: neither padding nor a sink, whose key is often unlike the others."""
    numbers = torch.arange(positions.stop, device=store.device)
    if observed.real is not None:
        shown = observed.real[:, : positions.stop - observed.real_start].expand(store.row_count, -1)
        real = torch.nn.functional.pad(shown, (observed.real_start, 0))
    elif observed.query is None:  # between steps, when a query has been counted for each real token
        real = numbers >= positions.stop - store.rows.query_counts[:, :1]
    else:
        real = torch.ones_like(numbers, dtype=torch.bool).expand(store.row_count, -1)
    return (real & (real.cumsum(1) > store.sink_slots))[:, positions.start :]


def _energy_about_page_means(keys: Tensor, counted: Tensor) -> Tensor:
    """[heads, dim], of keys [heads, tokens, dim]."""
    total = torch.zeros_like(keys[:, 0])
    for page, own in zip(keys.split(PAGE, 1), counted[:, None].split(PAGE), strict=True):
        mean = torch.where(own, page, 0).sum(1, keepdim=True) / own.sum().clamp_min(1)
        total += torch.where(own, (page - mean).square(), 0).sum(1)
    return total / counted.sum().clamp_min(1)


def _query_energy(store: Store, observed: Observed, row: int, counted: Tensor) -> Tensor:
    """[heads, dim], of this step's queries and the earlier ones."""
    squares, count = store.rows.query_squares[row], store.rows.query_counts[row, :, None]
    if observed.query is not None:
        queries = observed.query[row, :, -len(counted) :].float() * observed.scale
        own = counted[-queries.shape[1] :, None]
        squares = squares + torch.where(own, queries.square().unflatten(0, (store.heads, -1)).mean(1), 0).sum(1)
        count = count + own.sum()
    return squares / count.clamp_min(1)
