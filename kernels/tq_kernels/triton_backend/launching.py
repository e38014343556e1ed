"""Launching a kernel again without Triton's look at every argument, which takes most of a step's time on the host."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import Tensor

from . import private

Grid = tuple[int, int, int]
_Start = Callable[[Grid, list[Any]], None]


class Launcher:
    """Starts kernels on one device. Triton by itself would use the current one."""

    def __init__(self, device: torch.device) -> None:
        self.device_index = device.index if device.type == "cuda" else None
        with self.on_its_device():
            self.gpu = None if triton.knobs.runtime.interpret else private.current_gpu()
        self.multiprocessors = 1 if self.gpu is None else self.gpu.multiprocessors
        # By the kinds of a RepeatedLaunch's fixed arguments, and then of the others. They outlive any one store.
        self.variants: dict[tuple[Any, ...], dict[tuple[Any, ...], _Start]] = {}
        self.shared_bytes: dict[Any, int] = {}  # of the attention kernels that have run, by their shape and tiers

    def on_its_device(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if self.device_index is None else torch.cuda.device(self.device_index)

    def launch(self, kernel: Any, grid: Grid, **arguments: Any) -> _Start | None:
        """Through Triton. Returns a quicker way to start the compiled kernel that suits these arguments, if any."""
        with self.on_its_device():
            compiled = kernel[grid](**arguments, enable_fp_fusion=True)  # off by default from Triton 3.9
            if self.gpu is not None and "TIERS" in arguments:
                self.shared_bytes[arguments["SHAPE"], arguments["TIERS"]] = private.shared_bytes_of(compiled)
            # For AMD, Triton also compiles apart by the size of each tensor's storage, which `_lowered` does not see.
            return private.direct_launcher(compiled) if self.gpu is not None and self.gpu.platform == "cuda" else None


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


class Arguments:
    """Named arguments, lowered once for all the launches that take them."""

    def __init__(self, **given: Any) -> None:
        kinds: list[Any] = [*given]
        self.given = given
        self.lowered = {name: _lowered(value, kinds) for name, value in given.items()}
        self.kinds = (*kinds, *(value for name, value in given.items() if name.isupper()))  # constexprs by value


class RepeatedLaunch:
    """A kernel with the arguments that stay the same. Each call adds the rest, always in the same order."""

    def __init__(self, launcher: Launcher, kernel: Any, *fixed: Arguments, **compiler_options: Any) -> None:
        self.launcher, self.kernel, self.fixed, self.compiler_options = launcher, kernel, fixed, compiler_options
        self.places = _places(kernel.fn)
        self.values: list[Any] = [None] * len(self.places)
        for arguments in fixed:
            for name, value in arguments.lowered.items():
                self.values[self.places[name]] = value
        kinds = (kernel.fn, *compiler_options.items(), *(arguments.kinds for arguments in fixed))
        self.variants = launcher.variants.setdefault(kinds, {})

    def __call__(self, grid: Grid, **added: Tensor | int | None) -> None:
        values, places, device_index = self.values.copy(), self.places, self.launcher.device_index
        kinds: list[Any] = []
        for name, value in added.items():
            values[places[name]] = _lowered(value, kinds)
        start = self.variants.get(tuple(kinds))
        if start is None:
            if (start := self.through_triton(grid, **added)) is not None:
                self.variants[tuple(kinds)] = start
        elif device_index is None or device_index == torch.cuda.current_device():
            start(grid, values)
        else:
            with self.launcher.on_its_device():
                start(grid, values)

    def through_triton(self, grid: Grid, **added: Tensor | int | None) -> _Start | None:
        fixed = {name: value for arguments in self.fixed for name, value in arguments.given.items()}
        return self.launcher.launch(self.kernel, grid, **fixed, **added, **self.compiler_options)
