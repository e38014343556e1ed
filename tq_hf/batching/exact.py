"""A served layer that `skip_layers` keeps exact. It has pages and a tail as the others do, so it is shared alike."""

from typing import NamedTuple

import torch
from torch import Tensor

from tq_kernels.format import PAGE, page_count
from tq_kernels.store import Policy

from ..attention.call import AttentionCall
from .batch import Batch, Request, ServedStep, attend_to_exact


class ExactStore(NamedTuple):
    pages: Tensor  # [blocks, PAGE, heads, channels]
    tails: Tensor  # [rows, slots, heads, channels]
    page_table: Tensor
    policy: Policy

    def extend(self, request: Request, new: Tensor) -> Tensor:
        """Add new [tokens, heads, channels], and return all of the request's tokens."""
        table, tail = self.page_table[request.row].long(), self.tails[request.row]
        paged = max(request.resumed, self.policy.packable(request.past))
        positions = torch.arange(paged, request.length, device=new.device)
        recent = torch.cat([tail[positions[: request.past - paged] % len(tail)], new])
        tokens = torch.cat([self.pages[table[: page_count(paged)]].flatten(0, 1)[:paged], recent])
        due = max(0, self.policy.packable(request.length) - paged)
        self.pages[table[positions[:due] // PAGE], positions[:due] % PAGE] = recent[:due]
        tail[positions[due:] % len(tail)] = recent[due:]
        return tokens


class ExactStep(ServedStep):
    """SDPA takes the requests one at a time."""

    def __init__(self, batch: Batch, keys: Tensor, values: Tensor, sliding_size: int | None, store: ExactStore) -> None:
        super().__init__(batch, keys, values, sliding_size)
        self.store = store

    def _attend(self, call: AttentionCall) -> Tensor:
        requests, outputs = self.batch.requests, []
        counts, dims = [request.tokens for request in requests], [self.keys.shape[3], self.values.shape[3]]
        new = torch.cat([self.keys[0], self.values[0]], 2).transpose(0, 1).to(self.store.pages.dtype)
        for request, new_tokens, query in zip(requests, new.split(counts), call.query.split(counts, 2), strict=True):
            visible = self.store.extend(request, new_tokens)[request.first_visible(self.sliding_size) :]
            keys, values = visible.transpose(0, 1).unsqueeze(0).split(dims, 3)
            outputs.append(attend_to_exact(call._replace(query=query), keys, values, request, self.sliding_size))
        return torch.cat(outputs, 2)
