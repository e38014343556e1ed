"""An attention function for models that SDPA cannot serve: those that cap their logits, or have sink logits."""

import sys
from typing import Any

from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from ..host.private import attention_name, private_part, takes_attention_functions
from .stand_ins import attend

NAME = "tq_hf"


def is_needed(model: Any) -> bool:
    config = model.config.get_text_config(decoder=True)
    if attention_name(config) != "eager" or not takes_attention_functions(model):
        return False
    has_sinks = any(isinstance(getattr(module, "sinks", None), Tensor) for module in model.modules())
    return has_sinks or bool(vars(config).get("attn_logit_softcapping"))


def register() -> None:
    AttentionInterface.register(NAME, _attention)
    AttentionMaskInterface.register(NAME, private_part("masking_utils", "eager_mask", "enable for this model"))


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """The fused kernel where there are pages, and the model's own eager attention everywhere else."""
    eager = sys.modules[type(module).__module__].eager_attention_forward

    def own_attention(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
        return eager(module, query, keys, values, mask, **options)[0].transpose(1, 2)

    if not options.get("output_attentions"):
        output = attend(
            query,
            key,
            value,
            attention_mask,
            dropout_p=options.get("dropout", 0.0),
            scale=options.get("scaling"),
            enable_gqa=True,
            softcap=options.get("softcap") or 0.0,
            sink_logits=options.get("s_aux"),
            own_attention=own_attention,
        )
        if output is not None:
            return output.transpose(1, 2).contiguous(), None
    return eager(module, query, key, value, attention_mask, **options)
