"""Compile the kernels for a GPU that is not there, and read their machine code."""

import re
import subprocess
import tempfile
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from .backend import TritonBackend
from .launching import Grid

_SHARED_BYTES = {80: 163 * 1024, 90: 227 * 1024}  # that a program may use; other GPUs allow 99 KB


class Started(NamedTuple):
    """What the CUDA driver would have been given."""

    code: bytes
    grid: Grid
    values: tuple[Any, ...]


class _AbsentGpu:
    """As much of a Triton driver as compiling and launching need. A kernel's handle is its machine code."""

    def __init__(self, capability: int) -> None:
        self.capability = capability
        self.utils = self
        self.started: list[Started] = []

    def get_current_device(self) -> int:
        return -id(self)  # keeps these kernels apart from any other device's

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.capability, 32)

    def get_device_properties(self, device: int) -> dict[str, int]:
        return {"max_shared_mem": _SHARED_BYTES.get(self.capability, 99 * 1024)}

    def load_binary(self, name: str, code: bytes, shared_bytes: int, device: int) -> tuple[Any, ...]:
        module, registers, spills, most_threads = name, 0, 0, 1024
        return module, code, registers, spills, most_threads

    def launcher_cls(self, source: Any, metadata: Any) -> Any:
        def start(x: int, y: int, z: int, stream: int, code: bytes, *rest: Any) -> None:
            self.started.append(Started(code, (x, y, z), rest[-len(source.signature) :]))

        return start


class CompilingBackend(TritonBackend):
    """Takes CPU tensors, and does all that a launch on such a GPU would, up to the driver. It computes nothing.

    It makes that GPU Triton's driver for the rest of the process.
    """

    def __init__(self, capability: int) -> None:
        if triton.knobs.runtime.interpret:
            raise ValueError("Triton cannot compile while it interprets. Unset TRITON_INTERPRET.")
        super().__init__()
        gpu = _AbsentGpu(capability)
        driver.set_active(gpu)
        self.started = gpu.started
        self.compiled: dict[bytes, Any] = {}  # by machine code

    def launch(self, kernel: Any, grid: Grid, device: torch.device, **arguments: Any) -> Any:
        compiled = super().launch(kernel, grid, device, **arguments)
        self.compiled[compiled.function] = compiled
        return compiled


@dataclass(frozen=True)
class MachineCode:
    registers: int
    spilled_bytes: int
    shared_bytes: int
    longest_loop: Counter[str]  # of the innermost ones: opcode -> how many


def disassemble(compiled: Any) -> MachineCode:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", "-res-usage", cubin.name]
        listing = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    pattern = r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?(\w+)(.*?);"
    code = [(int(address, 16), opcode, operands) for address, opcode, operands in re.findall(pattern, listing)]
    branches = [
        (int(operands.rpartition("0x")[2], 16), address) for address, opcode, operands in code if opcode == "BRA"
    ]
    loops = [(top, bottom) for top, bottom in branches if top < bottom]
    innermost = [(top, bottom) for top, bottom in loops if not any(top < inner < end < bottom for inner, end in loops)]
    top, bottom = max(innermost, key=lambda loop: loop[1] - loop[0])
    registers, stack = re.findall(r"REG:(\d+) STACK:(\d+)", listing)[0]
    loop = Counter(opcode for address, opcode, _ in code if top <= address <= bottom)
    return MachineCode(int(registers), int(stack), compiled.metadata.shared, loop)
