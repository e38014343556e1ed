"""Whether continuous batching on packed pages gives a model's own results."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.generation.continuous_batching.cache import PagedAttentionCache

from ..attention import softcap
from ..attention.call import AttentionCall
from ..attention.stand_ins import Step, stand_ins
from ..cache.spec import CacheSpec
from ..host.private import attention_name
from ..host.running import evaluating
from ..spec.layers import Kind
from . import rotary
from .batch import Request, attend_to_exact

_TOKENS = 3  # of each of the probe's two requests


class _RefusalError(Exception):
    pass


class _ProbeStep(Step):
    was_attended = False

    def dense(self, side: int) -> NoReturn:
        raise _RefusalError("it does not hand its cached keys and values straight to SDPA")

    def attend(self, call: AttentionCall) -> Tensor:
        if self.was_attended:
            raise _RefusalError("some of its layers reuse the keys and values of others")
        if call.mask is not None:
            raise _RefusalError("it makes an attention mask of its own")
        self.was_attended, request = True, Request(row=0, past=0, tokens=_TOKENS)
        parts = zip(*(tokens.split(_TOKENS, 2) for tokens in (call.query, *self.tokens)), strict=True)
        outputs = [
            attend_to_exact(call._replace(query=query), keys, values, request, None) for query, keys, values in parts
        ]
        return torch.cat(outputs, 2)


class _Probe(PagedAttentionCache):
    """A cache that records how the model uses it. It has the engine's class, so transformers makes no masks."""

    def __init__(self) -> None:
        self.steps: list[tuple[int, _ProbeStep]] = []

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, kwargs: Any) -> tuple[Tensor, Tensor]:
        self.steps.append((layer_idx, _ProbeStep(keys, values)))
        return stand_ins(self.steps[-1][1], keys, values, keys.shape[2], keys.dtype)


def _why_a_forward_fails(model: Any, layers: int) -> str | None:
    """Two equal requests side by side must give equal logits."""
    probe, positions = _Probe(), torch.arange(_TOKENS, device=model.device).repeat(1, 2)
    try:
        with torch.no_grad(), evaluating(model):  # as the engine runs it
            output = model(input_ids=positions + 3, position_ids=positions, cache=probe, use_cache=False)
    except _RefusalError as refusal:
        return str(refusal)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # whatever the model asks of a cache that the engine's does not have
        return f"it does not run on the engine's cache ({type(error).__name__}: {' '.join(str(error).split())})"
    if [layer for layer, step in probe.steps if step.was_attended] != list(range(layers)):
        return "its layers do not each attend to their own cached keys and values"
    first, second = output.logits.float().split(_TOKENS, 1)
    if (first - second).norm() > max(1e-3, 8 * torch.finfo(model.dtype).eps) * first.norm():
        return "it mixes tokens outside attention"
    return None


def why_unbatched(model: Any, spec: CacheSpec) -> str | None:
    """Why the model cannot be batched, or None if it can."""
    config = model.config.get_text_config(decoder=True)
    kinds = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if spec.max_cache_len is not None:
        return "max_cache_len is set"
    if kinds:
        return f"it has {' and '.join(sorted(kinds))} layers"
    if any(layer.kind is Kind.OTHER for layer in spec.layers):
        return "it has layers with a recurrent state, or with no cache of their own"
    if config.model_type == "moshi":
        return "its prompts see past its sliding window"
    if getattr(config, "kv_lora_rank", None) is not None:
        return "it has latent attention"
    if attention_name(config) not in ("sdpa", softcap.NAME):
        return f"its attn_implementation is {attention_name(config)!r}, and not 'sdpa'"
    if len({parameter.device for parameter in model.parameters()}) > 1:
        return "it is spread over several devices"
    return _why_a_forward_fails(model, len(spec.layers))


def can_share_prefixes(model: Any, spec: CacheSpec) -> bool:
    """Whether requests can share pages. They cannot with rings, nor where rotary frequencies change with the length."""
    has_rings = any(layer.kind is Kind.SLIDING or layer.history is not None for layer in spec.layers)
    return not has_rings and not rotary.length_dependent(model)
