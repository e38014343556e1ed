"""The choice of a back end. Each is imported only once it is chosen."""

import functools
import importlib.util
import warnings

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


def runs_on(name: str, device: torch.device) -> bool:
    if name == "triton":
        return _suits_triton(device) or _triton_is_interpreted()
    return name != "numba" or device.type == "cpu"


@functools.cache
def select_backend(name: str, device: torch.device) -> Backend:
    require_backend(name)
    if not runs_on(name, device):
        needed = "the CPU" if name == "numba" else "an NVIDIA GPU of compute capability 8.0 or later"
        raise ValueError(f"backend={name!r} runs on {needed}, but the tensors are on {device}. Use backend='auto'.")
    if name == "auto":
        return _fastest(device)
    if name == "numba":
        from .numba_backend.backend import NumbaBackend

        return NumbaBackend()
    if name == "triton":
        from .triton_backend.backend import TritonBackend

        return TritonBackend()
    return TorchBackend()


def _fastest(device: torch.device) -> Backend:
    name = "numba" if device.type == "cpu" else "triton" if _suits_triton(device) else "torch"
    backend = select_backend(name if importlib.util.find_spec(name) else "torch", device)
    try:
        backend.try_out(device)
    except Exception as error:  # a missing compiler, a failed one and a missing driver library share no class
        warnings.warn(
            f"Triton cannot build its kernels here ({type(error).__name__}: {error}), so TurboQuantCache uses its slow "
            "torch back end. Install a C compiler and Python's headers, as with `apt install gcc python3-dev`.",
            stacklevel=2,
        )
        return select_backend("torch", device)
    return backend


def _suits_triton(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.hip is None and torch.cuda.get_device_capability(device)[0] >= 8


def _triton_is_interpreted() -> bool:
    import triton

    return bool(triton.knobs.runtime.interpret)
