"""Triton's real compiler and C launcher over a mock CUDA driver, with CPU tensors as the device's memory."""

import ctypes
import itertools
import json
import os
import re
import subprocess
import tempfile
import traceback
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import triton
from triton.backends.nvidia.driver import CudaDriver

from tq_kernels import selection, self_check
from tq_kernels.once import once

_SHARED_KILOBYTES = {70: 96, 75: 64, 80: 163, 90: 227, 100: 227}  # that a program may use; other GPUs allow 99
_INVALID_VALUE, _LAUNCH_FAILED = 1, 719  # the driver's error codes
_device_numbers = itertools.count()  # Triton keeps each device's kernels apart


@dataclass(frozen=True, eq=False)
class Kernel:
    name: str
    ptx: str
    shared_bytes: int
    parameter_sizes: tuple[int, ...]  # in bytes


class Launch(NamedTuple):
    """What the driver was given."""

    kernel: Kernel
    grid: tuple[int, ...]
    stream: int
    parameters: tuple[int, ...]  # as unsigned integers


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
    )


_OnLaunch = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.POINTER(_LaunchConfig), ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p)
)


class MockGpu:
    """While it is entered, Triton is the CPU's back end, and compiles for a GPU of this compute capability.

    execute: runs a launch. Without it nothing is computed, so the self-check compiles but compares nothing.
    """

    def __init__(
        self, capability: int = 90, *, multiprocessors: int = 132, execute: Callable[[Launch], None] | None = None
    ) -> None:
        if triton.knobs.runtime.interpret:
            raise ValueError("Triton cannot compile while it interprets. Unset TRITON_INTERPRET.")
        self.capability, self.multiprocessors, self.execute, self.stream = capability, multiprocessors, execute, 0
        self.kernels: dict[int, Kernel] = {}  # by handle
        self.launches: list[Launch] = []
        self._library, _ = _mock_library()
        self._on_launch = _OnLaunch(self._launched)
        self._patches = ExitStack()

    def __enter__(self) -> "MockGpu":
        self._variable("multiprocessors").value = self.multiprocessors
        self._variable("shared_bytes").value = 1024 * _SHARED_KILOBYTES.get(self.capability, 99)
        self.fail_to_load(0)
        self.record(True)
        driver, number = CudaDriver(), next(_device_numbers)
        driver.get_current_device = lambda: number
        driver.get_device_capability = lambda device: divmod(self.capability, 10)
        driver.get_current_stream = lambda device: self.stream
        triton.runtime.driver.set_active(driver)
        triton.knobs.runtime.kernel_load_end_hook.add(self._loaded)
        self._patches.callback(triton.knobs.runtime.kernel_load_end_hook.remove, self._loaded)
        self._patches.enter_context(mock.patch.dict(selection.KERNELS_BY_DEVICE, cpu="triton"))
        self._patches.enter_context(mock.patch.dict(selection.chosen, clear=True))
        if self.execute is None:
            self._patches.enter_context(mock.patch.object(self_check, "require_close", lambda *compared: None))
        return self

    def __exit__(self, *exception: object) -> None:
        self.record(False)
        self._patches.close()

    def _variable(self, name: str) -> ctypes.c_int:
        return ctypes.c_int.in_dll(self._library, f"mock_{name}")

    def fail_to_load(self, error_code: int) -> None:
        self._variable("load_error").value = error_code

    def record(self, is_wanted: bool) -> None:
        """Unrecorded, a launch does not come back to Python, so the host's time can be measured."""
        address = ctypes.cast(self._on_launch, ctypes.c_void_p).value if is_wanted else None
        ctypes.c_void_p.in_dll(self._library, "mock_on_launch").value = address

    def _loaded(self, module: int, handle: int, name: str, files: Mapping[str, str], digest: str) -> None:
        paths = {Path(path).suffix: Path(path) for path in files.values()}
        ptx = paths[".ptx"].read_text()
        signature = ptx[ptx.index(".entry") : ptx.index(".reqntid")]
        self.kernels[handle] = Kernel(
            name=name,
            ptx=ptx,
            shared_bytes=json.loads(paths[".json"].read_text())["shared"],
            parameter_sizes=tuple(int(bits) // 8 for bits in re.findall(r"\.param \.\w(\d+)", signature)),
        )

    def _launched(self, config: Any, handle: int, parameters: Any) -> int:
        try:
            kernel, grid = self.kernels[handle], tuple(config.contents.grid)
            if grid[0] >= 1 << 31 or max(grid[1:]) > 65535:
                return _INVALID_VALUE
            values = tuple(
                int.from_bytes(ctypes.string_at(parameters[index], size), "little")
                for index, size in enumerate(kernel.parameter_sizes)
            )
            self.launches.append(Launch(kernel, grid, config.contents.stream or 0, values))
            if self.execute is not None:
                self.execute(self.launches[-1])
        except Exception:  # it cannot pass through C
            traceback.print_exc()
            return _LAUNCH_FAILED
        return 0


@once
def _mock_library() -> tuple[ctypes.CDLL, Any]:
    """With its folder, which Triton links against and which goes with the process."""
    folder = tempfile.TemporaryDirectory()
    library, source = Path(folder.name) / "libcuda.so.1", Path(__file__).with_name("libcuda.c")
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", library, source], check=True)
    library.with_suffix("").symlink_to(library.name)
    os.environ["TRITON_LIBCUDA_PATH"] = folder.name
    return ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL), folder  # global, so that Triton's look-up by name finds it
