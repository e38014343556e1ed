"""Every use of Triton's private parts."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import triton

from ..libraries import private_part

_driver = private_part("triton.runtime:driver")
_launch_hooks = private_part("triton.knobs:runtime.launch_enter_hook.calls")
private_part("triton.compiler:CompiledKernel.run")


class Gpu(NamedTuple):
    """What Triton compiles for."""

    platform: str  # "cuda" or "hip"
    architecture: int | str  # 90 for compute capability 9.0, or "gfx942"
    multiprocessors: int
    shared_bytes: int  # the most that one program can have

    @property
    def suits_the_kernel(self) -> bool:
        """Whether attention gets NVIDIA's tensor cores, for which it is tuned."""
        return self.platform == "cuda" and int(self.architecture) >= 80


def current_gpu() -> Gpu:
    active = _driver.active
    target, properties = active.get_current_target(), active.utils.get_device_properties(active.get_current_device())
    return Gpu(target.backend, target.arch, properties["multiprocessor_count"], properties["max_shared_mem"])


def shared_bytes_of(compiled: Any) -> int:
    return int(compiled.metadata.shared)


def direct_launcher(compiled: Any) -> Callable[[tuple[int, int, int], list[Any]], None]:
    """Starts a compiled kernel on the current device and stream, given all its arguments with tensors as addresses."""
    run, function, metadata = compiled.run, compiled.function, compiled.packed_metadata
    device, current_stream = _driver.active.get_current_device(), _driver.active.get_current_stream

    def launch(grid: tuple[int, int, int], values: list[Any]) -> None:
        if _launch_hooks:  # a profiler is listening
            compiled[grid](*values)
        else:
            run(*grid, current_stream(device), function, metadata, None, None, None, *values)

    return launch


def pretend_to_have(gpu: Gpu) -> None:
    """From now on Triton compiles for this NVIDIA GPU, and can launch nothing."""
    target = private_part("triton.backends.compiler:GPUTarget")(gpu.platform, gpu.architecture, 32)
    properties = {"multiprocessor_count": gpu.multiprocessors, "max_shared_mem": gpu.shared_bytes}
    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: gpu,
        get_current_stream=lambda device: 0,
        utils=SimpleNamespace(get_device_properties=lambda device: properties),
    )
    _driver.set_active(driver)


def disassembler_path() -> str:
    return triton.knobs.nvidia.cuobjdump.path
