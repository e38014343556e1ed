"""Each request's own sampler in the engine, which otherwise has one setting and one generator for all."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers.generation.continuous_batching.cb_logits_processors import ContinuousBatchingLogitsProcessor
from typing_extensions import override

from ..sampling import Sampler, prepare_scores


class RequestSampling(ContinuousBatchingLogitsProcessor):
    """A logits processor that applies each request's sampler.

    Batches are not prepared ahead, so those stay on the host.
    """

    supported_kwargs: ClassVar[dict[str, type]] = {"sampler": Sampler}
    ignored_kwargs = ()

    def __init__(self) -> None:
        self.samplers: list[Sampler] = []

    @override
    def fill_defaults(self, int32_tensor: Tensor) -> None:
        int32_tensor.zero_()

    @override
    def prepare_tensor_args(self, requests_with_new_token: list[Any]) -> Tensor:
        self.samplers = []
        for state in (request.state for request in requests_with_new_token):
            if (sampler := state.logit_processor_kwargs.get("sampler")) is not None:  # the sizing probe has none
                sampler.begin_token((state.generated_tokens or state.initial_tokens)[-1])
                self.samplers.append(sampler)
        return torch.zeros(0, dtype=torch.int32)

    def __call__(self, scores: Tensor, tensor_arg: Tensor) -> Tensor:
        return prepare_scores(self.samplers, scores)
