"""One call of scaled_dot_product_attention."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention


class AttentionCall(NamedTuple):
    """SDPA's arguments. For one token, transformers may have folded each group of query heads into the token axis.

    mask: [batch or 1, query heads or 1, queries or 1, keys]
    """

    query: Tensor
    mask: Tensor | None
    dropout: float
    is_causal: bool
    scale: float

    def over(self, keys: Tensor, values: Tensor) -> Tensor:
        """Ordinary SDPA over dense keys and values, whose heads are never repeated."""
        query, mask = self.query, self.mask
        keys, values, group = keys.to(query.dtype), values.to(query.dtype), query.shape[1] // keys.shape[1]
        options: dict[str, Any] = {"dropout_p": self.dropout, "is_causal": self.is_causal, "scale": self.scale}
        if group == 1 or query.is_cpu or (mask is None and keys.shape[3] == values.shape[3] <= 256):
            return scaled_dot_product_attention(query, keys, values, mask, enable_gqa=group > 1, **options)
        # Elsewhere SDPA's grouped form would fall back to a quadratic attention matrix.
        parts = []
        for member in range(group):
            own_mask = mask if mask is None or mask.shape[1] == 1 else mask[:, member::group]
            parts.append(scaled_dot_product_attention(query[:, member::group], keys, values, own_mask, **options))
        return torch.stack(parts, 2).flatten(1, 2)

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
