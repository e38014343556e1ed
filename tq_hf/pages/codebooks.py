"""The rotations and levels that the layers of one cache share."""

from collections.abc import Mapping
from types import MappingProxyType

import torch

from tq_kernels.format import Codec, Tables
from tq_kernels.plan import Plan
from tq_kernels.pool import Codebook
from tq_kernels.tensors import plain_tensors

from ..spec.tables import build_tables


class Codebooks:
    """A codec keeps its tables for the cache's life, also if they came from a file or from another device."""

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self._made: dict[tuple[Plan, torch.device], Codebook] = {}

    def of(self, plan: Plan, device: torch.device, stored: Mapping[Codec, Tables] = MappingProxyType({})) -> Codebook:
        if (plan, device) not in self._made:
            with plain_tensors(device):
                self._made[plan, device] = self._new(plan, device, dict(stored))
        return self._made[plan, device]

    def like(self, codebook: Codebook, device: torch.device) -> Codebook:
        """One with the same tables, on this device."""
        self._made.setdefault((codebook.plan, codebook.constants.device), codebook)
        return self.of(codebook.plan, device)

    def _new(self, plan: Plan, device: torch.device, known: dict[Codec, Tables]) -> Codebook:
        for (other_plan, other_device), other in self._made.items():
            if (other_plan.codecs, other_device) == (plan.codecs, device):
                return Codebook.over(plan, other.constants)
            if other_device.type != "meta":
                known |= {codec: other.tables(codec) for codec in other_plan.codecs}
        tables = [known[codec] if codec in known else build_tables(codec, self.seed) for codec in plan.codecs]
        return Codebook.of(plan, tables, device)

    def keep_only(self, device: torch.device) -> None:
        self._made = {place: codebook for place, codebook in self._made.items() if place[1] == device}
