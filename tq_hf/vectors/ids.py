"""Which ids an index has."""

import torch
from torch import Tensor


class IdSet:
    """Sorted runs, each less than half as long as the one before, so that adding and finding take logarithmic time.

    It costs 8 bytes an id, where a Python set would cost about 60.
    """

    def __init__(self, ids: Tensor) -> None:
        self.runs: list[Tensor] = []
        self.add(ids)

    def add(self, ids: Tensor) -> None:
        while self.runs and len(self.runs[-1]) <= 2 * len(ids):
            ids = torch.cat([self.runs.pop(), ids])
        if len(ids):
            self.runs.append(ids.sort().values)

    def has(self, ids: Tensor) -> Tensor:
        found = torch.zeros_like(ids, dtype=torch.bool)
        for run in self.runs:
            found |= run[torch.searchsorted(run, ids).clamp_max(len(run) - 1)] == ids
        return found

    def remove(self, ids: Tensor) -> None:
        kept = [run[~torch.isin(run, ids)] for run in self.runs]
        self.runs = [run for run in kept if len(run)]
