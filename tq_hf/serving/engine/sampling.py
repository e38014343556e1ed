"""Each served request's own temperature, top-k and top-p.

The engine honours only those that the model's own settings happen to use, and then sorts every request's logits.
"""

from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from transformers import TopKLogitsWarper, TopPLogitsWarper
from transformers.generation.continuous_batching.cb_logits_processors import ContinuousBatchingLogitsProcessor

from tq_kernels.tensors import sent_to

_COLDEST = 1e-5  # below this, dividing by the temperature could overflow, and the choice is greedy anyway


class _Settings(NamedTuple):
    temperature: float = 1.0
    top_k: int = 0  # for no limit
    top_p: float = 1.0

    def apply(self, scores: Tensor) -> Tensor:
        if self.top_k == 1 or self.temperature < _COLDEST:
            return torch.full_like(scores, -torch.inf).scatter_(1, scores.argmax(1, keepdim=True), 0.0)
        scores = scores / self.temperature
        if self.top_k:
            scores = TopKLogitsWarper(self.top_k)(None, scores)
        return TopPLogitsWarper(self.top_p)(None, scores) if self.top_p < 1 else scores


class RequestSampling(ContinuousBatchingLogitsProcessor):
    """It keeps the settings on the host, which is right because batches are not prepared ahead."""

    supported_kwargs: ClassVar[dict[str, type]] = {"temperature": float, "top_k": int, "top_p": float}
    ignored_kwargs = ()

    def __init__(self) -> None:
        self.rows_by_settings: dict[_Settings, list[int]] = {}

    def fill_defaults(self, int32_tensor: Tensor) -> None:
        int32_tensor.zero_()

    def prepare_tensor_args(self, requests_with_new_token: list[Any]) -> Tensor:
        self.rows_by_settings = {}
        for row, request in enumerate(requests_with_new_token):
            given = request.state.logit_processor_kwargs
            settings = _Settings(**{name: given[name] for name in _Settings._fields if name in given})
            self.rows_by_settings.setdefault(settings, []).append(row)
        return torch.zeros(0, dtype=torch.int32)

    def __call__(self, scores: Tensor, tensor_arg: Tensor) -> Tensor:
        for settings, rows in self.rows_by_settings.items():
            own = sent_to(scores.device, rows, torch.long)
            scores[own] = settings.apply(scores[own])
        return scores
