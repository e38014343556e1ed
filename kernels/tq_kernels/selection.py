"""The choice of a back end. Each is imported only once it is chosen."""

import importlib.util
from collections.abc import Callable

import torch

from . import self_check
from .backend import Backend
from .once import Once, once
from .pool import Pool
from .self_check import DECODING_COST, warn_once
from .store import Store
from .torch_backend.backend import TorchBackend

BACKENDS = ("auto", "triton", "numba", "torch")
KERNELS_BY_DEVICE = {"cpu": "numba", "cuda": "triton"}  # torch calls ROCm "cuda" too
chosen = Once()  # the back ends so far, by name and device


def require_backend(name: str) -> None:
    """Raise unless this back end can run on some device of this machine."""
    if name not in BACKENDS:
        raise ValueError(f"Unknown backend {name!r}. Use one of {', '.join(map(repr, BACKENDS))}.")
    if name in ("triton", "numba") and importlib.util.find_spec(name) is None:
        raise ValueError(f"backend={name!r} needs the {name} package, which is not installed. Use backend='auto'.")
    if name == "triton" and not torch.cuda.is_available() and not runs_on(name, torch.device("cpu")):
        raise ValueError("backend='triton' needs a CUDA GPU, and none is available. Use backend='auto'.")


def runs_on(name: str, device: torch.device) -> bool:
    if name in ("auto", "torch", KERNELS_BY_DEVICE.get(device.type)):
        return True
    return name == "triton" and _triton_is_interpreted()


def select_backend(name: str, device: torch.device) -> Backend:
    """The back end of this name, unchecked."""
    return chosen.built((name, device), lambda: _new_backend(name, device))


def _new_backend(name: str, device: torch.device) -> Backend:
    require_backend(name)
    if not runs_on(name, device):
        needed = "the CPU" if name == "numba" else "an NVIDIA or AMD GPU"
        raise ValueError(f"backend={name!r} runs on {needed}, but the tensors are on {device}. Use backend='auto'.")
    if name == "auto":
        return select_backend(KERNELS_BY_DEVICE.get(device.type, "torch"), device)
    if name == "numba":
        from .numba_backend.backend import NumbaBackend

        return NumbaBackend()
    if name == "triton":
        from .triton_backend.backend import TritonBackend

        return TritonBackend(device)
    return TorchBackend()


def backend_for_store(name: str, store: Store, *, ragged: bool = False) -> Backend:
    """The named back end once it has passed its self-check, or for "auto" the best one that does."""

    def failure_of(backend: Backend) -> str | None:
        return self_check.storing_failure(backend, store, ragged=ragged)

    if name != "auto":
        backend = select_backend(name, store.device)
        if (failure := failure_of(backend)) is not None:
            raise RuntimeError(f"backend={name!r} fails on this machine ({failure}). Use backend='auto'.")
        return backend
    backend, why_torch = _best_working(store.device, failure_of)
    if store.device.type != "meta" and backend.why_unfused is not None:
        warn_once(
            f"TurboQuantCache cannot fuse attention on {store.device}: {why_torch or backend.why_unfused}. "
            f"Its {backend.name} back end decodes each layer for SDPA instead. {DECODING_COST}"
        )
    return backend


def backend_for_vectors(pool: Pool) -> Backend:
    """The best back end that passes its self-check, for a pool whose pages are one strip each."""
    device = pool.pages.device
    backend, why_torch = _best_working(device, lambda backend: self_check.coding_failure(backend, pool))
    if why_torch is not None and device.type in KERNELS_BY_DEVICE:
        warn_once(f"VectorIndex uses plain torch operations on {device}, which are slower: {why_torch}.")
    return backend


def _best_working(device: torch.device, failure_of: Callable[[Backend], str | None]) -> tuple[Backend, str | None]:
    """The device's kernels, or else the torch back end with the reason."""
    if device.type not in KERNELS_BY_DEVICE:
        return select_backend("torch", device), "it has no kernels for this kind of device"
    name = KERNELS_BY_DEVICE[device.type]
    if importlib.util.find_spec(name) is None:
        return select_backend("torch", device), f"the {name} package is not installed"
    failure = _loading_failure(name, device) or failure_of(select_backend(name, device))
    if failure is not None:
        return select_backend("torch", device), f"its {name} kernels fail on this machine ({failure})"
    return select_backend(name, device), None


@once
def _loading_failure(name: str, device: torch.device) -> str | None:
    try:
        select_backend(name, device)
    except Exception as error:  # a broken install, a missing compiler and a missing driver share no class
        return self_check.describe(error)
    return None


def _triton_is_interpreted() -> bool:
    import triton

    return bool(triton.knobs.runtime.interpret)
