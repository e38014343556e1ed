"""The memory that a call needs besides its weights and its cache."""

from typing import Any, NamedTuple

import torch
from transformers import DynamicCache, PreTrainedConfig

from tq_kernels.allocations import Allocations
from tq_kernels.selection import select_backend

from ..cache.spec import CacheSpec
from ..host.config import has_experts, model_shape
from ..host.private import attention_name
from ..host.running import read_zeros
from ..spec.layers import Kind, LayerSpec
from ..spec.shapes import LayerShape, without_weights
from ..spec.sizes import row_bytes

_FEWEST_PROBED_TOKENS = 64  # with more, eager attention would hide the MLP
_LOGIT_COPIES = 8  # that sampling makes of a forward's float32 logits
# Allocators cannot fill every gap between tensors of changing sizes. docs/performance.md compares this with real peaks.
_FRAGMENTATION = 1.6


class Forward(NamedTuple):
    """The largest forward of a call."""

    rows: int
    new_tokens: int
    tokens: int  # that a row has at the call's end


def activation_bytes(model: Any) -> int:
    """What each token of a forward needs at the peak, and has given back at the end. It runs a short prompt."""
    fields = vars(model.config.get_text_config(decoder=True))
    scan = fields.get("mamba_chunk_size") or fields.get("chunk_size") or 0  # a recurrent layer pads a prompt to this
    tokens, cache = max(_FEWEST_PROBED_TOKENS, scan), DynamicCache(config=model.config)
    with Allocations() as allocations:
        read_zeros(model, cache, tokens)
    return (allocations.peak_bytes - allocations.live_bytes) // tokens


def activation_bytes_of_config(config: PreTrainedConfig, dtype: torch.dtype) -> int:
    if not has_experts(config):
        with without_weights(config, dtype) as model:
            return activation_bytes(model)
    with without_weights(config, torch.bfloat16, experts="grouped_mm") as model:  # it takes no other dtype there
        return activation_bytes(model) * dtype.itemsize // torch.bfloat16.itemsize


def working_bytes(
    config: PreTrainedConfig,
    spec: CacheSpec,
    shapes: list[LayerShape],
    forward: Forward,
    *,
    token_bytes: int,
    is_on_cpu: bool,
) -> int:
    """token_bytes: from `activation_bytes`."""
    text_config = config.get_text_config(decoder=True)
    attention = max(
        _attention_bytes(text_config, layer, shape, forward, is_on_cpu=is_on_cpu)
        for layer, shape in zip(spec.layers, shapes, strict=True)
    )
    logits = _LOGIT_COPIES * text_config.vocab_size * torch.float32.itemsize
    return int(_FRAGMENTATION * forward.rows * (forward.new_tokens * token_bytes + attention + logits))


def _attention_bytes(
    config: PreTrainedConfig, layer: LayerSpec, shape: LayerShape, forward: Forward, *, is_on_cpu: bool
) -> int:
    """What one row needs in one layer, and grows with the context."""
    query_heads = model_shape(config)["num_attention_heads"] or shape.heads
    if not shape.heads:
        return 0
    seen = min(forward.tokens, (layer.sliding_size or forward.tokens) + forward.new_tokens)
    is_eager = attention_name(config) == "eager"
    is_masked = is_eager or forward.rows > 1 or forward.new_tokens < forward.tokens or layer.sliding_size is not None
    pairs, dense = forward.new_tokens * seen, seen * shape.token_bytes
    latent_dims = sum(vars(config).get(name) or 0 for name in ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
    total = pairs * is_masked + row_bytes(layer, shape, forward.tokens)  # a layer is copied when it grows
    if layer.kind is Kind.PACKED:
        most_fused = select_backend(layer.backend, torch.device("cpu")).most_fused_tokens() if is_on_cpu else 0
        total += 0 if forward.new_tokens <= most_fused else dense
        if not is_eager and not latent_dims:
            return total
    if latent_dims and layer.kind is Kind.PACKED and not is_eager:  # a chunk expands it for one head at a time
        total += dense + 2 * seen * latent_dims * shape.itemsize
    elif latent_dims:  # the history is projected for every head, and its parts are then joined
        total += 2 * seen * query_heads * latent_dims * shape.itemsize
    elif is_masked and query_heads > shape.heads:  # transformers repeats the KV heads
        total += dense * query_heads // shape.heads
    if is_eager:  # its logits, its weights in float32, and those in the model's dtype
        total += 3 * pairs * query_heads * torch.float32.itemsize
    return total + pairs * is_masked * shape.itemsize  # an additive mask
