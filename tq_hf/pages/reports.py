"""Learning figures of a store without waiting for a GPU."""

from typing import NamedTuple

import torch
from torch import Tensor

from tq_kernels.store import Count, Store


class Report:
    """Figures on their way to the host. On CUDA they arrive once the device has done the work queued before them."""

    def __init__(self, figures: Tensor) -> None:
        self._figures = figures.to("cpu", non_blocking=figures.is_cuda)
        self._arrival = torch.cuda.current_stream(figures.device).record_event() if figures.is_cuda else None

    def figures(self, *, waits: bool = False) -> list | None:
        """The figures, or None until they have arrived."""
        if self._arrival is not None and waits:
            self._arrival.synchronize()
        return self._figures.numpy().tolist() if self._arrival is None or self._arrival.query() else None


class FitOutcome(NamedTuple):
    is_fitted: bool  # in every row
    logit_error: float  # that the fit predicts, in the worst row


class FitReport(Report):
    """How a store's rows were fitted."""

    def __init__(self, store: Store) -> None:
        error = store.rows.logit_variance.mean(1).sqrt().nan_to_num(0.0).max()
        super().__init__(torch.stack([store.count(Count.FITTED).min().float(), error]))

    def outcome(self) -> FitOutcome | None:
        figures = self.figures()
        return None if figures is None else FitOutcome(is_fitted=bool(figures[0]), logit_error=figures[1])
