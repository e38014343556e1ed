"""Latent attention, as in DeepSeek-V3, without putting the whole history through `kv_b_proj` at every step.

That projection is linear, so it can be applied to the queries and to the output instead.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from tq_kernels import operations
from tq_kernels.calls import Observed
from tq_kernels.format import KEYS, VALUES
from tq_kernels.latent_attention import Sight, attend_to_latent
from tq_kernels.torch_private import forward_hooks

from ..host.private import EXPANDER
from .call import AttentionCall
from .stand_ins import Step, are_a_pair, stand_ins
from .step import LayerStep

_MOST_FOLDED_TOKENS = 128  # for more, expanding the history takes fewer operations
_MOST_ERROR = 0.05  # of a projection's matrix, which may round its inputs too


def expanders(model: Any) -> Iterator[tuple[Any, Any]]:
    """Each latent attention module, with the function that is to shadow its method."""
    for module in model.modules():
        if hasattr(type(module), EXPANDER) and hasattr(module, "kv_b_proj"):
            yield module, functools.partial(_expand, module)


def _expand(module: Any, latent: Any, rotary: Any) -> tuple[Tensor, Tensor]:
    step: Any = latent.step if not torch.compiler.is_compiling() and are_a_pair(latent, rotary) else None
    is_plain = isinstance(step, LayerStep) and step.packed and not step.is_stale and not torch.is_grad_enabled()
    if not is_plain or latent.sizes[1] != 1 or (projection := _projection(module, step)) is None:
        return getattr(type(module), EXPANDER)(module, latent, rotary)
    heads = len(projection[0]) // (module.qk_nope_head_dim + module.v_head_dim)
    key_dim, rows = module.qk_nope_head_dim + rotary.sizes[3], latent.sizes[0]
    keys, values = (step.new[KEYS].new_empty((rows, heads, 0, dim)) for dim in (key_dim, module.v_head_dim))
    return stand_ins(_LatentStep(module, step, *projection, heads), keys, values, latent.sizes[2], latent.dtype)


def _projection(module: Any, step: Any) -> tuple[Tensor, Tensor | None] | None:
    """The weight and bias of `kv_b_proj`, or None if it is not linear.

    One that is quantized or adapted is asked what it makes of each unit vector. That is as much work as a history of
    512 tokens, and no copy is kept that could go stale.
    """
    project, new = module.kv_b_proj, step.new[KEYS]
    is_plain = type(project) is torch.nn.Linear and type(project.weight) is torch.nn.Parameter
    if is_plain and not forward_hooks(project) and "forward" not in vars(project):
        return project.weight, project.bias
    if step.layer.has_linear_projection is False or forward_hooks(project):  # a hook may treat each row apart
        return None
    units = torch.eye(new.shape[3] + 1, new.shape[3], dtype=new.dtype, device=new.device)  # the last is zero
    made = project(units[None, None])[0, 0]
    weight, bias = (made[:-1] - made[-1]).T, made[-1]
    if step.layer.has_linear_projection is None:
        expected = project(new).float()
        error = (linear(new.to(weight.dtype), weight, bias) - expected).norm()
        step.layer.has_linear_projection = bool(error <= _MOST_ERROR * expected.norm())
    return (weight, bias) if step.layer.has_linear_projection else None


class _LatentStep(Step):
    """It stands for the keys and values of every head."""

    def __init__(self, module: Any, step: Any, weight: Tensor, bias: Tensor | None, heads: int) -> None:
        self.module, self.step, self.filled = module, step, step.filled
        self.weight = weight.unflatten(0, (heads, -1))  # [heads, key and value channels, latent]
        self.bias = None if bias is None else bias.view(heads, -1)

    def dense(self, side: int) -> Tensor:
        if not self.is_decoded:
            self.is_decoded = True
            self.tokens = getattr(type(self.module), EXPANDER)(self.module, *map(self.step.dense, (KEYS, VALUES)))
        return self.tokens[side]

    def attend(self, call: AttentionCall) -> Tensor:
        step, (_, heads, tokens, _) = self.step, call.query.shape
        is_unusual = call.dropout or call.is_causal or call.own_attention or call.query.dtype == torch.float64
        if is_unusual or heads != len(self.weight):
            return call.over(self.dense(KEYS), self.dense(VALUES))
        step.layer.path = "latent"
        mask = None if call.mask is None else call.mask[..., : step.filled]
        attend = self._by_folding if tokens <= _MOST_FOLDED_TOKENS else self._by_expanding
        return attend(call._replace(mask=mask))

    def _by_folding(self, call: AttentionCall) -> Tensor:
        """A key's bias adds the same to all of a query's logits, and so changes nothing."""
        step, query, plain = self.step, call.query, self.module.qk_nope_head_dim
        of_keys, of_values = self.weight.to(query.dtype).tensor_split([plain], 1)
        folded = torch.cat([torch.einsum("bhtc,hcl->bhtl", query[..., :plain], of_keys), query[..., plain:]], 3)
        sight = Sight(range(step.start, step.length), step.packed, call.mask)
        latent = attend_to_latent(step.layer.backend, step.store, folded.float() * call.scale, sight)
        output = torch.einsum("bhtl,hcl->bhtc", latent.to(query.dtype), of_values)
        return output if self.bias is None else output + self.bias[:, None, plain:].to(query.dtype)

    def _by_expanding(self, call: AttentionCall) -> Tensor:
        """One head at a time. Values are padded to the keys' size, since SDPA's fused kernels need that on a CPU."""
        step, plain, outputs = self.step, self.module.qk_nope_head_dim, []
        backend, value_dim, dtype = step.layer.backend, self.module.v_head_dim, call.query.dtype
        latent, rotary = (
            operations.read(backend, step.store, side, step.start, step.length).to(dtype) for side in (KEYS, VALUES)
        )
        for head, weight in enumerate(self.weight.to(dtype)):
            expanded = linear(latent, weight, None if self.bias is None else self.bias[head].to(dtype))
            keys = torch.cat([expanded[..., :plain], rotary], 3)
            values = torch.nn.functional.pad(expanded[..., plain:], (0, max(0, keys.shape[3] - value_dim)))
            mask = call.mask if call.mask is None or call.mask.shape[1] == 1 else call.mask[:, head, None]
            outputs.append(
                call._replace(query=call.query[:, head, None], mask=mask).over(keys, values)[..., :value_dim]
            )
        return torch.cat(outputs, 1)

    def observe(self, call: AttentionCall) -> None:
        """The latent is a value too, so its basis does not follow the queries."""
        self.step.close(Observed(real=call.real_tokens(self.step.new_tokens), real_start=self.step.start))
