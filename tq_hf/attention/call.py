"""One call of scaled_dot_product_attention."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tq_kernels.sdpa import grouped_sdpa


class AttentionCall(NamedTuple):
    """SDPA's arguments. For one token, transformers may have folded each group of query heads into the token axis.

    mask: [batch or 1, query heads or 1, queries or 1, keys]
    """

    query: Tensor
    mask: Tensor | None
    dropout: float
    is_causal: bool
    scale: float
    # For models whose attention SDPA cannot express.
    softcap: float = 0.0
    sink_logits: Tensor | None = None
    own_attention: Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor] | None = None  # query, keys, values, mask

    def over(self, keys: Tensor, values: Tensor) -> Tensor:
        """Ordinary SDPA over dense keys and values, whose heads are never repeated."""
        query = self.query
        if keys.dtype != query.dtype or values.dtype != query.dtype:
            keys, values = keys.to(query.dtype), values.to(query.dtype)
        mask = None if self.mask is None else self.mask[..., : keys.shape[2]]  # a fixed cache's covers its spare room
        if self.own_attention is not None:
            return self.own_attention(query, keys, values, mask)
        return grouped_sdpa(
            query, keys, values, mask, dropout_p=self.dropout, is_causal=self.is_causal, scale=self.scale
        )

    def real_tokens(self, new_tokens: int) -> Tensor | None:
        """Bool [batch or 1, keys]: the tokens that some query sees, and so are not padding."""
        if self.mask is None:
            return None
        mask = self.mask[:, 0].detach()
        if mask.dtype != torch.bool:
            return mask.amax(1) > -1e4
        return mask[:, -1] if new_tokens == 1 else mask.view(torch.uint8).amax(1) != 0

    def query_by_token(self, new_tokens: int) -> Tensor | None:
        """[batch, query heads, new tokens, dim], if these are the queries of the new tokens."""
        batch, _, count, dim = self.query.shape
        if count == new_tokens:
            return self.query.detach()
        return self.query.detach().reshape(batch, -1, 1, dim) if new_tokens == 1 else None
