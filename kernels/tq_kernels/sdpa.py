"""SDPA as a cache needs it: for groups of query heads without repeating the keys and values, and at any length."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import CausalBias, CausalVariant
from torch.nn.functional import scaled_dot_product_attention

from .torch_private import without_dispatch_modes


@contextmanager
def without_cudnn() -> Iterator[None]:
    """torch prefers cuDNN's attention on an H100. It builds a plan for each new shape, and so for each token.

    The switch is the whole process's, so only the thread that turned it off turns it on again.
    """
    switches = torch.backends.cuda
    # A graph has few shapes. A user who has ruled out the last resort has chosen the kernels.
    is_turned_off = not torch.compiler.is_compiling() and switches.cudnn_sdp_enabled() and switches.math_sdp_enabled()
    if is_turned_off:
        switches.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        if is_turned_off:
            switches.enable_cudnn_sdp(True)


def newest_causal(queries: int, keys: int) -> Tensor:
    """A mask for queries that belong to the last keys. It holds nothing, and flash attention takes it."""
    # `causal_lower_right` would allocate two floats for each query and key, and fails under a mode that watches torch.
    with without_dispatch_modes():
        mask = CausalBias.__new__(CausalBias)
    mask.__init__(CausalVariant.LOWER_RIGHT, queries, keys)  # type: ignore[misc]
    return mask


def takes_flash(query: Tensor, keys: Tensor, values: Tensor) -> bool:
    """Whether a GPU's flash attention serves these, and so needs no memory for a `newest_causal` mask."""
    switches, is_grouped = torch.backends.cuda, query.shape[1] != keys.shape[1]
    return query.is_cuda and switches.can_use_flash_attention(
        switches.SDPAParams(query, keys, values, None, 0.0, False, is_grouped)
    )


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
    with without_cudnn():
        return _grouped_sdpa(query, keys, values, mask, options)


def _grouped_sdpa(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, options: dict[str, Any]) -> Tensor:
    (batch, query_heads, queries, _), heads = query.shape, keys.shape[1]
    group = query_heads // heads
    if isinstance(mask, CausalBias):  # it serves every row and head as it is
        shared_mask, mask = mask, None
    else:
        shared_mask = None

    def sdpa(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, **more: Any) -> Tensor:
        return scaled_dot_product_attention(
            query, keys, values, shared_mask if mask is None else mask, **options, **more
        )

    if group == 1 or takes_groups(query, keys, values, mask):
        return sdpa(query, keys, values, mask, enable_gqa=group > 1)

    def by_kv_head(tensor: Tensor) -> Tensor:
        """The tensor as [batch, heads, group, ...], or with axes of one where the tensor has no heads."""
        return tensor.unflatten(1, (heads, group) if tensor.shape[1] > 1 else (1, 1))

    if queries == 1 and shared_mask is None and not options.get("is_causal"):  # the group stands for the queries
        own_mask = None if mask is None else by_kv_head(mask).squeeze(3)
        output = sdpa(by_kv_head(query).squeeze(3), keys, values, own_mask)
        return output.reshape(batch, query_heads, 1, -1)
    if batch == 1:  # the KV heads take the place of the batch, and each is repeated by a stride of zero
        keys, values = (side[0, :, None].expand(-1, group, -1, -1) for side in (keys, values))
        own_mask = None if mask is None else by_kv_head(mask)[0]
        output = sdpa(by_kv_head(query)[0], keys, values, own_mask)
        return output.flatten(0, 1).unsqueeze(0)
    parts = []
    for member in range(group):
        own_mask = mask if mask is None or mask.shape[1] == 1 else mask[:, member::group]
        parts.append(sdpa(query[:, member::group], keys, values, own_mask))
    return torch.stack(parts, 2).flatten(1, 2)
