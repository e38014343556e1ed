"""Launching a kernel again without Triton's look at every argument, which takes most of a step's time on the host."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor

Grid = tuple[int, int, int]


class Launcher:
    """Starts kernels on the device that holds their tensors. Triton by itself would use the current one."""

    def __init__(self) -> None:
        # By the kinds of a RepeatedLaunch's fixed arguments, and then of the others. They outlive any one store.
        self.variants: dict[tuple[Any, ...], dict[tuple[Any, ...], Any]] = {}

    def launch(self, kernel: Any, grid: Grid, device: torch.device, **arguments: Any) -> Any:
        """Returns the compiled kernel that suits these arguments; Triton's interpreter has none."""
        if _is_current(device):
            return kernel[grid](**arguments)
        with torch.cuda.device(device):
            return kernel[grid](**arguments)

    def launch_compiled(self, compiled: Any, grid: Grid, device: torch.device, values: list[Any]) -> None:
        if _is_current(device):
            compiled[grid](*values)
        else:
            with torch.cuda.device(device):
                compiled[grid](*values)


def _is_current(device: torch.device) -> bool:
    return device.type != "cuda" or device.index == torch.cuda.current_device()


@functools.cache
def _places(function: Any) -> dict[str, int]:
    return {name: place for place, name in enumerate(inspect.signature(function).parameters)}


def _lowered(value: Any, kinds: list[Any]) -> Any:
    """A tensor's address, for which Triton would ask the driver. Adds all that Triton compiles apart to `kinds`."""
    if type(value) is int:
        kinds += (value == 1, value % 16 == 0, value >> 31)
    elif isinstance(value, Tensor):
        address = value.data_ptr()
        kinds += (value.dtype, address % 16 == 0)
        return address
    elif isinstance(value, tuple):
        return tuple([_lowered(part, kinds) for part in value])
    else:
        kinds.append(type(value))
    return value


class RepeatedLaunch:
    """A kernel with the arguments that stay the same. Each call adds the rest, always in the same order."""

    def __init__(self, launcher: Launcher, kernel: Any, device: torch.device, **fixed: Any) -> None:
        self.launcher, self.kernel, self.device, self.fixed = launcher, kernel, device, fixed
        self.places = _places(kernel.fn)
        self.values: list[Any] = [None] * len(self.places)
        kinds: list[Any] = [kernel.fn, device, *fixed]
        for name, value in fixed.items():
            if name not in self.places or name.isupper():  # an option of the compiler's, or a constexpr
                kinds.append(value)
            if name in self.places:
                self.values[self.places[name]] = _lowered(value, kinds)
        self.variants = launcher.variants.setdefault(tuple(kinds), {})

    def __call__(self, grid: Grid, **added: Tensor | int | None) -> None:
        values = self.values.copy()
        kinds: list[Any] = []
        for name, value in added.items():
            values[self.places[name]] = _lowered(value, kinds)
        variant = tuple(kinds)
        compiled = self.variants.get(variant)
        if compiled is None:
            self.variants[variant] = self.launcher.launch(self.kernel, grid, self.device, **self.fixed, **added)
        else:
            self.launcher.launch_compiled(compiled, grid, self.device, values)
