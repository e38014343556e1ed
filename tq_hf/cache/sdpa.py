"""One call of scaled_dot_product_attention."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention


def _has_flash(query: Tensor) -> bool:
    """On CUDA, only FlashAttention takes grouped heads, and it needs 16-bit floats and compute capability 8.0."""
    if not query.is_cuda:
        return True
    return query.dtype.itemsize == 2 and torch.cuda.get_device_capability(query.device)[0] >= 8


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
        query, mask = self.query, self.mask
        keys, values, group = keys.to(query.dtype), values.to(query.dtype), query.shape[1] // keys.shape[1]
        if self.own_attention is not None:
            return self.own_attention(query, keys, values, mask)
        options: dict[str, Any] = {"dropout_p": self.dropout, "is_causal": self.is_causal, "scale": self.scale}
        if (
            group == 1
            or query.is_cpu
            or (mask is None and keys.shape[3] == values.shape[3] <= 256 and _has_flash(query))
        ):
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
