"""The choice of a back end. Each is imported only once it is chosen."""

import functools
import importlib.util

import torch

from .backend import Backend
from .torch_backend.backend import TorchBackend

BACKENDS = ("auto", "triton", "numba", "torch")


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
        from .numba_backend.backend import NumbaBackend

        return NumbaBackend()
    if name == "triton":
        if not _suits_triton(device) and not _triton_is_interpreted():
            raise ValueError(
                f"backend='triton' needs an NVIDIA GPU of compute capability 8.0 or later, but the tensors are on "
                f"{device}. Use backend='auto'."
            )
        from .triton_backend.backend import TritonBackend

        return TritonBackend()
    return TorchBackend()


def _fastest(device: torch.device) -> str:
    name = "numba" if device.type == "cpu" else "triton" if _suits_triton(device) else "torch"
    return name if importlib.util.find_spec(name) else "torch"


def _suits_triton(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.hip is None and torch.cuda.get_device_capability(device)[0] >= 8


def _triton_is_interpreted() -> bool:
    import triton

    return bool(triton.knobs.runtime.interpret)
