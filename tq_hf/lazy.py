"""Tensors that stand for a layer's keys or values, and hand scaled_dot_product_attention to the cache.

Any other operation decodes the layer and carries on. That happens in `__torch_function__`, above autograd:
in `__torch_dispatch__` it would drop the gradients of the new tokens.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._pytree import tree_map_only

KEYS, VALUES = 0, 1


class AttentionCall(NamedTuple):
    """SDPA's arguments. For one token, transformers may have folded each group of query heads into the length axis."""

    query: Tensor
    mask: Tensor | None
    dropout: float
    is_causal: bool
    scale: float

    def over(self, keys: Tensor, values: Tensor) -> Tensor:
        """Ordinary SDPA over dense keys and values, whose heads are never repeated."""
        query, mask, dropout, is_causal, scale = self
        group = query.shape[1] // keys.shape[1]
        options: dict[str, Any] = {"dropout_p": dropout, "is_causal": is_causal, "scale": scale}
        if group == 1 or query.is_cpu or (mask is None and keys.shape[3] == values.shape[3] <= 256):
            return scaled_dot_product_attention(query, keys, values, mask, enable_gqa=group > 1, **options)
        # Elsewhere SDPA's grouped form would fall back to a quadratic attention matrix.
        if mask is not None and mask.dim() > 2 and mask.shape[-3] > 1:
            masks: list[Tensor | None] = [mask[..., member::group, :, :] for member in range(group)]
        else:
            masks = [mask] * group
        parts = [
            scaled_dot_product_attention(query[:, member::group], keys, values, masks[member], **options)
            for member in range(group)
        ]
        return torch.stack(parts, 2).flatten(1, 2)


class Step(Protocol):
    """What one `update` of a layer returned."""

    def dense(self, side: int) -> Tensor: ...

    def attend(self, call: AttentionCall) -> Tensor: ...

    def observe(self, call: AttentionCall) -> None:
        """Called after `attend`: the first place where a cache can see queries and padding."""


class LazyTensor(Tensor):
    """[batch, heads, tokens, dim], or that with heads repeated: as an axis after them, or merged into them."""

    step: Step
    side: int
    heads: int
    decoded: Tensor | None
    shape: torch.Size = torch.Size()  # a plain attribute: it is read several times a layer

    @staticmethod
    def __new__(cls: Any, step: Step, side: int, like: Tensor, shape: tuple[int, ...], heads: int) -> "LazyTensor":
        lazy = Tensor._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)
        lazy.step, lazy.side, lazy.heads, lazy.decoded, lazy.shape = step, side, heads, None, torch.Size(shape)
        return lazy

    def _decode(self) -> Tensor:
        if self.decoded is None:
            tokens = self.step.dense(self.side)
            if len(self.shape) == 5:
                tokens = tokens.unsqueeze(2).expand(self.shape)
            elif self.shape[1] != self.heads:
                tokens = tokens.repeat_interleave(self.shape[1] // self.heads, 1)
            self.decoded = tokens
        return self.decoded

    def _viewed(self, shape: tuple[int, ...]) -> "LazyTensor":
        return LazyTensor(self.step, self.side, self, shape, self.heads)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if func is scaled_dot_product_attention:
            result = _attend(*args, **kwargs)
        elif func in _VIEWS and type(args[0]) is cls and args[0].decoded is None:
            result = _VIEWS[func](*args, **kwargs)
        else:
            result = None
        return _call_decoded(func, args, kwargs) if result is None else result

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _call_decoded(func, args, kwargs or {})


def lazy_pair(step: Step, keys: Tensor, values: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """Stand-ins for `length` tokens that are otherwise like these keys and values."""
    batch, heads, _, key_dim = keys.shape
    return (
        LazyTensor(step, KEYS, keys, (batch, heads, length, key_dim), heads),
        LazyTensor(step, VALUES, values, (batch, heads, length, values.shape[3]), heads),
    )


def _call_decoded(func: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = tree_map_only(LazyTensor, LazyTensor._decode, (args, kwargs))
    return func(*args, **kwargs)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """None for anything unusual, which real SDPA then computes or rejects: the kernels check no shapes."""
    if type(key) is not LazyTensor or type(value) is not LazyTensor or type(query) is LazyTensor:
        return None
    if key.step is not value.step or (key.side, value.side) != (KEYS, VALUES):
        return None
    if key.decoded is not None or value.decoded is not None:  # it may have been written to
        return None
    if query.dim() != 4 or len(key.shape) != 4 or key.shape[:3] != value.shape[:3] or not query.numel():
        return None
    batch, heads, _, dim = key.shape
    if (query.shape[0], query.shape[3]) != (batch, dim) or query.shape[1] % heads or query.device != key.device:
        return None
    if query.shape[1] != heads and heads != 1 and not enable_gqa:
        return None
    if attn_mask is not None and attn_mask.device != query.device:
        return None
    if torch.is_autocast_enabled(query.device.type):
        query = query.to(torch.get_autocast_dtype(query.device.type))
    scale = 1 / math.sqrt(dim) if scale is None else scale
    call = AttentionCall(query, attn_mask, dropout_p, is_causal, scale)
    output = key.step.attend(call)
    key.step.observe(call)
    return output


def _sizes(args: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(args[0]) if len(args) == 1 and not isinstance(args[0], int) else args


def _index(lazy: LazyTensor, index: Any) -> Tensor | None:
    everything = slice(None)
    plain = isinstance(index, tuple) and all(part is None or isinstance(part, slice) for part in index)
    if plain and index == (everything, everything, None, everything, everything) and lazy.shape[1:-2] == (lazy.heads,):
        return lazy._viewed((*lazy.shape[:2], 1, *lazy.shape[2:]))
    return None


def _expand(lazy: LazyTensor, *args: Any, **kwargs: Any) -> Tensor | None:
    shape, sizes = lazy.shape, _sizes(args)
    if len(shape) == len(sizes) == 5 and shape[2] == 1 <= sizes[2] and sizes == (*shape[:2], sizes[2], *shape[3:]):
        return lazy._viewed(sizes)
    return None


def _reshape(lazy: LazyTensor, *args: Any, **kwargs: Any) -> Tensor | None:
    shape, sizes = lazy.shape, _sizes(args)
    return lazy._viewed(sizes) if len(shape) == 5 and sizes == (shape[0], shape[1] * shape[2], *shape[3:]) else None


def _convert(lazy: LazyTensor, *args: Any, **kwargs: Any) -> Tensor | None:
    """`to` and `contiguous` when they change nothing."""
    targets = (*args, *kwargs.values())
    unchanged = all(isinstance(to, torch.dtype | torch.device) and to in (lazy.dtype, lazy.device) for to in targets)
    return lazy if unchanged else None


_VIEWS: dict[Any, Callable[..., Tensor | None]] = {
    Tensor.__getitem__: _index,
    Tensor.expand: _expand,
    Tensor.reshape: _reshape,
    Tensor.to: _convert,
    Tensor.contiguous: _convert,
}
_METADATA = {
    *(
        getattr(Tensor, name).__get__
        for name in ("dtype", "device", "ndim", "layout", "is_cuda", "is_cpu", "is_nested")
    ),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.element_size, Tensor.__len__),
}
