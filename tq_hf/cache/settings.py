"""What the layers of one cache share."""

import warnings
from collections.abc import Mapping
from types import MappingProxyType

import torch

from tq_kernels.format import Codec, Tables
from tq_kernels.plan import Plan
from tq_kernels.pool import Codebook
from tq_kernels.tensors import plain_tensors

from ..recipes.options import Options
from ..recipes.tables import build_tables

_LOGIT_ERROR_LIMIT = 1.0  # an error this large changes attention weights by a factor of e


class Settings:
    """The options, the codebooks made so far, and what the user has been warned of."""

    def __init__(self, options: Options, backend: str, needs_plain_tensors: bool = False) -> None:
        self.options = options
        self.backend = backend
        self.needs_plain_tensors = needs_plain_tensors  # flex attention compiles itself, and takes no stand-ins
        self.codebooks: dict[tuple[Plan, torch.device], Codebook] = {}
        self.noisy_layers: list[int] = []
        self.warnings: set[str] = set()

    def codebook(
        self, plan: Plan, device: torch.device, stored: Mapping[Codec, Tables] = MappingProxyType({})
    ) -> Codebook:
        """A codec keeps its tables for the cache's life, also if they came from a file or from another device."""
        if (plan, device) not in self.codebooks:
            with plain_tensors(device):
                self.codebooks[plan, device] = self._new_codebook(plan, device, dict(stored))
        return self.codebooks[plan, device]

    def _new_codebook(self, plan: Plan, device: torch.device, known: dict[Codec, Tables]) -> Codebook:
        for (other_plan, other_device), other in self.codebooks.items():
            if (other_plan.codecs, other_device) == (plan.codecs, device):
                return Codebook.over(plan, other.constants)
            if other_device.type != "meta":
                known |= {codec: other.tables(codec) for codec in other_plan.codecs}
        tables = [known[codec] if codec in known else build_tables(codec, self.options.seed) for codec in plan.codecs]
        return Codebook.of(plan, tables, device)

    def keep_only(self, device: torch.device) -> None:
        self.codebooks = {place: codebook for place, codebook in self.codebooks.items() if place[1] == device}

    def warn_once(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.add(message)
            warnings.warn(message, stacklevel=2)

    def warn_if_noisy(self, layer: int, logit_error: float) -> None:
        if logit_error > _LOGIT_ERROR_LIMIT and layer not in self.noisy_layers:
            self.noisy_layers.append(layer)
            self.warn_once(
                f"TurboQuantCache cannot hold layer {layer} at this size: its keys are so large that attention logits "
                f"will be off by about {logit_error:.1f}. Add {tuple(self.noisy_layers)} to skip_layers, raise "
                "key_bits (each bit halves the error), or pass a profile from `tq-eval profile`."
            )
