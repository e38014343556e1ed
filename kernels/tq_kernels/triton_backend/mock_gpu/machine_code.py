"""What a compiled kernel's machine code says about its speed."""

import re
import subprocess
from collections import Counter
from dataclasses import dataclass

from .. import private
from .driver import Kernel


@dataclass(frozen=True)
class MachineCode:
    registers: int
    spilled_bytes: int
    longest_loop: Counter[str]  # of the innermost ones: opcode -> how many


def disassemble(kernel: Kernel) -> MachineCode:
    command = [private.disassembler_path(), "-sass", "-res-usage", str(kernel.cubin)]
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
