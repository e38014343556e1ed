"""What a compiled kernel's machine code says about its speed. It needs no GPU."""

import re
import subprocess
import tempfile
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..calls import Attention
from ..store import Store
from . import private
from .backend import TritonBackend
from .launching import Grid, Launcher

H100 = private.Gpu("cuda", architecture=90, multiprocessors=132, shared_bytes=227 << 10)
T4 = private.Gpu("cuda", architecture=75, multiprocessors=40, shared_bytes=64 << 10)


@dataclass(frozen=True)
class MachineCode:
    registers: int
    spilled_bytes: int
    longest_loop: Counter[str]  # of the innermost ones: opcode -> how many


class _Compiler(Launcher):
    def __init__(self) -> None:
        super().__init__(torch.device("cpu"))
        self.cubins: dict[str, bytes] = {}

    def launch(self, kernel: Any, grid: Grid, **arguments: Any) -> None:
        compiled = kernel.warmup(grid=grid, **arguments, enable_fp_fusion=True)
        self.cubins[compiled.name] = compiled.asm["cubin"]


def attention_on(gpu: private.Gpu, store: Store, query: Tensor) -> MachineCode:
    """The attention kernel's code for this NVIDIA GPU. Afterwards, this process can launch no Triton kernel."""
    private.pretend_to_have(gpu)
    backend, compiler, attention = TritonBackend(store.device), _Compiler(), Attention(scale=1.0)
    backend.launcher = compiler
    backend.attender(store, query, attention, None)(store, query, attention, None)
    return _disassembled(compiler.cubins["attend"])


def _disassembled(cubin: bytes) -> MachineCode:
    with tempfile.NamedTemporaryFile(suffix=".cubin", buffering=0) as file:
        file.write(cubin)
        command = [private.disassembler_path(), "-sass", "-res-usage", file.name]
        listing = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    pattern = r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?(\w+)(.*?);"
    code = [(int(address, 16), opcode, operands) for address, opcode, operands in re.findall(pattern, listing)]
    branches = [
        (int(operands.rpartition("0x")[2], 16), address) for address, opcode, operands in code if opcode == "BRA"
    ]
    loops = [(top, bottom) for top, bottom in branches if top < bottom]
    innermost = [(top, bottom) for top, bottom in loops if not any(top < inner < end < bottom for inner, end in loops)]
    top, bottom = max(innermost, key=lambda loop: loop[1] - loop[0], default=(0, -1))
    registers, stack = re.findall(r"REG:(\d+) STACK:(\d+)", listing)[0]
    loop = Counter(opcode for address, opcode, _ in code if top <= address <= bottom)
    return MachineCode(int(registers), int(stack), loop)
