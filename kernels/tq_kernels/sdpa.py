"""SDPA for groups of query heads that share a KV head, without repeating the keys and values."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention


def takes_groups(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> bool:
    """Whether `enable_gqa` reaches a fused kernel. Elsewhere it would build the whole attention matrix."""
    if query.is_cpu:
        return True
    if mask is not None or keys.shape[3] != values.shape[3] or keys.shape[3] > 256:
        return False
    # On CUDA only FlashAttention takes groups, and it needs 16-bit floats and compute capability 8.0.
    return not query.is_cuda or (query.dtype.itemsize == 2 and torch.cuda.get_device_capability(query.device)[0] >= 8)


def grouped_sdpa(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, **options: Any) -> Tensor:
    """mask: [batch or 1, query heads or 1, queries or 1, keys]. The options are SDPA's."""
    (batch, query_heads, queries, _), heads = query.shape, keys.shape[1]
    group = query_heads // heads
    if group == 1 or takes_groups(query, keys, values, mask):
        return scaled_dot_product_attention(query, keys, values, mask, enable_gqa=group > 1, **options)

    def by_kv_head(tensor: Tensor) -> Tensor:
        """[batch, heads, group, ...], or with axes of one where the tensor has no heads."""
        return tensor.unflatten(1, (heads, group) if tensor.shape[1] > 1 else (1, 1))

    if queries == 1 and not options.get("is_causal"):  # the group takes the place of the queries
        own_mask = None if mask is None else by_kv_head(mask).squeeze(3)
        output = scaled_dot_product_attention(by_kv_head(query).squeeze(3), keys, values, own_mask, **options)
        return output.reshape(batch, query_heads, 1, -1)
    if batch == 1:  # the KV heads take the place of the batch, and each is repeated by a stride of zero
        keys, values = (side[0, :, None].expand(-1, group, -1, -1) for side in (keys, values))
        own_mask = None if mask is None else by_kv_head(mask)[0]
        output = scaled_dot_product_attention(by_kv_head(query)[0], keys, values, own_mask, **options)
        return output.flatten(0, 1).unsqueeze(0)
    parts = []
    for member in range(group):
        own_mask = mask if mask is None or mask.shape[1] == 1 else mask[:, member::group]
        parts.append(scaled_dot_product_attention(query[:, member::group], keys, values, own_mask, **options))
    return torch.stack(parts, 2).flatten(1, 2)
