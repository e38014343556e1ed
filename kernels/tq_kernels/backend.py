"""The interface that the three back ends implement, and the choice between them."""

import functools
import importlib.util
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from .format import PAGE, History, Pages

BACKENDS = ("auto", "triton", "numba", "torch")


class Backend(ABC):
    name: str

    @abstractmethod
    def encode(self, coords: Tensor, pages: Pages, segment: int, start: int) -> None:
        """Write one segment's codes and scales for float32 coords [batch, heads, tokens, channels], from `start` on."""

    @abstractmethod
    def decode(self, pages: Pages, first: int, last: int) -> Tensor:
        """Float32 coords [batch, heads, tokens, coded channels] of the pages first to last - 1."""

    @abstractmethod
    def attend(self, query: Tensor, history: History, mask: Tensor | None, scale: float) -> Tensor:
        """Softmax attention of query [batch, query heads, queries, dim] over the history, in the query's dtype.

        The mask is boolean or additive, and broadcasts to [batch, query heads, queries, history.length].
        A query that may see nothing gives zeros.
        """

    def append(self, history: History, keys: Tensor, values: Tensor) -> None:
        """Copy new tokens into the free slots of the tails."""
        history.keys.tail.narrow(2, history.recent, keys.shape[2]).copy_(keys)
        history.values.tail.narrow(2, history.recent, keys.shape[2]).copy_(values)

    def score(self, folded: Tensor, pages: Pages, first: int, last: int) -> Tensor:
        """Inner products [queries, tokens] of folded [queries, coded channels] with the first row and head."""
        return folded @ self.decode(pages, first, last)[0, 0].T

    def pages_to_score(self, folded: Tensor) -> int:
        """How many pages one call of `score` should take, for its float32 temporaries to stay small."""
        return max(1, (1 << (25 if folded.is_cuda else 21)) // (PAGE * max(folded.shape)))


def require_backend(name: str) -> None:
    """Raise unless this back end can run on some device of this machine."""
    if name not in BACKENDS:
        raise ValueError(f"Unknown backend {name!r}. Use one of {', '.join(map(repr, BACKENDS))}.")
    if name in ("triton", "numba") and importlib.util.find_spec(name) is None:
        raise ValueError(f"backend={name!r} needs the {name} package, which is not installed. Use backend='auto'.")
    if name == "triton" and not torch.cuda.is_available() and not _triton_is_interpreted():
        raise ValueError("backend='triton' needs a CUDA GPU, and none is available. Use backend='auto'.")


@functools.cache
def select_backend(name: str, device: torch.device) -> Backend:
    require_backend(name)
    if name == "auto":
        name = _fastest(device)
    if name == "numba":
        if device.type != "cpu":
            raise ValueError(f"backend='numba' runs on the CPU, but the tensors are on {device}. Use backend='auto'.")
        from .numba_backend import NumbaBackend

        return NumbaBackend()
    if name == "triton":
        if not _suits_triton(device) and not _triton_is_interpreted():
            raise ValueError(
                f"backend='triton' needs an NVIDIA GPU of compute capability 8.0 or later, but the tensors are on "
                f"{device}. Use backend='auto'."
            )
        from .triton_backend import TritonBackend

        return TritonBackend()
    from .torch_backend import TorchBackend

    return TorchBackend()


def _fastest(device: torch.device) -> str:
    name = "numba" if device.type == "cpu" else "triton" if _suits_triton(device) else "torch"
    return name if importlib.util.find_spec(name) else "torch"


def _suits_triton(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.hip is None and torch.cuda.get_device_capability(device)[0] >= 8


def _triton_is_interpreted() -> bool:
    import triton

    return bool(triton.knobs.runtime.interpret)
