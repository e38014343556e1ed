"""Tensors that stand in for a layer's keys or values, and hand scaled_dot_product_attention to the cache.

Any other operation decodes the layer and carries on. That happens in `__torch_function__`, above autograd:
in `__torch_dispatch__` it would drop the gradients of the new tokens.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from tq_kernels.format import KEYS, VALUES
from tq_kernels.torch_private import tensor_without_storage, tree_map_only, without_subclass_functions

from .call import AttentionCall


class Step:
    """What one `update` of a layer returned. This one attends exactly to the keys and values that it is given."""

    filled: int | None = None  # how many of the stand-ins' tokens exist, if that is known and the rest are spare room
    is_decoded = False  # once it is, its tokens may have been written to
    eager_query: Tensor | None = None  # that has met the keys in a matrix product. `observe` will then follow `dense`

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        self.tokens = keys, values

    def dense(self, side: int) -> Tensor:
        return self.tokens[side]

    def attend(self, call: AttentionCall) -> Tensor:
        return call.over(*self.tokens)

    def observe(self, call: AttentionCall) -> None:
        """Called after `attend`, which is the first place where a cache can see queries and padding."""


class StandIn(Tensor):
    """A layer's keys or values [batch, heads, tokens, dim].

    Repeated heads are an axis after those, or merged into them.
    """

    step: Step
    side: int
    heads: int
    sizes: tuple[int, ...]  # the shape, as a plain attribute: it is read several times a layer
    place: torch.device  # and its device
    is_transposed: bool  # in its last two axes
    repeated: Tensor | None  # decoded with its heads merged, which makes a copy

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _METADATA:
            with without_subclass_functions():
                return func(*args, **kwargs)
        result = None
        if func is scaled_dot_product_attention:
            result = attend(*args, **kwargs)
        elif func in _PRODUCTS and len(args) == 2 and isinstance(args[1], StandIn) and not kwargs:
            result = _eager_product(*args)
        elif func in _VIEWS and isinstance(args[0], StandIn) and not (args[0].step.is_decoded or args[0].is_transposed):
            result = _VIEWS[func](*args, **kwargs)
        return _call_decoded(func, args, kwargs) if result is None else result


class _EagerStandIn(StandIn):
    """Has no storage, so it also catches what goes around `__torch_function__`. Dynamo cannot trace making one."""

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return torch.Size(self.sizes)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _call_decoded(func, args, kwargs or {})


def _stand_in(step: Step, side: int, heads: int, sizes: tuple[int, ...], dtype: Any, device: Any) -> StandIn:
    if torch.compiler.is_compiling():  # NaN, so that whatever goes around `__torch_function__` is loud
        made = torch.full((), torch.nan, dtype=dtype, device=device).expand(sizes).as_subclass(StandIn)
    else:
        made = tensor_without_storage(_EagerStandIn, sizes, dtype=dtype, device=device)
    made.step, made.side, made.heads, made.sizes, made.place = step, side, heads, sizes, device
    made.repeated, made.is_transposed = None, False
    return made


def stand_ins(step: Step, keys: Tensor, values: Tensor, tokens: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Stand-ins for `tokens` tokens that are otherwise shaped like these keys and values."""
    batch, heads, _, key_dim = keys.shape
    return (
        _stand_in(step, KEYS, heads, (batch, heads, tokens, key_dim), dtype, keys.device),
        _stand_in(step, VALUES, heads, (batch, heads, tokens, values.shape[3]), dtype, keys.device),
    )


def _viewed(lazy: StandIn, sizes: tuple[int, ...]) -> StandIn:
    return _stand_in(lazy.step, lazy.side, lazy.heads, tuple(sizes), lazy.dtype, lazy.device)


def _decoded(lazy: StandIn) -> Tensor:
    if lazy.is_transposed:
        batch, heads, dim, length = lazy.sizes
        return _decoded(_viewed(lazy, (batch, heads, length, dim))).mT
    tokens = lazy.step.dense(lazy.side)[:, :, : lazy.sizes[-2]]
    if len(lazy.sizes) == 5:
        return tokens.unsqueeze(2).expand(lazy.sizes)
    if lazy.sizes[1] == lazy.heads:
        return tokens
    if lazy.repeated is None:
        lazy.repeated = tokens.repeat_interleave(lazy.sizes[1] // lazy.heads, 1)
    return lazy.repeated


def _call_decoded(func: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = tree_map_only(StandIn, _decoded, (args, kwargs))
    return func(*args, **kwargs)


def are_a_pair(key: Tensor, value: Tensor) -> bool:
    """Whether these are the untouched keys and values of one step."""
    if not isinstance(key, StandIn) or not isinstance(value, StandIn) or key.step is not value.step:
        return False
    if (key.side, value.side) != (KEYS, VALUES) or key.step.is_decoded or key.is_transposed or value.is_transposed:
        return False
    return len(key.sizes) == len(value.sizes) == 4 and key.sizes[:3] == value.sizes[:3]


def _suits(mask_shape: torch.Size, mask_dtype: torch.dtype, logits_shape: tuple[int, ...], dtype: torch.dtype) -> bool:
    if mask_dtype not in (torch.bool, torch.float32, dtype) or not 2 <= len(mask_shape) <= 4:
        return False
    return all(size in (1, wanted) for size, wanted in zip(mask_shape, logits_shape[-len(mask_shape) :], strict=True))


_suits_as_before = functools.lru_cache(maxsize=8)(_suits)  # every layer of a forward gets the same mask


def attend(
    query: Tensor,
    key: Any,
    value: Any,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    **beyond_sdpa: Any,
) -> Tensor | None:
    """SDPA over stand-ins. None for anything unusual, which real SDPA then computes or rejects."""
    if not are_a_pair(key, value) or isinstance(query, StandIn) or query.dim() != 4 or not query.numel():
        return None
    (batch, heads, tokens, dim), (query_batch, query_heads, _, query_dim) = key.sizes, query.shape
    if query_batch != batch or query_dim != dim or query_heads % heads or query.device != key.place:
        return None
    if query_heads != heads and heads != 1 and not enable_gqa:
        return None
    device_type = "cpu" if query.is_cpu else key.place.type  # reading `type` takes microseconds
    if torch.is_autocast_enabled(device_type):
        query = query.to(torch.get_autocast_dtype(device_type))
        if attn_mask is not None and attn_mask.is_floating_point():
            attn_mask = attn_mask.to(query.dtype)
    if attn_mask is not None:
        if isinstance(attn_mask, StandIn) or attn_mask.device != key.place:
            return None
        suits = _suits_as_before if type(key) is _EagerStandIn else _suits
        if not suits(attn_mask.shape, attn_mask.dtype, (*query.shape[:3], tokens), query.dtype):
            return None
        if attn_mask.dim() < 4 or attn_mask.shape[3] != tokens:
            attn_mask = attn_mask[(None,) * (4 - attn_mask.dim())].expand(-1, -1, -1, tokens)
    scale = 1 / math.sqrt(dim) if scale is None else scale
    call = AttentionCall(query, attn_mask, dropout_p, is_causal, scale, **beyond_sdpa)
    output = key.step.attend(call)
    key.step.observe(call)
    return output


def _eager_product(left: Tensor, lazy: StandIn) -> Tensor | None:
    """Eager attention multiplies the queries by the keys, and then the weights by the values."""
    step = lazy.step
    if isinstance(left, StandIn) or left.dim() != 4 or len(lazy.sizes) != 4 or left.shape[:2] != lazy.sizes[:2]:
        return None
    if lazy.side == KEYS and lazy.is_transposed and not step.is_decoded:
        step.eager_query = left
    product = left @ _decoded(lazy)
    if lazy.side == VALUES and not lazy.is_transposed and (query := step.eager_query) is not None:
        # Padding is the leading run to which the last query gives no weight at all.
        real = (left[:, :, -1:] != 0).any(1, keepdim=True).cumsum(3) > 0
        step.eager_query = None
        step.observe(AttentionCall(query, real, dropout=0.0, is_causal=False, scale=query.shape[3] ** -0.5))
    return product


def _transpose(lazy: StandIn, first: Any = None, second: Any = None, **kwargs: Any) -> Tensor | None:
    if len(lazy.sizes) != 4 or (first, second) not in ((2, 3), (3, 2), (-1, -2), (-2, -1)):
        return None
    batch, heads, tokens, dim = lazy.sizes
    transposed = _viewed(lazy, (batch, heads, dim, tokens))
    transposed.is_transposed = True
    return transposed


def _is_everything(part: Any) -> bool:
    return isinstance(part, slice) and part.start is None and part.stop is None and part.step is None


def _index(lazy: StandIn, index: Any) -> Tensor | None:
    """The new axis of a head repeat, and the slice that drops a fixed cache's spare room in a causal prefill."""
    if not isinstance(index, tuple) or len(lazy.sizes) != 4 or len(index) < 4:
        return None
    if not all(_is_everything(part) for part in (*index[:2], *index[3:])):
        return None
    batch, heads, tokens, dim = lazy.sizes
    if len(index) == 5 and index[2] is None and heads == lazy.heads:
        return _viewed(lazy, (batch, heads, 1, tokens, dim))
    filled = lazy.step.filled
    if len(index) == 4 and filled is not None and isinstance(index[2], slice) and index[2] == slice(filled):
        return _viewed(lazy, (batch, heads, filled, dim))
    return None


def _sizes(args: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(args[0]) if len(args) == 1 and isinstance(args[0], (tuple, list)) else tuple(args)


def _expand(lazy: StandIn, *args: Any, **kwargs: Any) -> Tensor | None:
    old, new = lazy.sizes, _sizes(args)
    if len(old) == len(new) == 5 and old[2] == 1 and new[2] >= 1 and new == (*old[:2], new[2], *old[3:]):
        return _viewed(lazy, new)
    return None


def _reshape(lazy: StandIn, *args: Any, **kwargs: Any) -> Tensor | None:
    old, new = lazy.sizes, _sizes(args)
    return _viewed(lazy, new) if len(old) == 5 and new == (old[0], old[1] * old[2], *old[3:]) else None


def _convert(lazy: StandIn, *args: Any, **kwargs: Any) -> Tensor | None:
    """`to` and `contiguous` when they change nothing."""
    targets = (*args, *kwargs.values())
    unchanged = all(isinstance(to, (torch.dtype, torch.device)) and to in (lazy.dtype, lazy.device) for to in targets)
    return lazy if unchanged else None


_VIEWS: dict[Any, Callable[..., Tensor | None]] = {
    Tensor.__getitem__: _index,
    Tensor.expand: _expand,
    Tensor.reshape: _reshape,
    Tensor.transpose: _transpose,
    Tensor.to: _convert,
    Tensor.contiguous: _convert,
}
_PRODUCTS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)
_PROPERTIES = ("shape", "dtype", "device", "ndim", "layout", "is_cuda", "is_cpu", "is_nested")
_METADATA = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.element_size, Tensor.__len__),
}
