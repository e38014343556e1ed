"""A long step in a layer that is not compressed. transformers would repeat its KV heads, and miss flash attention."""

from torch import Tensor

from tq_kernels.sdpa import grouped_sdpa, newest_causal, takes_flash

from .call import AttentionCall
from .masks import is_only_causal
from .stand_ins import Step


class ExactStep(Step):
    def __init__(self, keys: Tensor, values: Tensor, *, layer: int) -> None:
        self.tokens, self.layer = (keys, values), layer

    def dense(self, side: int) -> Tensor:
        self.is_decoded = True
        return self.tokens[side]

    def attend(self, call: AttentionCall) -> Tensor:
        (keys, values), query = self.tokens, call.query
        is_plain = call.own_attention is None and not call.dropout and query.dtype == keys.dtype == values.dtype
        if is_plain and call.mask is not None and takes_flash(query, keys, values):
            new_tokens, filled = query.shape[2], keys.shape[2]
            if is_only_causal(call.mask, new_tokens=new_tokens, filled=filled, layer=self.layer):
                return grouped_sdpa(query, keys, values, newest_causal(new_tokens, filled), scale=call.scale)
        return call.over(keys, values)
