"""Learning how a store's rows were fitted, without waiting for a GPU."""

from typing import NamedTuple

import torch

from tq_kernels.store import Count, Store


class FitOutcome(NamedTuple):
    is_fitted: bool  # in every row
    logit_error: float  # that the fit predicts, in the worst row


class FitReport:
    """On its way to the host. On CUDA it arrives once the device has done the work that was queued before it."""

    def __init__(self, store: Store) -> None:
        error = store.rows.logit_variance.mean(1).sqrt().nan_to_num(0.0).max()
        figures, is_cuda = torch.stack([store.count(Count.FITTED).min().float(), error]), store.device.type == "cuda"
        self._figures = figures.to("cpu", non_blocking=is_cuda)
        self._arrival = torch.cuda.current_stream(store.device).record_event() if is_cuda else None

    def outcome(self) -> FitOutcome | None:
        """None until it has arrived."""
        if self._arrival is not None and not self._arrival.query():
            return None
        fewest_fitted, error = self._figures.numpy()
        return FitOutcome(is_fitted=bool(fewest_fitted), logit_error=float(error))
