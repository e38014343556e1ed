"""Compile the kernels for a GPU that is not there, and read their machine code."""

import re
import subprocess
import tempfile
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from .backend import TritonBackend, trust_constants


@dataclass(frozen=True)
class _AbsentGpu:
    """As much of a Triton driver as compiling needs."""

    capability: int

    def get_current_device(self) -> int:
        return -self.capability  # keeps these kernels apart from any real device's

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.capability, 32)


class CompilingBackend(TritonBackend):
    """Takes CPU tensors, and compiles exactly what a launch on such a GPU would. It computes nothing."""

    def __init__(self, capability: int) -> None:
        if triton.knobs.runtime.interpret:
            raise ValueError("Triton cannot compile while it interprets. Unset TRITON_INTERPRET.")
        super().__init__()
        self.gpu = _AbsentGpu(capability)
        self.launches: list[Any] = []

    def launch(self, kernel: Any, grid: tuple[int, ...], device: torch.device, **arguments: Any) -> None:
        previous = driver._active
        driver.set_active(self.gpu)
        try:
            self.launches.append(kernel.warmup(grid=grid, **arguments))
            trust_constants(kernel)
        finally:
            driver.set_active(previous)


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
