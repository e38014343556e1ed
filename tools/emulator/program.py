"""One program of a launch: its threads, their registers and their control flow."""

import numpy as np

from .instructions import BY_OPCODE
from .memory import WARP, Access, Fault, SharedMemory

_UNWRITTEN = 0xFFFFFFFFFFFFFFFF  # NaN as a float of any size, and no valid address


class Program:
    def __init__(self, code, *, parameters, memory, shared_bytes, place, number):
        self.code, self.parameters, self.memory, self.number = code, parameters, memory, number
        self.shared, self.threads = SharedMemory(shared_bytes), np.arange(code.threads)
        self.block_barriers = self.warp_barriers = 0
        self.is_ordered = False
        self.copy_groups = [[]]
        self.active = self.everyone = np.ones(code.threads, bool)
        special = {"%tid.x": self.threads, "%laneid": self.threads % WARP, "global_smem": 0}
        special |= {f"%ctaid.{axis}": index for axis, index in zip("xyz", place, strict=True)}
        self.registers = {name: np.full(code.threads, value).astype(np.uint64) for name, value in special.items()}

    def read(self, operand):
        if operand not in self.registers:
            self.registers[operand] = np.full(self.code.threads, _initial_value(operand), np.uint64)
        return self.registers[operand]

    def write(self, register, bits):
        is_everyone = self.active is self.everyone
        self.registers[register] = bits if is_everyone else np.where(self.active, bits, self.read(register))

    def address(self, operand):
        base, _, offset = operand.strip("[] ").partition("+")
        return self.read(base.strip()).astype(np.int64) + int(offset or "0", 0)

    def access(self, threads=None):
        chosen = self.threads[self.active if threads is None else threads]
        return Access(self.number, chosen, self.block_barriers, self.warp_barriers, self.is_ordered)

    def run(self, observer=None):
        """Threads that branch ahead wait there for the others."""
        counter, running, waiting = 0, self.everyone, {}
        while True:
            if waiting and counter > min(waiting):
                waiting[counter] = waiting.get(counter, False) | running
                counter, running = min(waiting), waiting.pop(min(waiting))
            elif counter in waiting:
                running = running | waiting.pop(counter)
            instruction = self.code.instructions[counter]
            counter += 1
            self.active = self._guarded(instruction, running)
            if observer is not None:
                observer(self, instruction)
            if self.active is not self.everyone and not self.active.any():
                continue
            if instruction.opcode == "ret":
                assert not waiting
                return
            if instruction.opcode != "bra":
                self._execute(instruction)
                continue
            target = self.code.labels[instruction.operands[0]]
            if (self.active == running).all():
                counter = target
            else:
                waiting[target] = waiting.get(target, False) | self.active
                running = running & ~self.active

    def _guarded(self, instruction, running):
        if instruction.guard is not None:
            running = running & ((self.read(instruction.guard) & 1) != instruction.is_negated)
        return self.everyone if running is self.everyone or running.all() else running

    def _execute(self, instruction):
        try:
            BY_OPCODE[instruction.opcode](self, instruction)
        except Fault as fault:
            raise Fault(f"{fault}, at {instruction.source}: {instruction.text}") from None


def _initial_value(operand):
    if operand.startswith("%"):
        return _UNWRITTEN
    if operand[:2].lower() in ("0f", "0d"):  # a float's bits
        return int(operand[2:], 16)
    return int(operand.removesuffix("U"), 0) & _UNWRITTEN
